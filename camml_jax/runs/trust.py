"""Keeps a stranger's workdir from importing the code that it names."""

import importlib
import pkgutil
from collections.abc import Collection, Mapping
from typing import Any

from camml_jax import problems, references
from camml_jax.runs import plan
from camml_jax.runs.problem import Problem

_REMEDY = "if you trust it, add --trust_code, or in Python trust_code=True"


def problem_class(kind: str, trust_code: bool) -> type[Problem]:
    """Returns a built-in problem by its file's name or, if trusted, a user's `MODULE:CLASS`."""
    if kind in (module.name for module in pkgutil.iter_modules(problems.__path__)):
        for member in vars(importlib.import_module(f"{problems.__name__}.{kind}")).values():
            if isinstance(member, type) and vars(member).get("kind") == kind:
                return member
    if ":" not in kind:
        raise ValueError(f"this camml-jax has no problem called {kind}")
    if not trust_code:
        raise ValueError(f"the run needs the code {kind}, and importing it would run it: {_REMEDY}")
    found = references.resolve(kind)
    if not (isinstance(found, type) and issubclass(found, Problem)):
        raise ValueError(f"{kind} is not a subclass of camml_jax.Problem")
    return found


def refuse_code(problem: type[Problem], stored: Mapping[str, Any], passed: Collection[str]) -> None:
    """Refuses stored settings that name code, other than those that the caller has `passed`."""
    for name, option in plan.declared(problem).items():
        if option.names_code(stored.get(name)) and name not in passed:
            raise ValueError(
                f"the run's {name} is the code {stored[name]}, and importing it would run it: "
                + _REMEDY
            )
