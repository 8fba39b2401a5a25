"""Surrogate losses whose gradient is the policy gradient.

They differ in their second derivatives, and so in the meta-gradient. Each takes the current
log-probabilities of the recorded actions.
"""

import jax.numpy as jnp
from jax import Array, lax

from camml_jax.rl.rollouts import Rollouts

_LARGEST_LOG_RATIO = 3.0


def plain(log_probs: Array, rollouts: Rollouts) -> Array:
    """The papers' surrogate. Biased: it ignores that the parameters chose the rollouts."""
    return -rollouts.mean(log_probs * rollouts.advantages)


def ratio(log_probs: Array, rollouts: Rollouts) -> Array:
    """How much likelier each action is now than when it was taken."""
    change = log_probs - rollouts.behaviour.log_prob(rollouts.actions)
    return jnp.exp(jnp.minimum(change, _LARGEST_LOG_RATIO))


def lvc(log_probs: Array, rollouts: Rollouts) -> Array:
    """ProMP's low-variance DiCE. Biased: it credits each action alone, not those before it."""
    return -rollouts.mean(ratio(log_probs, rollouts) * rollouts.advantages)


def dice(log_probs: Array, rollouts: Rollouts) -> Array:
    """DiCE, whose derivatives of every order are unbiased, at the cost of their variance."""
    score = log_probs - lax.stop_gradient(log_probs)
    so_far = jnp.cumsum(score, axis=0)
    return -rollouts.mean((jnp.exp(so_far) - jnp.exp(so_far - score)) * rollouts.advantages)


ESTIMATORS = {"plain": plain, "lvc": lvc, "dice": dice}
"""The inner surrogates by name, each `(log_probs[time, episodes], rollouts) -> loss`."""
