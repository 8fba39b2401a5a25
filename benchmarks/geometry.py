"""Times each geometry operation beside geoopt and jitted hyperbolix, on the CPU.

Each cell is our speed-up over the faster peer for the value, the gradient and the gradient of
gradient. hyperbolix needs Python 3.12.
"""

import argparse
import functools
import itertools
import json
import sys
from pathlib import Path

import jax
import numpy as np

from benchmarks import operations, timing
from camml_jax.runs import runtime

FACTORS = 4
JAX_LIBRARIES = ["ours", "hyperbolix"] if sys.version_info >= (3, 12) else ["ours"]


def milliseconds(name, rows, dim):
    """Returns each library's times for the three orders."""
    arrays = operations.inputs(name, rows // FACTORS, FACTORS, dim)
    runs, args = {}, jax.device_put(arrays)
    for library in JAX_LIBRARIES:
        if function := getattr(operations, library)(name):
            runs[library] = [
                functools.partial(runtime.compiled(f, *given)[0], *jax.device_put(given))
                for f, given in operations.jax_orders(function, args)
            ]
    if function := operations.geoopt(name):
        # TorchScript specialises during its first calls, which small inputs get through quickly.
        for run in 3 * operations.torch_orders(function, operations.inputs(name, 16, FACTORS, dim)):
            run()
        runs["geoopt"] = operations.torch_orders(function, arrays)
    orders = [
        timing.side_by_side(dict(zip(runs, order, strict=True)), budget=0.1)
        for order in zip(*runs.values(), strict=True)
    ]
    return {library: [1e3 * order[library] for order in orders] for library in runs}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", default=list(operations.ARGUMENTS))
    parser.add_argument("--widths", nargs="+", type=int, default=[4, 40, 512])
    parser.add_argument(
        "--sizes",
        nargs="+",
        type=int,
        default=[0, 22, 25],
        help="log2 of the elements; 0 is 100 rows",
    )
    parser.add_argument("--out", type=Path, default=Path("runs/geometry_bench.jsonl"))
    options = parser.parse_args()
    print("Peers:", *JAX_LIBRARIES[1:], "geoopt")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with options.out.open("w", buffering=1) as out:
        for size in options.sizes:
            table, ratios = {name: {"operation": name} for name in options.ops}, []
            for name, dim in itertools.product(options.ops, options.widths):
                times = milliseconds(name, 2**size // dim if size else 100, dim)
                out.write(
                    json.dumps({"operation": name, "size": size, "width": dim, **times}) + "\n"
                )
                ours = np.array(times.pop("ours"))
                ratios += [np.min([*times.values()], axis=0) / ours] if times else []
                cell = (
                    [f"{r:.1f}" for r in ratios[-1]] if times else [f"{ms:.3g} ms" for ms in ours]
                )
                table[name][f"width {dim}"] = " / ".join(cell)
                jax.clear_caches()
            print(f"\n2^{size} elements" if size else "\n100 rows")
            timing.table(list(table.values()))
            means, least = np.exp(np.log(ratios).mean(0)), np.min(ratios, axis=0)
            print(f"Geometric means {means.round(2)}, least {least.round(2)}")


if __name__ == "__main__":
    main()
