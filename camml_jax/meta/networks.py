"""The small networks inside the curvature generator and updater, as plain pytrees."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

Dense = dict[str, Array]
Memory = tuple[Array, Array]


def init_dense(key: Array, inputs: int, outputs: int, gain: float = 1.0) -> Dense:
    weights = jax.random.normal(key, (inputs, outputs)) * (gain * inputs**-0.5)
    return {"weights": weights, "bias": jnp.zeros(outputs)}


def dense(layer: Dense, x: Array) -> Array:
    return x @ layer["weights"] + layer["bias"]


def init_mlp(key: Array, sizes: Sequence[int]) -> list[Dense]:
    """The last layer starts small, so that what the network modulates starts almost unchanged."""
    gains = [1.0] * (len(sizes) - 2) + [0.01]
    return [
        init_dense(jax.random.fold_in(key, i), *pair, gains[i])
        for i, pair in enumerate(itertools.pairwise(sizes))
    ]


def mlp(layers: Sequence[Dense], x: Array) -> Array:
    for layer in layers[:-1]:
        x = jax.nn.relu(dense(layer, x))
    return dense(layers[-1], x)


def init_lstm(key: Array, inputs: int, hidden: int) -> Dense:
    return init_dense(key, inputs + hidden, 4 * hidden)


def lstm(layer: Dense, memory: Memory, x: Array) -> Memory:
    """Returns the new cell and output."""
    gates = dense(layer, jnp.concatenate([x, memory[1]], axis=-1))
    write, forget, read, candidate = jnp.split(jax.nn.sigmoid(gates), 4, axis=-1)
    cell = forget * memory[0] + write * (2 * candidate - 1)
    return cell, read * jnp.tanh(cell)
