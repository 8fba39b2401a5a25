"""Few-shot regression of `A sin(ωx + b)`."""

import math

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from camml_jax.meta import Task
from camml_jax.tasks.episodes import Episodes, Examples

_LOWEST, _HIGHEST = (0.1, 0.8, 0.0), (5.0, 1.2, math.pi)  # amplitude, frequency, phase


class Sinusoids(Episodes):
    """Waves `A sin(ωx + b)`, for `A` in `[0.1, 5]`, `ω` in `[0.8, 1.2]` and `b` in `[0, π]`.

    Inputs and targets are `[points, 1]`, and inputs are uniform in `[-5, 5]`.

    Attributes:
        shots: Points in the support set.
        queries: Query points.
        grid: Space the queries evenly, instead of drawing them.
        fixed_frequency: Hold `ω` at 1, as MAML's paper does.
    """

    shots: int = struct.field(pytree_node=False)
    queries: int = struct.field(pytree_node=False)
    grid: bool = struct.field(pytree_node=False, default=False)
    fixed_frequency: bool = struct.field(pytree_node=False, default=False)

    def plan(self, key: Array) -> Task:
        wave_key, support_key, query_key = jax.random.split(key, 3)
        amplitude, frequency, phase = jax.random.uniform(
            wave_key, (3,), minval=jnp.array(_LOWEST), maxval=jnp.array(_HIGHEST)
        )
        if self.fixed_frequency:
            frequency = jnp.ones(())
        support = jax.random.uniform(support_key, (self.shots, 1), minval=-5, maxval=5)
        query = jax.random.uniform(query_key, (self.queries, 1), minval=-5, maxval=5)
        if self.grid:
            query = jnp.linspace(-5, 5, self.queries)[:, None]
        return Task(
            *(Examples(x, amplitude * jnp.sin(frequency * x + phase)) for x in (support, query))
        )
