"""A user's rules and backbones, for the binaries to import by name."""

import flax.linen as nn
import jax.numpy as jnp
import optax

from camml_jax import meta
from camml_jax.nn import Curved


def doubling():
    return meta.stateless(lambda _, grads: optax.tree.scale(2.0, grads))


def whole_step():
    return meta.sgd(0.02)


def learned_rate():
    return meta.stateless(
        lambda log, grads: optax.tree.scale(jnp.exp(log), grads), lambda key, params: jnp.zeros(())
    )


class Backbone(nn.Module):
    manifold: object = None

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(not train, momentum=0.5)(nn.Dense(8)(x.reshape(len(x), -1)))
        return nn.Dropout(0.1, deterministic=not train)(Curved(self.manifold)(nn.relu(x)))


def backbone():
    return Backbone()


def curved_backbone(manifold):
    return Backbone(manifold)


def dense():
    return nn.Dense(10)
