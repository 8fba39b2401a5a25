"""Times every feature through the Python API, beside its floor and its peer if it has one.

    python -m benchmarks.features [PATTERN]

Each row runs in a fresh process with empty caches. Meta-steps include sampling, and put the loss on
the final inner step only. Peak memory is the whole process's, compiler included.
"""

import os
import re
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import jax

from benchmarks import floors, timing
from benchmarks.cases import CASES


def measure(name, matrix_rate, copy_rate):
    with tempfile.TemporaryDirectory() as os.environ["CAMML_CACHE"]:
        case = CASES[name]()
        began = time.perf_counter()
        jax.block_until_ready(case.run())
        row = {"case": name, "first s": case.compile_seconds + time.perf_counter() - began}
        ms = 1e3 * timing.seconds(case.run, budget=1.5) / case.repeats
    floor = 1e3 * max(case.operations / matrix_rate, case.traffic / copy_rate) / case.repeats
    row |= {"ms": ms, "floor ms": floor, "over floor": ms / floor}
    row |= {"peak MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024}
    if case.peer:
        peer = case.peer()
        # TorchScript specialises during its first calls.
        timing.seconds(peer, budget=0.3, warm=False)
        row["peer ms"] = 1e3 * timing.seconds(peer, budget=1.5)
        row["speed-up"] = row["peer ms"] / ms
    return row | (case.notes or {})


def main(pattern=""):
    rows = []
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        # Not in this process, whose peak memory every row would inherit.
        rates = pool.submit(floors.rates).result()
        print(f"{rates[0] / 1e9:.0f} GFLOP/s, {rates[1] / 1e9:.1f} GB/s", flush=True)
        for name in filter(re.compile(pattern).search, CASES):
            rows.append(pool.submit(measure, name, *rates).result())
            print(rows[-1], file=sys.stderr, flush=True)
    timing.table(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
