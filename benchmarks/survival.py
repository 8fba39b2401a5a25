"""Kills a run at 20 random moments, and checks that it ends as an unbroken one does.

Also reports how long a second start takes to its first step, and memory over the run.
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from camml_experiments import report
from camml_jax.runs import checkpoints, records

FLAGS = "--steps=50000", "--method=maml", "--eval_tasks=200", "--save_seconds=0", "--eval_every=500"


def launch(folder):
    binary = Path(sys.executable).with_name("camml-sinusoid")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([binary, *FLAGS, *sys.argv[1:], f"--workdir={folder}"], **quiet)


def step_of(folder):
    return max((row["step"] for row in records.read_metrics(folder)), default=0)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        whole, broken = Path(scratch, "whole"), Path(scratch, "broken")
        process, memory = launch(whole), {}
        while process.poll() is None:
            pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
            memory.setdefault(step_of(whole) // 10_000 * 10_000, pages * 4096 // 2**20)
            time.sleep(0.1)
        print("Resident MiB by step:", {step: size for step, size in memory.items() if step})

        starts, during_save = [], 0
        for _ in range(20):
            began, before, process = (
                time.perf_counter(),
                {*broken.glob("tensorboard/*")},
                launch(broken),
            )
            while {
                *broken.glob("tensorboard/*")
            } <= before:  # it appears just before the first step
                assert process.poll() is None, "the run ended before it could be killed"
                time.sleep(0.01)
            starts.append(time.perf_counter() - began)
            time.sleep(random.uniform(0, 1.2))
            process.kill()
            process.wait()
            during_save += any(not path.name.isdigit() for path in broken.glob("checkpoints/*"))
        print(f"20 kills, {during_save} during a save, up to step {step_of(broken)}.")
        print(f"A later start reaches its first step in {np.median(starts):.1f} s.")
        assert launch(broken).wait() == 0
        ends = [checkpoints.restore(folder).notes["digest"] for folder in (whole, broken)]
        same = ends[0] == ends[1] and report.read(whole)["scores"] == report.read(broken)["scores"]
    print("Parameters and test scores are", "identical." if same else "DIFFERENT.")
    sys.exit(not same)


if __name__ == "__main__":
    main()
