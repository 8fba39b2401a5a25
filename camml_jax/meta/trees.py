"""Addresses the leaves of a pytree by paths such as `params/backbone/dense_0/kernel`."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import Array

PyTree = Any
Where = str | Callable[[str], bool]  # a regular expression to search paths for, or a predicate

CURVATURES = r"(^|/)curvature$"


def name(path: tuple) -> str:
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
