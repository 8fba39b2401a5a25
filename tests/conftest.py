import os

# Tests are small and compile once, so optimising their code costs more than it saves.
# tests/geometry/test_accuracy.py turns it back on, because it changes rounding.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"
os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax
import pytest

from camml_jax.runs import programs


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["CAMML_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("CAMML_TRACEBACK", None)


@pytest.fixture(autouse=True, scope="module")
def forget_compiled_code():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    programs.forget()
    jax.clear_caches()
