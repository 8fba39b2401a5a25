import errno
import json
import os
import shutil
import signal
import socket
import time

import numpy as np
import orbax.checkpoint as ocp
import pytest

from camml_jax.runs import checkpoints, records, runtime, workdir
from tests.experiments.running import TINY, assert_same_arrays, child, finish, sinusoid


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    sinusoid(folder, "--steps=60", "--save_seconds=0")
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def results(folder):
    return json.loads((folder / "results.json").read_text())


def test_a_run_leaves_its_results(finished):
    found = results(finished)
    assert {"seconds_per_step", "compile_seconds", "flags", "versions", "device"} <= found.keys()
    assert found["metric"] == "mse" and len(found["by_step"]) == 6
    assert found["mean"] == found["by_step"][-1] == pytest.approx(np.mean(found["scores"]))
    assert found["ci95"] == pytest.approx(
        2.3646 * np.std(found["scores"], ddof=1) / 8**0.5, rel=1e-4
    )
    validated = [row["validation"] for row in records.read_metrics(finished) if "validation" in row]
    assert len(validated) == 3 and found["validation"] == min(validated)
    assert {"fits.png", "learning_curve.png", "tensorboard"} <= {
        path.name for path in finished.iterdir()
    }


def test_a_damaged_checkpoint_falls_back_and_ends_the_same(finished, copy, caplog):
    for file in (copy / "checkpoints/60/arrays").rglob("d/*"):
        file.write_bytes(file.read_bytes()[:-9])
    assert sinusoid(copy, "--steps=60")["scores"] == results(finished)["scores"]
    assert "is damaged" in caplog.text and (copy / "damaged-checkpoint-60-0").exists()
    assert_same_arrays(copy, finished)
    steps = [row["step"] for row in records.read_metrics(copy)]
    assert steps == sorted({*steps})


def test_more_steps_extend_the_run_and_keep_the_earlier_results(finished, copy):
    assert sinusoid(copy, "--steps=80")["steps_taken"] == 80
    assert json.loads((copy / "results.1.json").read_text()) == results(finished)
    # The schedule had ended at a hundredth of 0.005, and Adam moves by about its rate a step.
    before, after = (checkpoints.restore(folder).arrays for folder in (finished, copy))
    assert (
        0
        < max(np.abs(after[p] - before[p]).max() for p in before if p.startswith("state/params"))
        < 20 * 1e-4
    )


def test_another_runs_workdir_is_refused(copy):
    with pytest.raises(ValueError, match=r"was made with --shots=5 \(now 6\)"):
        sinusoid(copy, "--steps=60", "--shots=6")
    with pytest.raises(ValueError, match="more than --steps=10"):
        sinusoid(copy, "--steps=10")
    with workdir.claimed(copy), pytest.raises(ValueError, match="in use by another run"):
        sinusoid(copy, "--steps=60")


def test_a_full_disk_loses_no_checkpoint(finished, copy, monkeypatch):
    async def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(ocp.JsonCheckpointHandler, "_save_fn", full)
    with pytest.raises(OSError, match="No space left"):
        sinusoid(copy, "--steps=100", "--save_seconds=0")
    assert_same_arrays(copy, finished)


def test_divergence_stops_the_run_without_a_result(tmp_path):
    with pytest.raises(FloatingPointError, match="training diverged"):
        sinusoid(tmp_path, "--steps=500", "--inner_rate=1e9", "--inner_clip=0", "--inner_steps=4")
    assert not (tmp_path / "results.json").exists()
    saved = checkpoints.restore(tmp_path).arrays
    assert saved["state/skipped"] >= 20 and all(
        np.isfinite(array).all() for array in saved.values()
    )


