"""The least time that a computation could take here: its arithmetic or its memory traffic."""

import math

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import partial_eval

from benchmarks import timing


def rates():
    """Measures matrix operations a second, and bytes read plus written a second."""
    matrix, array = jnp.ones((2048, 2048)), jnp.ones(2**25)
    multiply = jax.jit(jnp.matmul)
    # Within one call the passes reuse their pages, whose first touch costs more than a copy.
    passes = jax.jit(lambda x: jax.lax.fori_loop(0, 32, lambda _, x: x + 1, x))
    return (
        2 * len(matrix) ** 3 / timing.seconds(lambda: multiply(matrix, matrix), budget=1),
        2 * 32 * array.nbytes / timing.seconds(lambda: passes(array), budget=1),
    )


def operations(function, *args):
    """Counts the operations of the products and convolutions that a function's results need."""
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    return _count(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def _count(jaxpr):
    total = 0
    for eqn in jaxpr.eqns:
        shapes = [var.aval.shape for var in (*eqn.invars, *eqn.outvars)]
        if eqn.primitive.name == "dot_general":
            summed = eqn.params["dimension_numbers"][0][0]
            total += 2 * math.prod(shapes[2]) * math.prod(shapes[0][axis] for axis in summed)
        elif eqn.primitive.name in ("convolve", "correlate"):
            channels = shapes[2][-1] * eqn.params["form"].size ** 2
            total += 2 * math.prod(shapes[0]) * channels
        # A loop of unknown length counts once, so this stays a lower bound.
        total += eqn.params.get("length", 1) * sum(map(_count, core.jaxprs_in_params(eqn.params)))
    return total


def size(*trees):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(trees))
