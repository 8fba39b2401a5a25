"""camml-tune [--operations=rebase --widths=8,10]

Checks each fused kernel against float64 on this machine's GPU, and times it beside XLA. From then
on, training uses a kernel wherever it was right and faster. Run it again after upgrading JAX.

The measurements go to ~/.config/camml-jax/kernels.json, or to the file that CAMML_KERNEL_TABLE
names. If time runs out, running the command again measures the rest.
"""

import itertools
import os
import time
from collections.abc import Sequence

from absl import flags

from camml_experiments import cli

OPERATIONS = "rebase", "expmap0", "expmap", "logmap", "logmap0", "dist"  # networks use the first
WIDTHS = 4, 10, 20, 40, 5, 32, 8  # of a factor: in Conv-4, in ResNet-12, and in other networks
SIZES = tuple(2**power for power in (14, 17, 20, 23, 26))
_SPARE_SECONDS = 5  # for starting Python, and for ending the workers


def _flags() -> flags.FlagValues:
    values = flags.FlagValues()
    flags.DEFINE_string("operations", ",".join(OPERATIONS), "The kernels to measure.", values)
    flags.DEFINE_string(
        "widths",
        ",".join(map(str, WIDTHS)),
        "The dimensions of one factor, which are a layer's --width divided by --factors.",
        values,
    )
    flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16"], "The arrays' dtype.", values)
    flags.DEFINE_integer("seconds", 180, "Stop within this time.", 10, None, values)
    flags.DEFINE_bool(
        "rehearse",
        False,
        "Run on any device, with small arrays and interpreted kernels. Training is unaffected.",
        values,
    )
    return values


def main(argv: Sequence[str]) -> None:
    """Runs the command."""
    began, values = time.monotonic(), _flags()
    cli.parse(values, argv, __doc__)
    operations, numbers = (v.replace(",", " ").split() for v in (values.operations, values.widths))
    if not operations or not {*operations} <= {*OPERATIONS}:
        raise ValueError(f"--operations must list some of {','.join(OPERATIONS)}")
    if not numbers or not all(n.isdecimal() and 0 < int(n) <= 4096 for n in numbers):
        raise ValueError("--widths must list whole numbers from 1 to 4096, as in --widths=8,10")
    widths = [*dict.fromkeys(map(int, numbers))]

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers need the GPU's memory
    from camml_experiments.tuning import measure, pool, trial
    from camml_kernels import table

    if values.rehearse:
        widths = widths if values["widths"].present else widths[:1]
        sizes, implementation = SIZES[:1], "interpret"
    else:
        measure.require_gpu()
        sizes, implementation = SIZES, "pallas"
    pairs = itertools.product(dict.fromkeys(operations), widths)
    # Every width of the networks' own kernel comes first, and then the others a width at a time.
    ordered = sorted(pairs, key=lambda pair: (pair[0] != OPERATIONS[0], widths.index(pair[1])))
    trials = [trial.Trial(name, values.dtype, n, sizes, implementation) for name, n in ordered]
    ended = measure.tune(trials, began + values.seconds - _SPARE_SECONDS, pool.capacity())
    if not ended:
        raise ValueError(f"no kernel was measured in {values.seconds} s: raise --seconds")
    print(f"Measured {len(ended)} of {len(trials)} kernels. The table is {table.path()}.")
    if len(ended) < len(trials):
        print("Time ran out. Run the command again to measure the rest, or raise --seconds.")


run = cli.binary(main)

if __name__ == "__main__":
    run()