def test_signals_and_kills_do_not_change_the_result(tmp_path):
    flags = [*TINY, "--method=caml", "--factors=2", "--steps=2000", "--eval_every=100"]
    flags += ["--save_seconds=0", "--eval_inner_steps=1", "--val_tasks=100", "--validate_start"]
    broken = tmp_path / "broken"
    for number in signal.SIGINT, signal.SIGKILL:
        saved, process = (
            {*broken.glob("checkpoints/*0")},
            child("sinusoid", *flags, f"--workdir={broken}"),
        )
        while {*broken.glob("checkpoints/*0")} <= saved and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(number)
        process.communicate()
        assert process.returncode in (128 + number, -number)
    assert sinusoid(broken, *flags)["scores"] == sinusoid(tmp_path / "whole", *flags)["scores"]
    assert_same_arrays(broken, tmp_path / "whole")
    untrained = records.read_metrics(broken)[0]["validation"]
    assert results(broken)["validation"] < untrained / 2


def test_devices_and_hosts_match_one_device(finished, copy, tmp_path):
    # The second-newest checkpoint, written by one device, is finished on four.
    shutil.rmtree(copy / "checkpoints/60")
    flags = [*TINY, "--steps=60"]
    finish(child("sinusoid", *flags, f"--workdir={copy}", JAX_NUM_CPU_DEVICES="4"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    shared = {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": "2"}
    hosts = [
        child("sinusoid", *flags, f"--workdir={tmp_path / 'hosts'}", JAX_PROCESS_ID=i, **shared)
        for i in "01"
    ]
    assert ["mse" in finish(host) for host in hosts] == [True, False]
    for folder, devices in (copy, 4), (tmp_path / "hosts", 2):
        assert_same_arrays(folder, finished, 1e-4)
        assert results(folder)["device_count"] == devices
        np.testing.assert_allclose(
            results(folder)["scores"], results(finished)["scores"], rtol=1e-4
        )


def test_ctrl_c_while_compiling_exits_at_once(tmp_path):
    process = child("sinusoid", "--depth=6", f"--workdir={tmp_path}")
    next(line for line in process.stderr if "Compiling" in line)
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate()[1] and process.returncode == 130
    assert not (tmp_path / "settings.json").exists()


def test_a_users_files_are_never_overwritten(finished, copy, tmp_path):
    (copy / "fits.png").write_text("mine")
    sinusoid(copy, "--steps=60")
    assert (copy / "fits.png").read_text() == "mine" and (copy / "fits.1.png").exists()
    assert not (copy / "adaptation.1.png").exists()
    for name in "settings.json", "results.json", "metrics.jsonl", "checkpoints":
        (own := tmp_path / name.partition(".")[0]).mkdir()
        (own / name).write_text('{"editor.fontSize": 12}')
        with pytest.raises(ValueError, match=f"{name} is not as camml-jax wrote it"):
            sinusoid(own)
        assert (own / name).read_text() == '{"editor.fontSize": 12}'


def test_a_launch_that_saved_nothing_can_be_corrected(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "run").mkdir()
    records.write_settings(tmp_path / "run", "sinusoid", {"method": "caml", "shots": 7})
    assert sinusoid("~/run", "--steps=60")["flags"]["shots"] == 5
    assert records.read_settings(tmp_path / "run")["settings"]["shots"] == 5


def test_a_model_too_large_for_the_device_is_refused(tmp_path):
    with pytest.raises(MemoryError, match=r"needs [\d,.]+ GiB"):
        sinusoid(tmp_path, "--width=8192", "--depth=2", "--meta_batch=4096")


def test_compiled_code_is_pruned_from_the_least_recently_used(tmp_path):
    for age in range(4):
        (tmp_path / f"{age}-cache").write_bytes(bytes(10))
        os.utime(tmp_path / f"{age}-cache", (1000 - age, 0))
    runtime.prune(tmp_path, 25)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0-cache", "1-cache"]


def test_under_slurm_one_process_a_host_keeps_all_its_devices():
    job = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_PROCID": "1"}
    wanted = {"cluster_detection_method": "deactivate", "num_processes": 2, "process_id": 1}
    assert runtime.cluster_options(job) == wanted
    assert runtime.cluster_options(job | {"SLURM_NTASKS": "8"}) == {}
