"""Few-shot regression of sine waves: the problem of `camml-sinusoid`."""

from __future__ import annotations

import dataclasses
from typing import Any

from etils import epy

from camml_jax.problems.common import BUILT_IN, WithBackbone
from camml_jax.runs.method import Base, Method
from camml_jax.runs.options import option
from camml_jax.runs.problem import Data
from camml_jax.runs.supervised import Supervised

with epy.lazy_imports():  # so that `--help` and bad flags are answered at once
    from camml_jax import nn, tasks
    from camml_jax.problems import baselines

_TEST_POINTS = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sinusoid(WithBackbone, Supervised):
    """Fits `A sin(ωx + b)` from a few points, under the CAML paper's protocol by default.

    Attributes:
        backbone: `mlp`, or a function that returns a Flax module, as `nn.OwnBackbone` takes.
        shots: Support points.
        queries: Query points in training. Tests use 100, evenly spaced.
        fixed_frequency: Hold `ω` at 1, as MAML's paper does. Otherwise it is from 0.8 to 1.2.
        width: The width of the hidden layers.
        depth: Their number.
    """

    kind = "sinusoid"

    shots: int = option(5, "Support points.", 1, 10**5, may_change="in a test")
    queries: int = option(
        10, "Query points in training. Tests use 100.", 1, 10**5, may_change="in a test"
    )
    fixed_frequency: bool = option(
        False, "Use MAML's waves, which all have one frequency.", may_change="in a test"
    )
    width: int = option(40, "Width of the hidden layers.", 1, 8192, needs=BUILT_IN)
    depth: int = option(2, "Hidden layers.", 1, 64, needs=BUILT_IN)

    def defaults(self, method: Method) -> dict[str, Any]:
        chosen: dict[str, Any] = {
            "steps": 24_000,
            "meta_batch": 5,
            "inner_steps": 1,
            "eval_inner_steps": 5,
            "eval_tasks": 2000,
            "val_tasks": 500,
            "eval_every": 2000,
            "outer_rate": 2e-3,
            "inner_clip": 30.0,
            "feature_scale": 0.17,
            "gain_spread": 0.5,
            "gap_layers": self.gap_layers("dense_[1-9].*kernel$"),
        }
        if method.base in (Base.CAML, Base.CONDITIONED):
            chosen |= {"inner_rate": 0.001, "extra_step_scale": 0.25}
        if method.base is Base.MAML and not method.rules:
            chosen |= {"outer_rate": 5e-3}
        return chosen

    def read(self) -> Data:
        return dataclasses.replace(
            super().read(), baselines={"Gaussian process": baselines.smooth_curve}
        )

    def episodes(self, split: str) -> tasks.Episodes:
        held_out = split != "train"
        queries = _TEST_POINTS if held_out else self.queries
        return tasks.Sinusoids(self.shots, queries, held_out, self.fixed_frequency)

    def model(self, method: Method, shape: Any) -> nn.Regressor:
        return nn.Regressor(self.mlp(method, self.width, self.depth))
