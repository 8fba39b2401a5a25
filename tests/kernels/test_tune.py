"""`camml-tune`, rehearsed in the interpreter with kernels that go wrong in each way."""

import logging
import sys
import time
import types

import jax
import numpy as np
import pytest

from camml_experiments import tuning
from camml_experiments.tuning import command, measure, pool, trial
from camml_jax import geometry
from camml_kernels import table

# A worker whose kernel depends on the width. Only width 4 is left as it is.
SABOTAGED = """
import os
from camml_experiments.tuning import worker
from camml_kernels import mosaic_gpu

def run(call, *args, real=mosaic_gpu.run, **options):
    if call.program.width == 2:
        os.abort()
    wrong = call.program.width == 3 and call.program.name.count("jvp") == 2
    return [result * (1.001 if wrong else 1) for result in real(call, *args, **options)]

mosaic_gpu.run = run
worker.main()
"""


def rehearse(*flags):
    command.main(["camml-tune", "--rehearse", "--operations=expmap0", *flags])


def interpreted(width):
    return table.Key("interpreter", jax.__version__, "camml_jax.expmap0", "float32", width)


def test_wrong_and_aborting_kernels_are_left_out_and_reported(table_file, monkeypatch, capsys):
    other_card = {interpreted(4)._replace(card="NVIDIA H200"): {2**14: 2.0}}
    table_file.write_text(table.dumps(other_card | {interpreted(3): {2**14: 9.0}}))
    monkeypatch.setattr(pool, "WORKER", (sys.executable, "-c", SABOTAGED))
    monkeypatch.setattr(pool, "capacity", lambda: 1)
    rehearse("--widths=2,3,4")

    aborted, right, wrong, summary = capsys.readouterr().out.splitlines()
    assert "width 2: left out, aborted" in aborted
    assert "width 4" in right and "x at 2^14" in right
    assert wrong.endswith("width 3: left out, wrong: it differs from float64 by 1.0e-03")
    assert "3 of 3" in summary
    stored = table.read(table_file)
    assert stored.pop(interpreted(4))[2**14] > 0
    assert stored == other_card | {interpreted(2): {}, interpreted(3): {}}


def test_a_worker_that_never_ends_is_stopped_at_the_deadline(table_file, monkeypatch):
    monkeypatch.setattr(pool, "WORKER", (sys.executable, "-c", "import time; time.sleep(9999)"))
    trials = [trial.Trial("expmap0", "float32", width, (2**14,)) for width in (4, 5)]
    assert measure.tune(trials, time.monotonic() + 0.2, workers=1) == []
    assert not table_file.exists()


def test_a_kernel_counts_where_its_three_orders_together_are_faster(
    table_file, monkeypatch, capsys
):
    seconds = {2**14: [(1, 3), (2, 1), (5, 2)], 2**17: [(2, 1), (2, 5), (4, 10)]}
    times = [
        {"elements": size, "kernel": kernel, "xla": xla}
        for size, pairs in seconds.items()
        for kernel, xla in pairs
    ]
    wanted = trial.Trial("rebase", "float32", 8, tuple(seconds))
    outcome = {"errors": {"value": 1e-7}, "times": times}
    monkeypatch.setattr(pool, "outcomes", lambda *_: [(wanted, outcome)])
    measure.tune([wanted], np.inf, workers=1)
    assert "used where faster" in (line := capsys.readouterr().out)
    assert "0.75x at 2^14, 2.0x at 2^17" in line
    assert [table.favours_kernel(measure.key(wanted), size) for size in seconds] == [False, True]


def test_a_file_that_is_not_a_table_is_left_alone(table_file):
    table_file.write_text("my notes")
    with pytest.raises(ValueError, match=r"is not a table .* move it away"):
        rehearse()
    assert table_file.read_text() == "my notes"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--widths=8,x", "whole numbers"),
        ("--widths=0", "whole numbers"),
        ("--operations=exp", "some of rebase"),
        pytest.param(
            "--norehearse",
            "no NVIDIA GPU",
            marks=pytest.mark.skipif(jax.default_backend() == "gpu", reason="there is one"),
        ),
    ],
)
def test_bad_requests(flag, message, table_file):
    with pytest.raises(ValueError, match=message):
        rehearse(flag)


@pytest.mark.parametrize(
    ("capability", "tuned_on", "lines"),
    [("9.0", "0.1.0", 1), ("9.0", jax.__version__, 0), ("7.5", "0.1.0", 0), ("gfx942", "0.1.0", 0)],
)
def test_only_an_untuned_gpu_is_told_and_once(capability, tuned_on, lines, table_file, monkeypatch):
    card = types.SimpleNamespace(device_kind="card", platform="gpu", compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    table_file.write_text(table.dumps({interpreted(4)._replace(card="card", jax=tuned_on): {}}))
    said = []
    monkeypatch.setattr(logging.getLogger(tuning.__name__), "info", lambda *a: said.append(a[0]))
    tuning.suggest.cache_clear()
    tuning.suggest(), tuning.suggest()
    assert ["camml-tune" in line for line in said] == [True] * lines


def test_rebase_is_ill_conditioned_near_the_antipode_which_trials_avoid(float64):
    """Rounding the inputs alone, with no kernel involved, can exceed the trials' tolerance."""
    wanted = trial.Trial("rebase", "float32", 4, (2**14,))
    second = jax.jit(trial.orders("rebase", "xla")["second"])
    (x, y, v, k), *rest = jax.tree.map(np.float64, trial.inputs(wanted, 2**14))

    def sensitivity(v):
        results = [second((x, y, u, k), *rest)[0][2] for u in (v, v * (1 + 2.0**-24))]
        return np.linalg.norm(results[0] - results[1]) / np.linalg.norm(results[0])

    assert sensitivity(v) < 1e-6
    near = v.copy()  # one vector of the unit sphere's now ends 0.002 from the antipode of y
    near[0, -1] = geometry.logmap(x[-1], geometry.antipode(y[-1], 1.0), 1.0)
    near[0, -1] *= 1 - 0.002 / np.pi
    assert sensitivity(near) > 10 * trial.TOLERANCES["float32"]
