"""Runs the binaries, in this process or in a child."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from camml_experiments import binaries
from camml_jax.runs import checkpoints

TINY = [
    "--method=maml",
    "--width=8",
    "--depth=1",
    "--meta_batch=4",
    "--eval_tasks=8",
    "--val_tasks=8",
    "--eval_every=20",
]


def sinusoid(workdir, *flags):
    return binaries.main("sinusoid", *TINY, f"--workdir={workdir}", *flags)


def child(binary, *flags, **environment):
    command = [Path(sys.executable).with_name(f"camml-{binary}"), *map(str, flags)]
    return subprocess.Popen(
        command,
        env=os.environ | environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def finish(process):
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    return out


def assert_same_arrays(first, second, tolerance=0.0):
    a, b = (checkpoints.restore(Path(workdir)).arrays for workdir in (first, second))
    assert a.keys() == b.keys()
    for path in a:
        np.testing.assert_allclose(a[path], b[path], rtol=tolerance, atol=tolerance, err_msg=path)
