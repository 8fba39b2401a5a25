"""Scores a learner on held-out tasks."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from camml_jax import meta
from camml_jax.runs import runtime
from camml_jax.runs.recipes import MetaLearner
from camml_jax.tasks.episodes import Episodes, task_keys

# Validation and test tasks do not depend on the seed, so any two runs can be paired.
_TASK_SEEDS = {"val": 2**31 - 2, "test": 2**31 - 1}
_NOISE_SEED = 2**31 - 3
_EVALUATED_AT_ONCE = 100


def held_out(episodes: Episodes, split: str, start: int, stop: int) -> Any:
    """Stages the validation or test tasks with these numbers."""
    numbers = np.arange(start, stop)
    return episodes.stage_held_out(task_keys(jax.random.key(_TASK_SEEDS[split]), numbers), numbers)


def first_tasks(episodes: Episodes, count: int) -> Any:
    """Returns the first test tasks, stacked."""
    return _draw(episodes, held_out(episodes, "test", 0, count))


@jax.jit
def _draw(episodes: Episodes, staged: Any) -> Any:
    return jax.vmap(episodes.draw)(staged)


class HeldOut:
    """The first `count` tasks of a split, or all of them if it has fewer, in equal rounds."""

    def __init__(self, episodes: Episodes, split: str, count: int) -> None:
        self._episodes, self._split = episodes, split
        self.count = min(count, episodes.total or count)
        rounds = -(-self.count // min(_EVALUATED_AT_ONCE, episodes.lookahead))
        self._size = -(-self.count // (rounds * jax.device_count())) * jax.device_count()

    def _rounds(self) -> Iterator[tuple[Episodes, Any, np.ndarray]]:
        for start in range(0, self.count, self._size):
            staged = held_out(self._episodes, self._split, start, start + self._size)
            yield self._episodes, staged, np.arange(start, start + self._size)

    def _joined(self, function: Callable, *leading: Any) -> Any:
        parts = [jax.device_get(function(*leading, *arguments)) for arguments in self._rounds()]
        return jax.tree.map(lambda *xs: np.concatenate(xs)[: self.count].astype(float), *parts)

    def evaluator(
        self, learner: MetaLearner, params: meta.MetaParams, steps: int
    ) -> Callable[[meta.MetaParams], dict[str, np.ndarray]]:
        """Compiles a function from parameters like `params` to scores `[count, columns]`.

        Test tasks are scored after every inner step, and validation tasks after the last.
        """

        def score(params: meta.MetaParams, episodes: Episodes, staged: Any, numbers: Array) -> Any:
            tasks, keys = _draw(episodes, staged), task_keys(jax.random.key(_NOISE_SEED), numbers)
            return learner.evaluate(
                params, tasks, steps, every_step=self._split == "test", key=keys
            )

        program, _ = runtime.compiled(score, jax.device_get(params), *next(self._rounds()))
        return lambda params: self._joined(program, jax.device_get(params))

    def scores(self, baseline: Callable[[Any], Array]) -> np.ndarray:
        """Returns `[count]` scores of a function of one task."""

        def score(episodes: Episodes, staged: Any, numbers: Array) -> Array:
            return lax.map(lambda one: baseline(episodes.draw(one)), staged)

        return self._joined(jax.jit(score))
