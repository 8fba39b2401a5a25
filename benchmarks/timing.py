"""Timing and tables for the benchmarks."""

import itertools
import statistics
import time

import jax


def seconds(run, wait=jax.block_until_ready, budget=0.5, warm=True):
    """Returns the median time of a call, over as many rounds as fit in `budget` seconds."""

    def timed(calls):
        began = time.perf_counter()
        for _ in range(calls):
            result = run()
        wait(result)
        return (time.perf_counter() - began) / calls

    first = timed(1)
    if first > budget and not warm:
        return first
    once = timed(1)
    if once > budget:
        return once
    calls = max(int(budget / 10 / once), 1)
    return statistics.median(timed(calls) for _ in range(min(max(int(budget / once), 3), 9)))


def side_by_side(runs, budget, rounds=5):
    """Returns the median time of each run in a dict. They take turns, so noise hits all alike."""
    times = {name: [] for name in runs}
    for done in range(rounds):
        for name, run in runs.items():
            # A call that overruns the whole budget is costly to repeat, and averages noise itself.
            if done < 3 or min(times[name]) < budget:
                times[name].append(_steady(run, budget / rounds))
    return {name: statistics.median(own) for name, own in times.items()}


def _steady(run, budget):
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < budget:
        jax.block_until_ready(run())
        marks.append(time.perf_counter())
    return statistics.median_low(end - start for start, end in itertools.pairwise(marks))


def table(rows):
    """Prints dicts as a Markdown table."""
    columns = list(dict.fromkeys(key for row in rows for key in row))

    def cell(value):
        return (
            f"{value:.0f}"
            if isinstance(value, float) and value >= 1000
            else f"{value:.3g}"
            if isinstance(value, float)
            else str(value)
        )

    lines = [
        columns,
        ["---"] * len(columns),
        *([cell(row.get(c, "")) for c in columns] for row in rows),
    ]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), flush=True)
