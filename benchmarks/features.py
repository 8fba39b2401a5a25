"""Times every feature through the Python API, beside its floor and its peer if it has one.

    python -m benchmarks.features [PATTERN]

Each row runs in a fresh process, and compiles afresh. Meta-steps include sampling, and put the loss
on the final inner step only. Peak memory is the whole process's, compiler included. A row takes
turns with its peer, and with the row that is its baseline.
All of them reuse freed memory, as a run does.
"""

import os
import re
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import jax
from jax.experimental.compilation_cache import compilation_cache

from benchmarks import floors, timing
from benchmarks.cases import BASELINES, CASES, Timed
from camml_jax.runs import allocator


def build(name, compiled):
    """Each case has a compilation cache of its own, which helps only when it is a baseline."""
    compilation_cache.reset_cache()
    compilation_cache.set_cache_dir(os.path.join(compiled, name))
    return CASES[name]()


def measure(name, compiled, matrix_rate, copy_rate):
    allocator.prepare()
    with tempfile.TemporaryDirectory() as os.environ["CAMML_CACHE"], allocator.keeping_memory():
        case = build(name, compiled)
        began = time.perf_counter()
        jax.block_until_ready(case.run())
        first = case.compile_seconds + time.perf_counter() - began
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024

        rivals = {"peer": Timed(case.peer())} if case.peer else {}
        rivals |= {"baseline": build(BASELINES[name], compiled)} if name in BASELINES else {}
        for rival in rivals.values():  # TorchScript specialises during its first calls
            timing.seconds(rival.run, budget=0.3, warm=False)
        timed = {"own": case} | rivals
        seconds = timing.side_by_side({who: t.run for who, t in timed.items()}, 1.5, rounds=7)

    ms = {who: 1e3 * seconds[who] / t.repeats for who, t in timed.items()}
    floor = 1e3 * max(case.operations / matrix_rate, case.traffic / copy_rate) / case.repeats
    row = {"case": name, "first s": first, "ms": ms["own"], "floor ms": floor, "peak MiB": peak}
    row |= {"peer ms": ms["peer"], "speed-up": ms["peer"] / ms["own"]} if "peer" in ms else {}
    row |= {"over baseline": ms["own"] / ms["baseline"]} if "baseline" in ms else {}
    return row | (case.notes or {})


def main(pattern=""):
    rows = []
    with (
        ProcessPoolExecutor(1, max_tasks_per_child=1) as pool,
        tempfile.TemporaryDirectory() as compiled,
    ):
        # Not in this process, whose peak memory every row would inherit.
        rates = pool.submit(floors.rates).result()
        print(f"{rates[0] / 1e9:.0f} GFLOP/s, {rates[1] / 1e9:.1f} GB/s", flush=True)
        for name in filter(re.compile(pattern).search, CASES):
            rows.append(pool.submit(measure, name, compiled, *rates).result())
            print(rows[-1], file=sys.stderr, flush=True)
    timing.table(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
