"""Times each geometry operation beside geoopt and jitted hyperbolix, on the CPU.

Each cell is our speed-up over the faster peer for the value, the gradient and the gradient of
gradient. hyperbolix needs Python 3.12. If the peers are installed in different environments, run
this in each, and give the first run's `--out` to the second as `--beside`.
"""

import argparse
import functools
import importlib.util
import itertools
import json
from pathlib import Path

import jax
import numpy as np

from benchmarks import hyperboloid_operations, operations, timing

FACTORS = 4
MODELS = {"stereographic": operations, "hyperboloid": hyperboloid_operations}
PEERS = [name for name in ("hyperbolix", "geoopt") if importlib.util.find_spec(name)]


def orders(model, library, name, arrays):
    """Returns a library's three orders as functions of no arguments, or `None` if it has none."""
    function = getattr(model, library)(name)
    if function is None:
        return None
    if library != "geoopt":
        return [
            functools.partial(jax.jit(f).lower(*given).compile(), *jax.device_put(given))
            for f, given in operations.jax_orders(function, arrays)
        ]
    # TorchScript specialises during its first calls, which small inputs get through quickly.
    small = model.inputs(name, 16, FACTORS, arrays[0].shape[-1])
    for run in 3 * operations.torch_orders(function, small):
        run()
    return operations.torch_orders(function, arrays)


def milliseconds(model, name, rows, dim):
    """Returns each library's times for the three orders."""
    arrays = model.inputs(name, rows // FACTORS, FACTORS, dim)
    runs = {library: orders(model, library, name, arrays) for library in ("ours", *PEERS)}
    runs = {library: own for library, own in runs.items() if own}
    times = [
        timing.side_by_side(dict(zip(runs, order, strict=True)), budget=0.1)
        for order in zip(*runs.values(), strict=True)
    ]
    return {library: [1e3 * order[library] for order in times] for library in runs}


def speed_ups(records):
    """Returns our speed-up over each peer in the records, against our time in the same run."""
    return [
        np.divide(record[peer], record["ours"])
        for record in records
        for peer in ("hyperbolix", "geoopt")
        if peer in record
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="stereographic")
    parser.add_argument("--ops", nargs="+")
    parser.add_argument("--widths", nargs="+", type=int, default=[4, 40, 512])
    parser.add_argument(
        "--sizes",
        nargs="+",
        type=int,
        default=[0, 22, 25],
        help="log2 of the elements; 0 is 100 rows",
    )
    parser.add_argument("--out", type=Path, default=Path("runs/geometry_bench.jsonl"))
    parser.add_argument("--beside", type=Path, help="the --out of a run with the other peer")
    options = parser.parse_args()
    model = MODELS[options.model]
    names = options.ops or list(model.ARGUMENTS)
    lines = options.beside.read_text().splitlines() if options.beside else []
    earlier = [json.loads(line) for line in lines]
    print("Peers:", *PEERS)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with options.out.open("w", buffering=1) as out:
        for size in options.sizes:
            table, ratios = {name: {"operation": name} for name in names}, []
            for name, dim in itertools.product(names, options.widths):
                case = {"model": options.model, "operation": name, "size": size, "width": dim}
                record = case | milliseconds(model, name, 2**size // dim if size else 100, dim)
                out.write(json.dumps(record) + "\n")
                same = [other for other in earlier if other | case == other]
                if by_peer := speed_ups([record, *same]):
                    ratios.append(np.min(by_peer, axis=0))
                    cell = [f"{ratio:.1f}" for ratio in ratios[-1]]
                else:
                    cell = [f"{ms:.3g} ms" for ms in record["ours"]]
                table[name][f"width {dim}"] = " / ".join(cell)
                jax.clear_caches()
            print(f"\n2^{size} elements" if size else "\n100 rows")
            timing.table(list(table.values()))
            if ratios:
                means, least = np.exp(np.log(ratios).mean(0)), np.min(ratios, axis=0)
                print(f"Geometric means {means.round(2)}, least {least.round(2)}")
                print(f"Geometric mean of all: {np.exp(np.log(ratios).mean()):.2f}")


if __name__ == "__main__":
    main()
