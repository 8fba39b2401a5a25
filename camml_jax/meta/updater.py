"""The curvature updating scheme: a learned rate and search direction for each curvature."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from camml_jax.meta import networks
from camml_jax.meta.rules import Rule, chain, only
from camml_jax.meta.trees import CURVATURES, PyTree, Where, excluding

_HIDDEN = 4
_RATE_RANGE = 5.0  # rates stay within a factor of exp(5) of the base rate


def curvature_updater(
    rate: float, *, learn_rates: bool = True, learn_directions: bool = True
) -> Rule:
    """CAML's curvature updater (equations 28 to 30), which steps by `-α ⊙ T`.

    Args:
        rate: Where `α` starts. The rule begins as gradient descent at this rate.
        learn_rates: Let a three-layer network over all curvatures and their gradients give `α`.
        learn_directions: Let a two-layer LSTM, shared by the curvatures, add a correction to the
            gradient to give `T`.

    Returns:
        A rule for the curvatures alone, as in `caml_rule`. Its state's `rates` are the latest `α`.
    """

    def init(key: Array, params: PyTree) -> PyTree:
        count, keys, learned = ravel_pytree(params)[0].size, jax.random.split(key, 4), {}
        if learn_rates:
            learned["rates"] = networks.init_mlp(keys[0], (2 * count, 2 * count, 2 * count, count))
        if learn_directions:
            learned["lstm"] = [
                networks.init_lstm(keys[i], n, _HIDDEN) for i, n in ((1, 2), (2, _HIDDEN))
            ]
            learned["readout"] = networks.init_mlp(keys[3], (_HIDDEN, 1))
        return learned

    def start(learned: PyTree, params: PyTree) -> PyTree:
        curvatures = ravel_pytree(params)[0]
        blank = jnp.zeros((curvatures.size, _HIDDEN), curvatures.dtype)
        return {"memory": [(blank, blank)] * 2, "rates": jnp.full_like(curvatures, rate)}

    def update(learned: PyTree, grads: PyTree, state: PyTree, params: PyTree, step: Array) -> tuple:
        direction, unravel = ravel_pytree(grads)
        squashed = direction * jax.lax.rsqrt(1 + direction * direction)
        inputs = jnp.stack([ravel_pytree(params)[0], squashed], axis=-1)
        rates, memory = state["rates"], state["memory"]
        if learn_rates:
            logs = networks.mlp(learned["rates"], inputs.ravel())
            rates = rate * jnp.exp(_RATE_RANGE * jnp.tanh(logs / _RATE_RANGE))
        if learn_directions:
            first = networks.lstm(learned["lstm"][0], memory[0], inputs)
            memory = [first, networks.lstm(learned["lstm"][1], memory[1], first[1])]
            direction += networks.mlp(learned["readout"], memory[1][1])[:, 0]
        return unravel(-rates * direction), {"memory": memory, "rates": rates}

    return Rule(update, init, start)


def caml_rule(weights: Rule, curvatures: Rule, where: Where = CURVATURES) -> Rule:
    """Adapts the curvatures by one rule, and everything else by another.

    Args:
        weights: The rule for all other leaves, such as `sgd(rate)`.
        curvatures: The rule for the curvatures, such as `curvature_updater(rate)`.
        where: The paths of the curvatures.

    Returns:
        A rule that takes the whole step.
    """
    return chain(only(excluding(where), weights), only(where, curvatures))
