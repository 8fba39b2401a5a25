"""The settings that several problems share: where the data is, and which backbone reads it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from etils import epy

from camml_jax.runs.method import Method
from camml_jax.runs.options import Needs, declared, option
from camml_jax.runs.plan import Plan
from camml_jax.runs.problem import Problem

with epy.lazy_imports():  # so that `--help` and bad flags are answered at once
    import numpy as np

    from camml_jax import nn
    from camml_jax.data import benchmarks
    from camml_jax.runs import recipes

BUILT_IN = Needs("a built-in backbone", lambda plan: not plan.problem.has_own_backbone)


def backbone_option(*built_in: str, tuned: bool = False) -> Any:
    help = "The feature extractor. FUNCTION returns a Flax module of your own."
    return option(built_in[0], help, of=built_in, is_code=True, tuned=tuned)


def data_option(help: str) -> Any:
    return option("", help, may_change="in a test")


def located(data: str | os.PathLike) -> str:
    """Makes a path absolute, so that a run finds its data again from another folder."""
    data = os.fspath(data)
    path = Path(data).expanduser()
    if not data or not path.exists() or data in (*benchmarks.BENCHMARKS, "celeb_a"):
        return data
    return str(path.resolve())


def by_class(labels: np.ndarray, names: Sequence[str], digests: np.ndarray) -> dict:
    """Groups examples' hashes as `Data.classes` wants them. A label of -1 is in no class."""
    ends = np.cumsum(np.bincount(labels + 1, minlength=len(names) + 1))
    groups = np.split(digests[np.argsort(labels, kind="stable")], ends[:-1])
    return dict(zip(names, groups[1:], strict=True))


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithBackbone(Problem):
    """A problem whose backbone a user may replace."""

    backbone: str | Callable = backbone_option("mlp")

    def __post_init__(self) -> None:
        super().__post_init__()
        if hasattr(self, "data"):
            object.__setattr__(self, "data", located(self.data))

    @property
    def has_own_backbone(self) -> bool:
        return declared(self)["backbone"].names_code(self.backbone)

    def own_backbone(self, manifold: nn.Manifold | None) -> nn.OwnBackbone:
        return nn.OwnBackbone(recipes.own_code(self.backbone), manifold)

    def mlp(self, method: Method, width: int, depth: int, bias_spread: float = 0.0) -> Any:
        """Returns dense layers, or the user's backbone in their place."""
        if self.has_own_backbone:
            return self.own_backbone(method.manifold)
        return nn.MLP(
            (width,) * depth, method.manifold, dtype=method.dtype, bias_spread=bias_spread
        )

    def gap_layers(self, built_in: str) -> str:
        return "backbone.*kernel$" if self.has_own_backbone else built_in

    def idle(self, plan: Plan) -> dict[str, str]:
        return {"bfloat16": BUILT_IN.what} if self.has_own_backbone else {}
