"""The reference says of every public name what it takes and what it gives."""

import importlib
import inspect

import pytest

from docs.reference import MODULES


def is_described(member):
    text = inspect.getdoc(member) or ""
    parameters = () if inspect.isclass(member) else inspect.signature(member).parameters
    return len(text.splitlines()) > 1 and all(name in text for name in parameters)


@pytest.mark.parametrize("module", [*MODULES, "camml_jax.geometry.hyperboloid"])
def test_every_public_name_is_described(module):
    loaded = importlib.import_module(module)
    members = {name: getattr(loaded, name) for name in getattr(loaded, "__all__", ())}
    own = {n: x for n, x in members.items() if getattr(x, "__module__", "").startswith("camml")}
    assert not [
        name for name, member in own.items() if callable(member) and not is_described(member)
    ]
