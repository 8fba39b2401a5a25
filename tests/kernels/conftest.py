import jax
import pytest

from camml_kernels import table


@pytest.fixture
def table_file(tmp_path, monkeypatch):
    """Where the user's table is. Programs that were lowered by another table are forgotten."""
    monkeypatch.setenv("CAMML_KERNEL_TABLE", str(tmp_path / "kernels.json"))
    jax.clear_caches()
    return table.path()
