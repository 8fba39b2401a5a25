"""Runs a policy in a task. Arrays are `[time, episodes, ...]`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from camml_jax.rl.policy import Gaussian

if TYPE_CHECKING:
    from camml_jax.rl.families import Family

_LARGEST = 1e4  # an observation or reward beyond this means that the simulation blew up


class Rollouts(NamedTuple):
    """Episodes of one task.

    Attributes:
        observations: `[time, episodes, size]`, after scaling.
        actions: `[time, episodes, actions]`, before clipping.
        behaviour: The distribution that the actions came from.
        rewards: `[time, episodes]`.
        weights: `[time, episodes]`: 1, or 0 after termination and throughout a diverged episode.
        advantages: `[time, episodes]`, standardised within the task.
        measures: The means of the family's own `measures`.
    """

    observations: Array
    actions: Array
    behaviour: Gaussian
    rewards: Array
    weights: Array
    advantages: Array
    measures: dict[str, Array]

    def mean(self, values: Array) -> Array:
        """Returns the mean of `values[time, episodes]` over the steps that count."""
        return (self.weights * values).sum() / jnp.maximum(self.weights.sum(), 1e-12)

    def summary(self) -> dict[str, Array]:
        """The mean undiscounted return, which is NaN if every episode diverged, and more."""
        sound = self.weights[0].sum()
        counts = {"return": self.rewards.sum() / sound, "diverged": self.weights.shape[1] - sound}
        return counts | self.measures


def simulate(
    family: "Family",
    policy: Callable[[Array], Gaussian],
    task: Any,
    key: Array,
    episodes: int,
    horizon: int,
) -> tuple[Rollouts, Any]:
    """Runs fresh episodes of one task.

    Args:
        family: The environment and its rewards.
        policy: Maps observations `[episodes, size]` to a `Gaussian`.
        task: What the family's `sample` drew.
        key: Seeds the starting states and the actions.
        episodes: How many run side by side.
        horizon: Steps in each.

    Returns:
        The rollouts, with advantages of zero, and Brax's pipeline states `[time, episodes, ...]`.
    """
    reset_key, noise_key = jax.random.split(key)

    def step(carry: tuple, noise: Array) -> tuple[tuple, tuple]:
        state, alive = carry
        observations = state.obs * family.observation_scale
        behaviour = policy(observations)
        actions = behaviour.mean + jnp.exp(behaviour.log_std) * noise
        clipped = jnp.clip(actions, -1, 1)
        state = jax.vmap(family.env.step)(state, clipped)
        rewards, done = jax.vmap(family.outcome, (None, 0, 0))(task, state, clipped)
        measures = jax.vmap(family.measures, (None, 0))(task, state)
        recorded = (
            (observations, actions, behaviour, rewards),
            alive,
            measures,
            state.pipeline_state,
        )
        return (state, alive & jnp.logical_not(done)), recorded

    start = (
        jax.vmap(family.env.reset)(jax.random.split(reset_key, episodes)),
        jnp.ones(episodes, bool),
    )
    noise = jax.random.normal(noise_key, (horizon, episodes, family.env.action_size))
    _, (arrays, alive, measures, physics) = lax.scan(step, start, noise)

    bounded = [
        (jnp.abs(x) < _LARGEST).reshape(*alive.shape, -1).all(-1) for x in jax.tree.leaves(arrays)
    ]
    valid = alive & (jnp.stack(bounded).all(0) | ~alive).all(0)

    def masked(x: Array) -> Array:  # a weight of zero would not remove a NaN
        return jnp.where(jnp.expand_dims(valid, range(2, x.ndim)), x, 0)

    observations, actions, behaviour, rewards = jax.tree.map(masked, arrays)
    measures = {name: masked(x).sum() / valid.sum() for name, x in measures.items()}
    weights = valid.astype(rewards.dtype)
    return Rollouts(
        observations, actions, behaviour, rewards, weights, 0 * weights, measures
    ), physics
