"""Runs meta-updates in compiled stretches of about a second."""

import collections
import logging
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from camml_jax import meta
from camml_jax.runs import runtime
from camml_jax.runs.programs import Programs
from camml_jax.runs.recipes import Recipe
from camml_jax.tasks.episodes import Episodes, task_keys

_log = logging.getLogger(__name__)
_SECONDS = 1.0
_NOISE = 2**32 - 1  # no task has this number


def _meta_step(recipe: Recipe, state: meta.State, tasks: Any, noise: Array) -> tuple:
    after, metrics = recipe.learner.meta_step(state, tasks, noise)
    return jax.tree.leaves(after), metrics


class Stretches:
    """A task depends only on the key and its number, so grouping updates never changes a result."""

    def __init__(
        self, programs: Programs, episodes: Episodes, state: meta.State, key: Array
    ) -> None:
        meta_step, batch = programs.traced(_meta_step), programs.plan.schedule.meta_batch

        def advance(
            rates: dict,
            state: meta.State,
            episodes: Episodes,
            staged: Any,
            span: tuple,
            noise: Array,
        ) -> tuple:
            def update(i: Array, carry: tuple) -> tuple:
                own = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, i * batch, batch), staged)
                leaves, metrics = meta_step(rates, carry[0], jax.vmap(episodes.draw)(own), noise)
                after = jax.tree.unflatten(jax.tree.structure(state), leaves)
                loss = jnp.where(after.streak == 0, metrics["loss"], 0)
                return after, carry[1] + loss, carry[2] + metrics.get("diverged", 0)

            return lax.fori_loop(span[0], span[1], update, (state, jnp.zeros(()), jnp.zeros(())))

        self._episodes, self._key, self._batch = episodes, jax.random.wrap_key_data(key), batch
        self._noise = jax.random.key_data(jax.random.fold_in(self._key, _NOISE))
        self._capacity = max(episodes.lookahead // batch, 1)
        self._timings: collections.deque[float] = collections.deque(maxlen=100)
        self._stage(int(state.step))
        self.program = programs.start(
            "advance", advance, state, episodes, self._staged, (0, 0), self._noise
        )

    def _stage(self, step: int) -> None:
        numbers = step * self._batch + np.arange(self._capacity * self._batch, dtype=np.uint32)
        self._first, self._staged = step, self._episodes.stage(task_keys(self._key, numbers))

    @property
    def seconds_per_step(self) -> float:
        """The recent median, sampling included, without the first stretch if there are others."""
        return statistics.median([*self._timings][1:] or self._timings)

    def run(self, state: meta.State, most: int) -> tuple[meta.State, dict[str, float]]:
        """Takes up to `most` updates. Returns the state, and scalars to record."""
        (fitting,) = runtime.agreed(int(_SECONDS / self._timings[-1]) if self._timings else 1)
        used = int(state.step) - self._first
        count = min(max(fitting, 1), self._capacity - used, most)
        began, step = time.perf_counter(), int(state.step) + count
        after, total, masked = self.program(
            state, self._episodes, self._staged, (used, used + count), self._noise
        )
        if used + count == self._capacity:
            self._stage(step)  # while the device works
        skipped = int(after.skipped) - int(state.skipped)
        self._timings.append((time.perf_counter() - began) / max(count, 1))

        scalars = {"loss": float(total) / (count - skipped)} if skipped < count else {}
        if skipped:
            _log.warning("Skipped %d non-finite updates before step %d.", skipped, step)
            scalars["skipped"] = skipped
        if masked:
            _log.warning("Masked %d diverged simulations before step %d.", masked, step)
            scalars["masked"] = int(masked)
        return after, scalars
