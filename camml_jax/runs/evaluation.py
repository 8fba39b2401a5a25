"""Scores a learner on held-out tasks."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from camml_jax import meta
from camml_jax.runs.plan import Plan
from camml_jax.runs.programs import Program, Programs
from camml_jax.runs.recipes import Recipe
from camml_jax.tasks.episodes import Episodes, task_keys

# Validation and test tasks do not depend on the seed, so any two runs can be paired.
_TASK_SEEDS = {"val": 2**31 - 2, "test": 2**31 - 1}
_NOISE_SEED = 2**31 - 3
_EVALUATED_AT_ONCE = 100
_PADDING = 0.05  # of the tasks, that may be scored only to fill a round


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


def _score(
    recipe: Recipe, params: meta.MetaParams, tasks: Any, numbers: Array, **how: Any
) -> dict[str, Array]:
    keys = task_keys(jax.random.key(_NOISE_SEED), numbers)
    return recipe.learner.evaluate(params, tasks, how["steps"], every_step=how["every"], key=keys)


def _round_size(counts: list[int], most: int) -> int:
    """The most tasks at once that divide among the devices, and nearly into every count."""
    devices = jax.device_count()
    sizes = range(devices, most + 1, devices)
    fitting = (n for n in sizes if all(-count % n <= _PADDING * sum(counts) for count in counts))
    return max(fitting, default=devices)


class HeldOut:
    """The validation or test tasks of a plan, or all of them if there are fewer, in equal rounds.

    Both splits take rounds of one size, so that one program can score them.
    """

    def __init__(self, plan: Plan, episodes: Episodes, split: str) -> None:
        self._episodes, self._split, schedule = episodes, split, plan.schedule
        counts = {"val": schedule.val_tasks, "test": schedule.eval_tasks}
        self.count = min(counts[split], episodes.total or counts[split])
        most = min(_EVALUATED_AT_ONCE, episodes.lookahead)
        self._size = _round_size([self.count] if episodes.total else [*counts.values()], most)

    def _round(self, start: int) -> tuple[Any, np.ndarray]:
        staged = held_out(self._episodes, self._split, start, start + self._size)
        return _draw(self._episodes, staged), np.arange(start, start + self._size)

    def _rounds(self) -> Iterator[tuple[Any, np.ndarray]]:
        return map(self._round, range(0, self.count, self._size))

    def first(self) -> Any:
        """Returns the first task, as a batch of one."""
        return jax.tree.map(lambda x: x[:1], self._round(0)[0])

    def evaluator(self, programs: Programs, params: meta.MetaParams) -> Program:
        """Starts to compile what `evaluate` needs, for parameters like these."""
        schedule, steps = programs.plan.schedule, programs.plan.method.eval_steps
        # Validation needs only the last step's score. It shares the test's program, which gives
        # them all, unless the others would cost much beside the training in between.
        is_cheap = 2 * schedule.val_tasks * steps <= schedule.eval_every * schedule.meta_batch
        how = {"steps": steps, "every": self._split == "test" or is_cheap}
        return programs.of(_score, jax.device_get(params), *self._round(0), **how)

    def evaluate(self, evaluator: Program, params: meta.MetaParams) -> dict[str, np.ndarray]:
        """Returns scores `[count, columns]`. The last column is after the last inner step."""
        params = jax.device_get(params)
        return self._joined(lambda tasks, numbers: evaluator(params, tasks, numbers))

    def scores(self, baseline: Callable[[Any], Array]) -> np.ndarray:
        """Returns `[count]` scores of a function of one task."""
        return self._joined(jax.jit(lambda tasks, numbers: lax.map(baseline, tasks)))

    def _joined(self, function: Callable) -> Any:
        parts = [jax.device_get(function(*arguments)) for arguments in self._rounds()]
        return jax.tree.map(lambda *xs: np.concatenate(xs)[: self.count].astype(float), *parts)
