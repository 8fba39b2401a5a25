"""The training binaries. Each parses its flags before it imports JAX."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

from camml_experiments import cli, presets
from camml_experiments.request import from_flags
from camml_jax import Plan
from camml_jax.runs import plan, trust

_log = logging.getLogger(__name__)
_EXAMPLES = {
    "sinusoid": "--method=caml_gap --shots=10",
    "complete": "--data=photos --preset=cpu",
    "classify": "--data=photos --shots=5 --workdir=runs/photos",
    "graph": "--data=cora.npz --seeds=0,1,2",
    "rl": "--env=cheetah_direction",
    "table": "--data=school.csv --task_column=school --target_column=score",
    "distances": "--data=graphs --dim=2",
}


def main(kind: str, *arguments: str, is_alone: bool = False) -> dict[str, Any]:
    """Runs `camml-<kind>` with these command-line arguments.

    Args:
        kind: A built-in problem, such as `sinusoid`, or the `MODULE:CLASS` of your own.
        *arguments: Flags, as in `"--shots=10"`.
        is_alone: No other code runs in this process, so traces on disk can stand for the library.

    Returns:
        What it writes to `results.json`.
    """
    # After each of GAP's decompositions, OpenBLAS's idle threads spin on the cores that XLA needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    problem = trust.problem_class(kind, trust_code=True)
    opening = (
        f"Example: camml-{kind} {_EXAMPLES.get(kind, '--method=maml')}\n\n"
        f"{(problem.__doc__ or '').splitlines()[0]}\n"
        "The command meta-trains, keeps what does best on validation tasks, and tests it. "
        "Rerun it to resume."
    )
    request = from_flags(problem, presets.BY_KIND.get(kind, {}), [kind, *arguments], opening)
    _log.info("Starting in %s.", request.parent or request.launches[0].workdir)

    from camml_experiments import outcome, tuning
    from camml_jax import fit
    from camml_jax.runs import runtime, traces

    runtime.start()
    if is_alone:
        traces.keep_on_disk()
    method = Plan.of(*plan.parts(problem, request.launches[0].settings)).method
    if method.is_curved and method.implementation == "auto" and runtime.is_first_host():
        tuning.suggest()
    results = []
    for settings, workdir in request.launches:
        run = fit(
            *plan.parts(problem, settings),
            workdir=workdir,
            eval_only=request.eval_only,
            labels={"preset": request.preset},
        )
        outcome.show(run, workdir, request.figures)
        results.append(run.results)
    if request.parent:
        return outcome.pool(results, request.parent, [w for _, w in request.launches])
    return results[0]


def _script(kind: str) -> Callable[[], None]:
    def run(argv: Sequence[str]) -> None:
        main(kind, *argv[1:], is_alone=True)

    return cli.binary(run)


sinusoid = _script("sinusoid")
complete = _script("complete")
classify = _script("classify")
graph = _script("graph")
rl = _script("rl")
table = _script("table")
distances = _script("distances")
