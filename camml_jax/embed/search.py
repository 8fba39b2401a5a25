"""Chooses how to split the dimensions into factors, by short trials."""

import functools
import logging
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from camml_jax.embed import polar
from camml_jax.embed.polar import Polar

_log = logging.getLogger(__name__)


class Trial(NamedTuple):
    dims: tuple[int, ...]
    params: Polar
    error: float


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def advance(step: Callable, state: Any, data: Any, first: int, last: int, steps: int) -> Any:
    """Takes the steps from `first` up to `last`, of a run of `steps`."""
    return lax.fori_loop(first, last, lambda now, state: step(state, data, now, steps), state)


def splits(dim: int, most: int) -> list[tuple[int, ...]]:
    """Returns up to five ways to cut `dim` into nearly equal factors, of two dimensions or more."""
    counts = np.unique(np.linspace(1, np.clip(dim // 2, 1, most), 5).round().astype(int))
    return [tuple(len(part) for part in np.array_split(range(dim), count)) for count in counts]


def signature(dims: Iterable[int], k: Iterable[float]) -> str:
    letters = ("H" if one < 0 else "S" if one > 0 else "E" for one in k)
    return " x ".join(f"{letter}{dim}" for letter, dim in zip(letters, dims, strict=True))


def best(trials: Iterable[Trial], measure: str) -> Trial:
    """Runs the trials, and returns the one of least error."""
    done = []
    for trial in trials:
        name = signature(trial.dims, polar.curvatures(trial.params))
        _log.info("Tried %s: %s %.4f", name, measure, trial.error)
        done.append(trial)
    return min(done, key=lambda trial: np.nan_to_num(trial.error, nan=np.inf))
