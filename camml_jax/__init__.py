"""Curvature-adaptive meta-learning in JAX, on a fused geometry library."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from camml_jax.runs.driver import fit
    from camml_jax.runs.loading import load
    from camml_jax.runs.method import Base, Method
    from camml_jax.runs.options import option
    from camml_jax.runs.plan import Plan
    from camml_jax.runs.problem import ACCURACY, MSE, Data, Metric, Problem
    from camml_jax.runs.recipes import Recipe, learner
    from camml_jax.runs.schedule import Schedule
    from camml_jax.runs.supervised import Supervised
    from camml_jax.runs.trained import Trained

__all__ = [
    "ACCURACY",
    "MSE",
    "Base",
    "Data",
    "Method",
    "Metric",
    "Plan",
    "Problem",
    "Recipe",
    "Schedule",
    "Supervised",
    "Trained",
    "fit",
    "learner",
    "load",
    "option",
]
# The lightest come first.
_HOMES = "options problem method schedule plan supervised recipes trained loading driver"


def __getattr__(name: str) -> Any:
    """Imports the run layer on first use, so that `camml_jax.geometry` needs only JAX."""
    if name in __all__:
        for home in _HOMES.split():
            module = importlib.import_module(f"camml_jax.runs.{home}")
            if hasattr(module, name):
                return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module 'camml_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
