"""The training binaries. Each parses its flags before it imports JAX."""

import os
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

from camml_experiments import cli, presets
from camml_experiments.request import Request, from_flags
from camml_jax.runs.settings import KINDS

# Kind of run: its presets, what builds its experiment, and what it does.
_BINARIES = {
    "sinusoid": (presets.SINUSOID, "regression:sinusoids", "few-shot regression of sine waves"),
    "complete": (presets.COMPLETE, "regression:completion", "completing images from a few pixels"),
    "classify": (presets.CLASSIFY, "classification:experiment", "few-shot image classification"),
    "graph": (presets.GRAPH, "graphs:experiment", "few-shot node classification"),
    "rl": (presets.RL, "rl:experiment", "reinforcement learning tasks"),
}


def builder(kind: str) -> Callable[[Request], Any]:
    return pkgutil.resolve_name(f"camml_experiments.{_BINARIES[kind][1]}")


def main(kind: str, *arguments: str) -> dict[str, Any]:
    """Runs `camml-<kind>` with these command-line arguments, and returns its results."""
    known, _, job = _BINARIES[kind]
    usage = (
        f"camml-{kind}: meta-trains, validates and tests on {job}.\nRerun a command to resume it."
    )
    request = from_flags(KINDS[kind], known, [kind, *arguments], usage)

    # After each of GAP's decompositions, OpenBLAS's idle threads spin on the cores that XLA needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from camml_experiments import driver
    from camml_jax.runs import runtime

    runtime.start()
    return driver.run(request, builder(kind)(request))


def _script(kind: str) -> Callable[[], None]:
    def run(argv: Sequence[str]) -> None:
        main(kind, *argv[1:])

    return cli.binary(run)


sinusoid, complete, classify, graph, rl = map(_script, _BINARIES)
