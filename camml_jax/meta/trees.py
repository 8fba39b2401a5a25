"""Addresses the leaves of a pytree by paths such as `params/backbone/dense_0/kernel`."""

import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

PyTree = Any
Where = str | Callable[[str], bool]  # a regular expression to search paths for, or a predicate

CURVATURES = r"(^|/)curvature$"
"""Matches the paths of the variables that CAML's generator and updater adapt."""

TRAINED_COLLECTIONS = "params", "geometry"


def name(path: tuple) -> str:
    # Flax boxes a variable's array as `.value`, which would hide `kernel$` from a pattern.
    if path[-1:] == (jax.tree_util.GetAttrKey("value"),):
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator="/")


def matches(where: Where, path: str) -> bool:
    return bool(re.search(where, path)) if isinstance(where, str) else where(path)


def excluding(where: Where) -> Where:
    return lambda path: not matches(where, path)


def pick(tree: PyTree, where: Where = "") -> dict[str, Array]:
    """Returns the matching leaves by path."""
    leaves = ((name(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree))
    return {path: leaf for path, leaf in leaves if matches(where, path)}


def put(tree: PyTree, leaves: Mapping[str, Any]) -> PyTree:
    """Returns the tree with the given leaves replaced."""
    return jax.tree.map_with_path(lambda path, leaf: leaves.get(name(path), leaf), tree)


def untrained(variables: PyTree, where: Where | None = None) -> dict[str, Array]:
    """Returns, by path, the leaves that no gradient may move.

    They are those that are not floating point, and those that match `where`. Without `where`,
    Flax decides: linen collections other than `params` and `geometry`, and NNX variables other
    than `nnx.Param`.
    """
    leaves = pick(variables)
    state = _flax_state(variables) if where is None else pick(variables, where)
    return {
        path: leaf
        for path, leaf in leaves.items()
        if path in state or not jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact)
    }


def _flax_state(variables: PyTree) -> dict[str, Array]:
    nnx: Any = sys.modules.get("flax.nnx")  # slow to import, and absent if no tree can be its own

    def is_variable(node: Any) -> bool:
        return nnx is not None and isinstance(node, nnx.Variable)

    def is_linen(node: Any) -> bool:
        if not isinstance(node, Mapping) or (nnx and isinstance(node, nnx.State)):
            return False
        return "params" in node and all(isinstance(part, Mapping) for part in node.values())

    def state_of(node: Any) -> Any:
        if is_linen(node):
            return {key: part for key, part in node.items() if key not in TRAINED_COLLECTIONS}
        return node if is_variable(node) and not isinstance(node, nnx.Param) else None

    return pick(jax.tree.map(state_of, variables, is_leaf=lambda n: is_variable(n) or is_linen(n)))


def merge(part: PyTree, whole: PyTree) -> PyTree:
    """Returns `part`, with each `None` in it filled from `whole`."""
    return jax.tree.map(
        lambda own, other: other if own is None else own, part, whole, is_leaf=lambda x: x is None
    )
