"""Finds which examples of a padded support set are real."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from camml_jax.meta.trees import PyTree


def example_weights(data: PyTree, count: int) -> Array:
    """Returns `[count]` weights, 0 for padding, for an objective that gave none of its own.

    Raises:
        ValueError: The data holds an array that may be a mask, under another name.
    """
    mask = data.get("mask") if isinstance(data, Mapping) else getattr(data, "mask", None)
    if mask is not None and jnp.size(mask) == count:
        return jnp.ravel(mask).astype(float)

    per_example = [x for x in jax.tree.leaves(data) if jnp.shape(x)[:1] == (count,)]
    if len(per_example) > 2 and any(jnp.size(x) == count for x in per_example):
        raise ValueError(
            "the support set holds more than inputs and targets, and may be padded: return "
            'aux["weights"], with 0 for padding and 1 for the rest, or use tasks.Padded'
        )

    targets: Any = getattr(data, "targets", None)
    if getattr(targets, "ndim", 0) == 2 and len(targets) == count and targets.shape[1] > 1:
        marked = targets.sum(1)  # one-hot labels mark padding by a row of zeros
        one_hot = ((targets == 0) | (targets == 1)).all() & (marked.max() == 1)
        return jnp.where(one_hot, marked, 1).astype(float)
    return jnp.ones(count)
