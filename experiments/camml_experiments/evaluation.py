"""Scores a learner on held-out tasks."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from camml_jax import meta
from camml_jax.runs.methods import Recipe
from camml_jax.tasks import Episodes

# Validation and test tasks do not depend on the seed, so any two runs can be paired.
_TASK_SEEDS = {"val": 2**31 - 2, "test": 2**31 - 1}
_EVALUATED_AT_ONCE = 100


@jax.jit
def task_keys(key: Array, numbers: Array) -> Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)


def held_out_keys(split: str, start: int, stop: int) -> Array:
    return task_keys(jax.random.key(_TASK_SEEDS[split]), np.arange(start, stop))


def evaluator(recipe: Recipe, episodes: Episodes, split: str, count: int, steps: int) -> Callable:
    """Returns a function from meta-parameters to scores `[count, columns]` on held-out tasks.

    Test tasks are scored after every inner step, and validation tasks after the last.
    """
    rounds = -(-count // min(_EVALUATED_AT_ONCE, episodes.lookahead))
    size = -(-count // (rounds * jax.device_count())) * jax.device_count()

    @jax.jit
    def score(params: meta.MetaParams, episodes: Episodes, staged: Any) -> dict[str, Array]:
        tasks = jax.vmap(episodes.draw)(staged)
        return recipe.learner.evaluate(params, tasks, steps, every_step=split == "test")

    def evaluate(params: meta.MetaParams) -> dict[str, np.ndarray]:
        parts = [
            jax.device_get(
                score(params, episodes, episodes.stage(held_out_keys(split, i, i + size)))
            )
            for i in range(0, count, size)
        ]
        return jax.tree.map(lambda *xs: np.concatenate(xs)[:count].astype(float), *parts)

    return evaluate
