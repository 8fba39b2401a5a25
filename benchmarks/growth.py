"""Runs binaries at one size and at ten times that, for their processor time and peak memory.

    python -m benchmarks.growth [PATTERN]

Every run compiles afresh. `benchmarks.features` has the growth of a meta-step itself.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import cases, commands, timing

BRIEF = "--steps=20 --eval_tasks=10 --val_tasks=10 --workdir={0}/run"


def nodes_to_label(home, size):
    commands.write_graph(home / "graph.npz", 10_000 * size)
    return "predict", "--graph={0}/graph.npz"


def rows_of_a_table(home, size):
    commands.write_table(home / "table.csv", 30_000 * size)
    return (
        "table",
        BRIEF + " --method=maml --data={0}/table.csv --task_column=task --target_column=y",
    )


def nodes_to_embed(home, size):
    children = np.arange(1, 10_000 * size)
    np.savetxt(home / "tree.txt", np.c_[children, (children - 1) // 3], "%d")
    return "embed", "--data={0}/tree.txt --signature=H10 --steps=200 --workdir={0}/run"


def pairs_of_distances(home, size):
    return "distances", BRIEF + f" --nodes={round(32 * size**0.5)} --steps=5"


def known_pixels(home, size):
    cases.photos(home / "photos", 100)
    return (
        "complete",
        BRIEF + f" --method=maml --data={{0}}/photos --meta_batch=2 --shots={50 * size}",
    )


def measure(case, size):
    with tempfile.TemporaryDirectory() as folder:
        binary, flags = case(home := Path(folder), size)
        _, usage = commands.launch(binary, flags.format(home).split(), home)
        results = home / "run" / "results.json"
        step = json.loads(results.read_text()).get("seconds_per_step") if results.exists() else None
    found = {"s": usage.ru_utime + usage.ru_stime, "MiB": usage.ru_maxrss // 1024}
    found |= {"ms an update": 1e3 * step} if step else {}
    return {f"{name} at {size}x": value for name, value in found.items()}


def main(pattern=""):
    every = nodes_to_label, rows_of_a_table, nodes_to_embed, pairs_of_distances, known_pixels
    chosen = [case for case in every if re.search(pattern, case.__name__)]
    timing.table([{"case": c.__name__} | measure(c, 1) | measure(c, 10) for c in chosen])


if __name__ == "__main__":
    main(*sys.argv[1:])
