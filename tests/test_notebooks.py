"""What the notebooks ask of pip. `make notebooks` runs them with the real one."""

import os
import sys
import types

import pytest

from camml_experiments import notebook

REQUIRES = ["jax>=0.10.2", "numpy>=2.0", "Pillow>=10.1", 'brax>=0.14; extra == "rl"']
COLAB = {"jax": "0.7.2", "numpy": "2.1.3", "pillow": "9.0"}


@pytest.fixture
def machine(monkeypatch):
    """Holds the installed versions and the requests to pip. `pip` returns its complaint."""
    state = types.SimpleNamespace(installed=dict(COLAB), requests=[], pip=lambda _: "")

    def install(requirements):
        state.requests.append({*requirements})
        return state.pip(requirements)

    monkeypatch.setattr(notebook.metadata, "requires", lambda _: REQUIRES)
    monkeypatch.setattr(notebook, "_version", state.installed.get)
    monkeypatch.setattr(notebook, "_install", install)
    monkeypatch.setattr(notebook, "_replaced", set())
    return state


@pytest.mark.parametrize(
    ("present", "asked"),
    [
        ([], []),
        (["jax-cuda12-plugin", "nvidia-cudnn-cu12"], ["jax[cuda12]"]),
        (["jax-cuda13-plugin", "nvidia-cudnn-cu12"], ["jax[cuda13-local]"]),
        (["libtpu"], ["jax[tpu]"]),
    ],
)
def test_the_accelerator_moves_with_jax_and_numpy_stays(present, asked, machine):
    machine.installed |= dict.fromkeys(present, "1")
    notebook.set_up()
    assert machine.requests == [{*REQUIRES[:3], "numpy==2.1.3", *asked}]


def test_a_jax_that_is_new_enough_stays_and_extras_come(machine):
    machine.installed["jax"] = "0.11.1"
    notebook.set_up("rl")
    assert machine.requests == [{*REQUIRES[:3], "brax>=0.14", "numpy==2.1.3", "jax==0.11.1"}]


def test_replacing_a_loaded_package_asks_for_a_restart_every_time(machine, tmp_path, monkeypatch):
    module = types.ModuleType("loaded.core")
    module.__file__ = str(tmp_path / "core.py")
    (tmp_path / "core.py").touch()
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def pip(requirements):
        if "numpy==2.1.3" in requirements:
            return "conflict"
        os.utime(module.__file__, (1, 1))
        return ""

    machine.pip = pip
    for _ in range(2):
        with pytest.raises(notebook.RestartNeeded, match="Please restart: loaded had to"):
            notebook.set_up()


def test_a_failed_install_stops_the_notebook(machine):
    machine.pip = lambda _: "no space left"
    with pytest.raises(RuntimeError, match="no space left"):
        notebook.set_up()
