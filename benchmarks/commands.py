"""Times each binary from start to finish: with empty caches, and again with full ones.

    python -m benchmarks.commands [PATTERN]

Runs are short, so these figures are the overhead around the steps that `benchmarks.features` times.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import cases, steps, timing

BRIEF = "--steps=12 --eval_tasks=10 --val_tasks=10 --workdir={run}"
COMMANDS = {
    "sinusoid": f"{BRIEF} --steps=3000",
    "complete": f"{BRIEF} --data={{home}}/photos --meta_batch=4",
    "graph": f"{BRIEF} --data={{home}}/graph.npz --steps=100 --backbone=gcn",
    "rl": BRIEF,
    "classify": f"{BRIEF} --data={{home}}/photos",
    "predict": "--workdir={home}/classify-0 --support={home}/few --query={home}/photos",
    "report": "{home}/classify-0 --out={run} --tasks=5",
}


def write_data(home):
    cases.photos(home / "photos", 400)
    cases.photos(home / "few", 20)
    graph = steps.random_graph(2708, 5278, 1433)
    senders, receivers = graph.adjacency.nonzero()
    parts = "data", "indices", "indptr", "shape"
    features = {f"features_{part}": getattr(graph.features, part) for part in parts}
    np.savez(home / "graph", senders=senders, receivers=receivers, labels=graph.labels, **features)


def run(name, home, workdir):
    """Returns the seconds taken and the peak memory in MiB."""
    flags = [flag.format(home=home, run=workdir) for flag in COMMANDS[name].split()]
    began = time.perf_counter()
    process = subprocess.Popen(
        [Path(sys.executable).with_name(f"camml-{name}"), *flags],
        env=os.environ | {"CAMML_CACHE": str(home / "cache")},
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"camml-{name} failed")
    return time.perf_counter() - began, usage.ru_maxrss // 1024


def main(pattern=""):
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        write_data(home := Path(folder))
        for name in filter(re.compile(pattern).search, COMMANDS):
            (first, peak), (later, _) = (run(name, home, home / f"{name}-{i}") for i in range(2))
            rows.append(
                {"binary": f"camml-{name}", "first s": first, "later s": later, "peak MiB": peak}
            )
            if (results := home / f"{name}-1" / "results.json").exists():
                rows[-1]["ms a step"] = 1e3 * json.loads(results.read_text())["seconds_per_step"]
    timing.table(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
