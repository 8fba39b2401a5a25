"""Times each binary from start to finish: with empty caches, and then with another seed and rate.

    python -m benchmarks.commands [PATTERN [IMAGES]]

Runs are short, so these figures are the overhead around the steps that `benchmarks.features` times.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import cases, steps, timing

OTHER_RUN = ["--seed=1", "--outer_rate=0.0007"]
BRIEF = "--steps=4 --eval_tasks=10 --val_tasks=10 --workdir={run}"
COMMANDS = {
    "sinusoid": BRIEF,
    "complete": f"{BRIEF} --data={{home}}/photos --meta_batch=4",
    "graph": f"{BRIEF} --data={{home}}/graph.npz",
    "rl": BRIEF,
    "distances": BRIEF,
    "table": f"{BRIEF} --data={{home}}/table.csv --task_column=task --target_column=y",
    "classify": f"{BRIEF} --data={{images}}",
    "predict --graph": "--graph={home}/graph.npz",
    "predict": "--workdir={home}/classify-0 --support={home}/few --query={home}/photos",
    "report": "{home}/classify-0 --out={run} --tasks=5",
}


def write_graph(path, nodes):
    """Like Cora, with labels on the first 1,000 nodes."""
    graph = steps.random_graph(nodes, 2 * nodes, 1433)
    senders, receivers = graph.adjacency.nonzero()
    parts = "data", "indices", "indptr", "shape"
    features = {f"features_{part}": getattr(graph.features, part) for part in parts}
    labels = np.where(np.arange(nodes) < 1000, graph.labels, -1)
    np.savez(path, senders=senders, receivers=receivers, labels=labels, **features)


def write_table(path, count):
    rows = np.c_[np.arange(count) // 30, np.random.default_rng(0).normal(size=(count, 4))]
    np.savetxt(path, rows, "%g", ",", header="task,y,a,b,c", comments="")


def write_data(home):
    cases.photos(home / "photos", 400)
    cases.photos(home / "few", 20)
    write_graph(home / "graph.npz", 2708)
    write_table(home / "table.csv", 3000)


def launch(binary, flags, home):
    """Returns the seconds to each piece of output and to the exit, and the resources used."""
    began, heard = time.perf_counter(), []
    process = subprocess.Popen(
        [Path(sys.executable).with_name(f"camml-{binary}"), *flags],
        env=os.environ | {"CAMML_CACHE": str(home / "cache")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    while text := process.stdout.read1():
        heard.append((time.perf_counter() - began, text))
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"camml-{binary} failed: {heard[-1][1].decode()}")
    return [*heard, (time.perf_counter() - began, b"")], usage


def run(name, home, number, images):
    binary = name.split()[0]
    flags = COMMANDS[name].format(home=home, run=home / f"{binary}-{number}", images=images).split()
    is_other = number and "--steps" in COMMANDS[name]
    return launch(binary, flags + OTHER_RUN if is_other else flags, home)


def row(name, home, images):
    (cold, usage), (warm, _) = (run(name, home, number, images) for number in range(2))
    times = [0, *(seconds for seconds, _ in cold)]
    return {
        "binary": f"camml-{name}",
        "cold s": cold[-1][0],
        "warm s": warm[-1][0],
        "warm s to train": next((seconds for seconds, text in warm if b"step/s" in text), ""),
        "first output s": times[1],
        "longest silence s": float(np.diff(times).max()),
        "peak MiB": usage.ru_maxrss // 1024,
    }


def main(pattern="", images=None):
    with tempfile.TemporaryDirectory() as folder:
        write_data(home := Path(folder))
        names = filter(re.compile(pattern).search, COMMANDS)
        timing.table([row(name, home, images or home / "photos") for name in names])


if __name__ == "__main__":
    main(*sys.argv[1:])
