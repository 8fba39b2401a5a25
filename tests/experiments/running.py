"""Runs the binaries, in this process or in a child."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from camml_experiments import binaries
from camml_jax.runs import checkpoints
from tests.samples import save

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


def noisy_classes(root, labels, each=4):
    """Class folders of 16x16 images so noisy that a score depends on which classes are drawn."""
    for label in labels:
        pattern = np.random.default_rng(label).normal(128, 20, (4, 4, 3)).repeat(4, 0).repeat(4, 1)
        for i in range(each):
            noise = np.random.default_rng([label, i, 1]).normal(0, 40, pattern.shape)
            save(root / f"class {label}" / f"{i}.png", np.uint8((pattern + noise).clip(0, 255)))
    return root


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
