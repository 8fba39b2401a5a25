"""Fits a user's own Flax module in where one of the library's backbones would go."""

import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn

from camml_jax.nn.backbones import Features
from camml_jax.nn.curved import Manifold, Rebase, curvatures


def mode_arguments(module: Callable, train: bool) -> dict[str, Any]:
    """Returns the keyword by which a module is told whether it is training, if it has one."""
    spellings = {"train": train, "training": train, "is_training": train}
    wanted = inspect.signature(module.__call__).parameters  # type: ignore[operator]
    return {k: v for k, v in (spellings | {"deterministic": not train}).items() if k in wanted}


class OwnBackbone(nn.Module):
    """A backbone made by a user's function, as `--backbone=MODULE:FUNCTION` names it.

    Attributes:
        make: Returns a linen module from inputs `[examples, ...]` to features
            `[examples, ..., width]`. If it takes an argument, it is given `manifold` and curves its
            own layers. Otherwise its output is curved.
        manifold: How features are curved, or `None` for a flat network.
    """

    make: Callable[..., nn.Module]
    manifold: Manifold | None = None

    @nn.compact
    def __call__(self, x: Any, weights: None = None) -> Features:
        curves_itself = bool(inspect.signature(self.make).parameters)
        network = self.make(self.manifold) if curves_itself else self.make()
        if not isinstance(network, nn.Module):
            raise ValueError(f"a backbone must be a linen module, not a {type(network).__name__}")
        found = network(x, **mode_arguments(network, train=self.has_rng("dropout")))
        features = found if isinstance(found, Features) else Features(found, None)
        curvature = next(curvatures(self.manifold))
        if curves_itself or curvature is None:
            return features
        return Features(*Rebase(curvature, name="rebase")(features.values))
