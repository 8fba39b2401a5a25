"""Estimates how much better each action did than its policy usually does."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from camml_jax.rl.rollouts import Rollouts

_RIDGE = 1e-5


def discounted(values: Array, discount: float) -> Array:
    def add(later: Array, now: Array) -> tuple[Array, Array]:
        return (now + discount * later,) * 2

    return lax.scan(add, jnp.zeros_like(values[0]), values, reverse=True)[1]


def linear_baseline(rollouts: Rollouts, returns: Array) -> Array:
    """Ridge regression of returns on the observation, its square and a cubic in time."""
    observed = jnp.clip(rollouts.observations, -10, 10)
    time = jnp.broadcast_to(jnp.linspace(0, 1, len(returns))[:, None], returns.shape)
    features = jnp.concatenate([observed, observed**2, time[..., None] ** jnp.arange(4)], axis=-1)
    rows = lax.collapse(features * rollouts.weights[..., None], 0, 2)
    with jax.default_matmul_precision("highest"):
        gram = rows.T @ rows
        # Relative to the diagonal, so that it is not lost to rounding in float32.
        ridge = jnp.diag(_RIDGE * (jnp.diag(gram) + 1))
        fitted = rows @ jnp.linalg.solve(gram + ridge, rows.T @ returns.ravel())
    return fitted.reshape(returns.shape)


def with_advantages(rollouts: Rollouts, discount: float, gae_lambda: float) -> Rollouts:
    """Generalised advantage estimation over the linear baseline, standardised within the task."""
    values = linear_baseline(rollouts, discounted(rollouts.rewards, discount))
    following = jnp.concatenate([values[1:], jnp.zeros_like(values[:1])])
    advantages = discounted(rollouts.rewards + discount * following - values, discount * gae_lambda)
    return rollouts._replace(advantages=standardised(rollouts, advantages))


def standardised(rollouts: Rollouts, values: Array) -> Array:
    centred = (values - rollouts.mean(values)) * rollouts.weights
    return centred * lax.rsqrt(rollouts.mean(centred**2) + 1e-8)
