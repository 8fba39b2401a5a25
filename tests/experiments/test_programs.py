"""Runs share compiled programs, and never run a stale one."""

import dataclasses
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax
import pytest

import camml_jax
from camml_experiments import cli
from camml_jax import Method, Schedule, problems
from camml_jax.runs import programs, runtime
from tests.experiments.running import TINY, assert_same_arrays


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnWaves(problems.Sinusoid):
    """A user's problem, whose rates are therefore constants."""


def fit(workdir, problem=problems.Sinusoid, inner_rate=0.01, **schedule):
    chosen = {"steps": 6, "eval_tasks": 8, "val_tasks": 8} | schedule
    method = Method("maml", inner_steps=2, inner_rate=inner_rate)
    return camml_jax.fit(problem(width=8, depth=1), method, Schedule(**chosen), workdir=workdir)


def test_a_sweep_compiles_once_and_every_rate_still_acts(tmp_path, monkeypatch):
    compiled, compile_one = [], runtime.compiled
    monkeypatch.setattr(runtime, "compiled", lambda low: compiled.append(low) or compile_one(low))
    programs.forget()
    first = fit(tmp_path / "first")
    assert len(compiled) == 2  # the step, and one program for validation and test
    other = {"seed": 1, "steps": 9, "outer_rate": 0.03, "weight_decay": 0.5, "inner_rate": 0.02}
    second = fit(tmp_path / "shared", **other)
    assert len(compiled) == 2 and second.results["mean"] != first.results["mean"]
    fit(tmp_path / "own", OwnWaves, **other)
    assert len(compiled) == 4
    assert_same_arrays(tmp_path / "shared", tmp_path / "own", tolerance=1e-4)


def test_other_options_of_jax_get_another_program(tmp_path):
    first = fit(tmp_path / "first").results
    with jax.threefry_partitionable(not jax.config.jax_threefry_partitionable):
        other = fit(tmp_path / "other").results
    assert other["compile_seconds"] != first["compile_seconds"]


def test_stored_traces_serve_only_the_source_that_made_them(tmp_path):
    library = shutil.copytree(Path(camml_jax.__file__).parent, tmp_path / "camml_jax")

    def launch(name):
        time.sleep(1.1)  # a file that may be newer than the process turns the store off
        script = "from camml_experiments import binaries; binaries.sinusoid()"
        flags = [*TINY, "--steps=3", f"--workdir={name}"]
        subprocess.run([sys.executable, "-c", script, *flags], cwd=tmp_path, check=True)
        stamps = {f: f.stat().st_mtime_ns for f in runtime.compiled_folder().glob("trace-*")}
        return json.loads((tmp_path / name / "results.json").read_text())["scores"], stamps

    before = {*runtime.compiled_folder().glob("trace-*")}
    scores, stamps = launch("cold")
    damaged, *sound = sorted(stamps.keys() - before)
    damaged.write_bytes(damaged.read_bytes()[:100])
    again, later = launch("warm")
    assert again == scores and sound and all(later[file] == stamps[file] for file in sound)
    assert later.keys() == stamps.keys() and damaged.stat().st_size > 100

    rules = library / "meta" / "rules.py"
    rules.write_text(rules.read_text().replace("-rate * g", "-0.5 * rate * g"))
    assert launch("edited")[0] != scores


def test_a_silent_stage_shows_signs_of_life(monkeypatch, capsys):
    monkeypatch.setattr(cli, "_LONGEST_SILENCE", 0.05)
    monkeypatch.setattr(cli, "_log_to_terminal", lambda: None)
    heard = []

    def wait_for_a_sign(argv):
        while "Still working" not in "".join(heard):
            heard.append(capsys.readouterr().err)
            if len(heard) > 3000:
                pytest.fail("nothing was printed")
            time.sleep(0.01)

    cli.binary(wait_for_a_sign)()
