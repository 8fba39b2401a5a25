"""A trust-region step on the policies that result from adaptation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from camml_jax.meta import MetaParams, batches
from camml_jax.rl import estimators
from camml_jax.rl.policy import Gaussian
from camml_jax.rl.rollouts import Rollouts

_CONJUGATE_STEPS = 10
_DAMPING = 1e-5
_BACKTRACKS = 15
_SHRINK = 0.8


def step(
    adapted: Callable[[MetaParams, Rollouts], tuple[Gaussian, Rollouts]],
    params: MetaParams,
    max_kl: float,
    **over: Any,
) -> tuple[MetaParams, Array]:
    """Returns the new parameters, and whether the step was finite. `over` gives the tasks."""

    def loss_and_kl(meta: MetaParams, recorded: Rollouts) -> tuple[Array, Array]:
        policy, last = adapted(meta, recorded)
        return estimators.lvc(policy.log_prob(last.actions), last), last.mean(
            last.behaviour.kl(policy)
        )

    def kl_model(shared: tuple, recorded: Rollouts) -> Array:
        # The second-order expansion of the KL divergence needs only the policy's first derivative.
        (meta, direction), last = shared, jax.tree.map(lambda x: x[-1], recorded)
        policy, change = jax.jvp(
            lambda m: adapted(m, recorded)[0], (lax.stop_gradient(meta),), (direction,)
        )
        return last.mean(
            (0.5 * (change.mean * jnp.exp(-policy.log_std)) ** 2 + change.log_std**2).sum(-1)
        )

    def fisher(direction: MetaParams) -> MetaParams:
        product = batches.mean_gradient(kl_model, (params, direction), **over)[1][1]
        return optax.tree.add_scale(product, _DAMPING, direction)

    loss, grads = batches.mean_gradient(lambda *args: loss_and_kl(*args)[0], params, **over)
    direction = _conjugate_gradient(fisher, grads)
    # For a conjugate-gradient iterate, direction · grads equals direction · Fisher · direction.
    length = jnp.sqrt(2 * max_kl / jnp.maximum(optax.tree.vdot(direction, grads), 1e-20))

    def moved(tries: Array | int) -> MetaParams:
        return optax.tree.add_scale(params, -length * _SHRINK**tries, direction)

    def attempt(carry: tuple) -> tuple:
        losses, kls = batches.map_tasks(loss_and_kl, moved(carry[0] + 1), **over)
        return carry[0] + 1, (losses.mean() < loss) & (kls.mean() <= max_kl)

    tries, accepted = lax.while_loop(
        lambda c: ~c[1] & (c[0] + 1 < _BACKTRACKS), attempt, (-1, False)
    )
    return optax.tree.where(accepted, moved(tries), params), jnp.isfinite(loss + length)


def _conjugate_gradient(multiply: Callable, target: MetaParams) -> MetaParams:
    """Unlike JAX's `cg`, it does not multiply by its zero start, and so compiles one product."""

    def iterate(_: int, carry: tuple) -> tuple:
        solution, residual, direction, size = carry
        product = multiply(direction)
        rate = size / (optax.tree.vdot(direction, product) + 1e-20)
        residual = optax.tree.add_scale(residual, -rate, product)
        smaller = optax.tree.vdot(residual, residual)
        following = optax.tree.add_scale(residual, smaller / (size + 1e-20), direction)
        return optax.tree.add_scale(solution, rate, direction), residual, following, smaller

    start = optax.tree.zeros_like(target), target, target, optax.tree.vdot(target, target)
    return lax.fori_loop(0, _CONJUGATE_STEPS, iterate, start)[0]
