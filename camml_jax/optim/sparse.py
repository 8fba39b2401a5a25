"""SGD and Adam for a table of points, at a cost that follows the rows touched."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from camml_jax.optim import rules
from camml_jax.optim.rules import Moments, Rule
from camml_jax.optim.spaces import Curvature, space_of, widen
from camml_kernels.cpu.stages import apart


class SparseState(NamedTuple):
    count: Array  # type: ignore[assignment]
    visits: Array  # [n]: the steps that have touched each row
    scratch: Array  # [n]: room for finding repeated rows
    momentum: Array | None
    squares: Array | None


class SparseOptimizer(NamedTuple):
    """An optimiser that changes a table in place. optax's updates would be as large as the table.

    Attributes:
        init: `init(table)` returns the state for a table of points `[n, ..., dim]`.
        step: `step(table, state, rows, grads)` returns the new table and state. `rows` is an
            integer array of any shape, and `grads` is the gradient with respect to `table[rows]`.
            The gradients of a repeated row are summed. Rows of `n` or more are padding, and are
            skipped. The old table and state are donated, so do not use them again.
    """

    init: Callable[[Array], SparseState]
    step: Callable[[Array, SparseState, ArrayLike, ArrayLike], tuple[Array, SparseState]]


def _flattened(table: Array, rows: Array, grads: Array) -> tuple[Array, Array]:
    if not jnp.issubdtype(rows.dtype, jnp.integer):
        raise ValueError(f"`rows` must hold integers, not {rows.dtype}")
    if grads.shape != rows.shape + table.shape[1:]:
        raise ValueError(
            f"`grads` has shape {grads.shape}, not {rows.shape + table.shape[1:]}: "
            "differentiate with respect to table[rows]"
        )
    rows = rows.ravel().astype(int)
    rows = jnp.where(rows < 0, rows + len(table), rows)
    return jnp.where(rows < 0, len(table), rows), grads.reshape(len(rows), *table.shape[1:])


def _merged(scratch: Array, rows: Array, grads: Array) -> tuple[Array, Array, Array]:
    """Sums each row's gradients into one of its places, and turns the others into padding."""
    # A sort would cost more than the whole step. Each place writes its number at its row
    # instead, and whichever is read back stands for all.
    places = jnp.arange(len(rows), dtype=scratch.dtype)
    scratch = scratch.at[rows].set(places, mode="drop")
    chosen = scratch.at[rows].get(mode="fill", fill_value=len(rows))
    sums = jax.ops.segment_sum(grads, chosen, len(rows))
    return scratch, jnp.where(chosen == places, rows, len(scratch)), sums


def _sparse(
    learning_rate: optax.ScalarOrSchedule,
    curvature: Curvature,
    rule: Rule,
    has_momentum: bool,
    has_squares: bool,
) -> SparseOptimizer:
    if callable(curvature) or isinstance(curvature, dict):
        raise ValueError(
            "a sparse optimiser takes its table's fixed `curvature`, such as -1.0: learning it "
            "moves every row, so use the dense optimiser for that"
        )

    def init(table: Array) -> SparseState:
        shape, space = jnp.shape(table), space_of(curvature)
        if len(shape) < 2:
            raise ValueError(f"`table` must have shape [n, ..., dim], not {shape}")
        if not space.is_shared_by_rows(len(shape)):
            raise ValueError(
                f"`curvature` is {space.k.shape}, but the rows of a table {shape} must share it"
            )
        dtype = jnp.promote_types(jnp.result_type(table), jnp.float32)
        norms = jax.eval_shape(space.squared_norm, table, table)
        return SparseState(
            jnp.zeros((), jnp.int32),
            jnp.zeros(len(table), jnp.int32),
            jnp.zeros(len(table), jnp.int32),
            jnp.zeros(shape, dtype) if has_momentum else None,
            jnp.zeros(norms.shape, dtype) if has_squares else None,
        )

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(
        table: Array, state: SparseState, rows: ArrayLike, grads: ArrayLike
    ) -> tuple[Array, SparseState]:
        rows, grads = _flattened(table, jnp.asarray(rows), widen(grads))
        scratch, rows, grads = _merged(state.scratch, rows, grads)
        visits = state.visits.at[rows].add(1, mode="drop")
        whole = table, state.momentum, state.squares
        # Fused with the arithmetic, a gather would go an element at a time.
        stored, mean, squares = apart(
            lambda: jax.tree.map(lambda array: array.at[rows].get(mode="clip"), whole)
        )

        space, counts = space_of(curvature), jnp.maximum(visits.at[rows].get(mode="clip"), 1)
        y, moments = rules.descend(
            rule,
            rules.rate_at(learning_rate, state.count),
            counts.reshape(-1, *[1] * (table.ndim - 1)),
            space,
            space.project(widen(stored)),
            grads,
            Moments(mean if has_momentum else jnp.zeros_like(grads), squares),
        )
        y = rules.store(space, y, stored, moments.mean != 0)

        table, momentum, squares = jax.tree.map(
            lambda array, part: array.at[rows].set(part, mode="drop"),
            whole,
            (y, moments.mean if has_momentum else None, moments.squares),
        )
        count = optax.safe_increment(state.count)
        return table, SparseState(count, visits, scratch, momentum, squares)

    return SparseOptimizer(init, step)


def sparse_riemannian_sgd(
    learning_rate: optax.ScalarOrSchedule, curvature: Curvature, momentum: float = 0.0
) -> SparseOptimizer:
    """`riemannian_sgd` for the rows of a table that a batch touches. Other rows rest.

    Args:
        learning_rate: A number, or a function of the step count.
        curvature: The table's fixed curvature, as for `sparse_riemannian_adam`.
        momentum: The share of a row's last direction that is kept. At 0 none is stored.

    Returns:
        A `SparseOptimizer`.

    Raises:
        ValueError: If `curvature` is a function or a dict.
    """
    rule = rules.sgd(momentum)
    return _sparse(learning_rate, curvature, rule, has_momentum=momentum != 0, has_squares=False)


def sparse_riemannian_adam(
    learning_rate: optax.ScalarOrSchedule,
    curvature: Curvature,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
) -> SparseOptimizer:
    """`riemannian_adam` for the rows of a table that a batch touches. Other rows rest.

    Each row counts its own steps for Adam's bias correction, so a rare row's first step is as
    long as a common row's. If every step touches every row, it equals the dense optimiser.

    Args:
        learning_rate: About the distance that a point moves in a step. It is a number, or a
            function of the step count.
        curvature: The table's fixed curvature: a number, `k[factors]` for a table
            `[n, factors, dim]`, an `OnProduct` or an `OnHyperboloid`.
        b1: The decay of the mean gradient.
        b2: The decay of the mean squared norm.
        eps: Keeps the step finite where the gradient vanishes.

    Returns:
        A `SparseOptimizer`.

    Raises:
        ValueError: If `curvature` is a function or a dict.
    """
    rule = rules.adam(b1, b2, eps)
    return _sparse(learning_rate, curvature, rule, has_momentum=True, has_squares=True)
