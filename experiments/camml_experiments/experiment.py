"""What a binary hands to the run driver."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from camml_jax import meta
from camml_jax.runs.methods import Recipe
from camml_jax.tasks import Episodes


@dataclasses.dataclass(frozen=True, eq=False)
class Experiment:
    """Tasks for each split, and the way to build a learner for them from settings."""

    episodes: Mapping[str, Episodes]
    shape: tuple[int, ...]
    build: Callable[[Any, tuple[int, ...]], Recipe]
    notes: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # added to the results
    warm_start: Callable[[meta.State], meta.State] = lambda state: state
    draw: Callable[[Recipe, meta.MetaParams], None] = lambda recipe, params: None  # its own plots
