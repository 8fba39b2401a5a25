"""Initialisers set a task's starting parameters from its data, before the first inner step."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from camml_jax.meta import networks, trees
from camml_jax.meta.trees import CURVATURES, PyTree, Where


class Initialiser(NamedTuple):
    """Sets a task's starting parameters from the objective's `aux` on its support set.

    Attributes:
        apply: `(learned, params, aux) -> params`.
        init: `(key, params, aux) -> learned`, its own parameters, trained by the outer loop.
    """

    apply: Callable[[PyTree, PyTree, Mapping], PyTree]
    init: Callable[[Array, PyTree, Mapping], PyTree] = lambda key, params, aux: ()


def curvature_generator(
    size: int = 64, rank: int = 5, where: Where = CURVATURES, reach: float = 1.0
) -> Initialiser:
    """CAML's curvature generator (equations 25 to 27): `k ← k + 2σ(MLP(mean(Ux ⊙ Vx))) - 1`.

    The `x` are the rows of the objective's `aux["features"]`, of shape `[examples, width]`. The
    mean is weighted by `aux["weights"]`, or else leaves out what the data's `mask` marks as
    padding.

    Args:
        size: The number of second moments, and the width of the MLP.
        rank: How many products are summed into each moment.
        where: The paths of the curvatures.
        reach: Multiplies the shift.

    Returns:
        An initialiser that shifts each curvature by up to `reach`, and at first by almost nothing.
    """

    def init(key: Array, params: PyTree, aux: Mapping) -> PyTree:
        count = ravel_pytree(trees.pick(params, where))[0].size
        if not count:
            raise ValueError(f"the curvature generator found no parameter that matches {where!r}")
        if "features" not in aux:
            raise ValueError(
                'the curvature generator needs the objective to return aux["features"]'
            )
        keys, width = jax.random.split(key, 3), aux["features"].shape[-1]
        return {
            "left": networks.init_dense(keys[0], width, rank * size),
            "right": networks.init_dense(keys[1], width, rank * size),
            "mlp": networks.init_mlp(keys[2], (size, size, count)),
        }

    def apply(learned: PyTree, params: PyTree, aux: Mapping) -> PyTree:
        features = aux["features"]
        weights = aux.get("weights", jnp.ones(len(features)))
        chex.assert_shape([features, weights], [(None, None), (len(features),)])
        products = networks.dense(learned["left"], features) * networks.dense(
            learned["right"], features
        )
        moments = (weights @ products).reshape(rank, size).sum(0) / weights.sum()
        # Products of features have heavy tails, which would saturate the sigmoid.
        moments *= jax.lax.rsqrt(1 + jnp.square(moments).mean())
        curvatures, unravel = ravel_pytree(trees.pick(params, where))
        shift = 2 * jax.nn.sigmoid(networks.mlp(learned["mlp"], moments)) - 1
        return trees.put(params, unravel(curvatures + reach * shift))

    return Initialiser(apply, init)
