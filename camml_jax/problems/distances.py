"""Few-shot distance completion: the problem of `camml-distances`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etils import epy

from camml_jax.problems.common import data_option, located
from camml_jax.runs.method import Base, Method
from camml_jax.runs.options import Needs, option
from camml_jax.runs.plan import Plan
from camml_jax.runs.problem import Data, Metric, Problem

with epy.lazy_imports():  # so that `--help` and bad flags are answered at once
    from camml_jax.distances import baselines, completion, episodes, generated, graphs, learner
    from camml_jax.runs import recipes

if TYPE_CHECKING:
    from camml_jax.runs.trained import Trained

_LEARNED = Needs("a curvature that is learned", lambda plan: plan.method.learns_curvature)
_FILES = Needs("--data", lambda plan: plan.problem.data)
_OF_LAYERS = (
    "feature_scale", "point_spread", "shared_curvature", "literal_projection", "bfloat16",
    "implementation", "weight_decay",
)  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True)
class Distances(Problem):
    """Predicts the distances among new objects from a few that were measured.

    A task is some nodes of one graph. The learner places them in a space whose curvature it adapts,
    and is scored by its summed absolute error over the summed true distance, on the unknown pairs.

    Attributes:
        data: A folder with `train`, `val` and `test` folders of edge lists. Without one, the graphs
            are generated: trees, road-like graphs, meshes and spheres.
        lengths: The column that holds the edges' lengths, `auto` to find it, or `none`.
        header: Whether an edge list's first row names its columns, or `None` to find out.
        nodes: Nodes in a task.
        known: The share of their pairs whose distances are known.
        dim: The dimension of the space, which the method's `factors` share equally.
        min_curvature: The least that a learned curvature can be, at a mean distance of 1.
        max_curvature: The most. A whole sphere has 2.5.
    """

    kind, metric = "distances", Metric("error", higher_is_better=False)
    curves_layers = False
    generates_start = True

    data: str = data_option(
        "A folder with train, val and test folders of edge lists. By default, generated graphs."
    )
    lengths: str = option(
        "auto",
        "The column of the edges' lengths, or none to count hops.",
        needs=_FILES,
        may_change="in a test",
    )
    header: bool | None = option(
        False,
        "Each edge list's first row names its columns. By default this is found out.",
        tuned=True,
        needs=_FILES,
        may_change="in a test",
    )
    nodes: int = option(32, "Nodes in a task.", 4, 2000, may_change="in a test")
    known: float = option(0.4, "The share of pairs that is known.", 0, 1, may_change="in a test")
    dim: int = option(2, "The space's dimension, which its --factors share equally.", 2, 64)
    min_curvature: float = option(
        -1000.0, "The least curvature, at a mean distance of 1.", -10_000, -0.01, needs=_LEARNED
    )
    max_curvature: float = option(
        8.0, "The most curvature. A whole sphere has 2.5.", 0.01, 100, needs=_LEARNED
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "data", located(self.data))

    def defaults(self, method: Method) -> dict[str, Any]:
        return {
            "header": None,
            "steps": 300,
            "meta_batch": 8,
            "inner_steps": 20,
            "eval_inner_steps": 20,
            "inner_rate": 0.8,
            "curvature_rate": 0.8,
            "extra_step_scale": 0.5,
            "factors": 1,
            "outer_rate": 5e-3,
            "outer_clip": 0.1,
            "multi_step_loss": False,
            "eval_every": 100,
            "eval_tasks": 400,
            "val_tasks": 128,
        }

    def idle(self, plan: Plan) -> dict[str, str]:
        idle = dict.fromkeys(_OF_LAYERS, "a network with layers")
        method = plan.method
        if not method.is_curved or {"gap", "approx_gap", "anil"} & {*method.rules}:
            idle["method"] = "a network with layers, and distances take caml, fixed or control"
        return idle

    def read(self) -> Data:
        return self._data("train", "val", "test")

    def read_test(self, trained_on: Any, shape: Any) -> Data:
        return self._data("test")

    def _data(self, *splits: str) -> Data:
        pairs = self.nodes * (self.nodes - 1) // 2
        known = round(self.known * pairs)
        if not self.nodes - 1 <= known < pairs:
            raise ValueError(
                f"--known={self.known} gives {known} of {pairs} pairs: it must give at least "
                f"{self.nodes - 1} to connect the nodes, and leave one to predict"
            )
        if self.data:
            words: dict[str, str | bool] = {"auto": True, "none": False}
            header = self.header if isinstance(self.header, bool) else None
            found = graphs.read(
                Path(self.data), splits, header, words.get(self.lengths, self.lengths)
            )
        else:
            found = {s: generated.split(s, max(episodes.POOL, self.nodes)) for s in splits}
        return Data(
            {
                split: episodes.DistanceEpisodes.create(own, self.nodes, known, self.dim)
                for split, own in found.items()
            },
            classes={
                split: {name: graphs.digests(graph) for name, graph in own.items()}
                for split, own in found.items()
            },
            source=self.data or "generated graphs",
            baselines={
                "paths through the known pairs": baselines.paths,
                "low-rank completion": baselines.low_rank,
                "triangle bounds": baselines.bounds,
            },
        )

    def recipe(self, plan: Plan, shape: Any) -> recipes.Recipe:
        method = plan.method
        dim, spare = divmod(self.dim, method.factors)
        if spare or dim < 2:
            raise ValueError(
                f"--dim={self.dim} cannot be shared by --factors={method.factors}: each needs the "
                "same number of dimensions, and at least two to be curved"
            )
        held = 0.0 if method.base is Base.CONTROL else method.fixed_curvature
        bounds = self.min_curvature, self.max_curvature
        pace = 10 if method.base is Base.FIXED else 1  # only the outer loop can move its curvature
        return learner.recipe(plan, learner.Embedding(method.factors, dim, bounds, held, pace))

    def completer(self, run: Trained) -> completion.Completer:
        """Returns what `Trained.complete_distances` calls."""
        return completion.Completer(run)
