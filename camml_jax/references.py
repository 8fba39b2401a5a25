"""Names a user's own function or class as `MODULE:NAME`, and finds it again."""

import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any


def name(code: Callable) -> str:
    """Returns the `MODULE:NAME` of a function or a class."""
    named = code if hasattr(code, "__qualname__") else type(code)
    return f"{named.__module__}:{named.__qualname__}"


def resolve(reference: str) -> Callable[..., Any]:
    """Imports `MODULE:NAME`, from the installed packages or else from the current folder."""
    if ":" not in reference:
        raise ValueError(f"{reference!r} is not of the form MODULE:FUNCTION")
    here = os.getcwd()
    sys.path.append(here)
    try:
        found = pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise ValueError(f"cannot load {reference}: {error}") from None
    finally:
        sys.path.remove(here)
    if not callable(found):
        raise ValueError(f"{reference} is a {type(found).__name__}, not a function")
    return found
