"""A Gaussian policy on a flat or curved backbone."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

_LEAST_LOG_STD = -5.0


class Gaussian(NamedTuple):
    """A normal distribution of actions, with independent coordinates.

    Attributes:
        mean: `[..., actions]`.
        log_std: The logarithm of each standard deviation, `[..., actions]`.
    """

    mean: Array
    log_std: Array

    def log_prob(self, action: Array) -> Array:
        """Returns the log density `[...]` of actions `[..., actions]`."""
        standard = (action - self.mean) * jnp.exp(-self.log_std)
        return -(0.5 * standard**2 + self.log_std + 0.5 * math.log(2 * math.pi)).sum(-1)

    def kl(self, other: "Gaussian") -> Array:
        """Returns `KL(self ‖ other)`."""
        spread = (jnp.exp(2 * self.log_std) + (self.mean - other.mean) ** 2) * jnp.exp(
            -2 * other.log_std
        )
        return (other.log_std - self.log_std + 0.5 * (spread - 1)).sum(-1)


class GaussianPolicy(nn.Module):
    """Maps observations `[..., size]` to a `Gaussian`, and to the features behind its mean.

    The standard deviation is learned, starts at 1, and does not depend on the observation.

    Attributes:
        backbone: A module that returns `nn.Features`, such as `nn.MLP`.
        actions: The number of coordinates in an action.
    """

    backbone: nn.Module
    actions: int

    @nn.compact
    def __call__(self, observations: Array) -> tuple[Gaussian, Array]:
        features = self.backbone(observations).values
        mean = nn.Dense(self.actions, kernel_init=nn.initializers.normal(0.01), name="head")(
            features
        )
        log_std = jnp.maximum(
            self.param("log_std", nn.initializers.zeros, (self.actions,)), _LEAST_LOG_STD
        )
        return Gaussian(mean, jnp.broadcast_to(log_std, mean.shape)), features
