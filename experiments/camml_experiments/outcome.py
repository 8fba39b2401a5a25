"""What a binary prints and draws once a run has its results."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from camml_experiments import examples, plots, pooling
from camml_jax import Trained
from camml_jax.runs import records, runtime
from camml_jax.runs import workdir as folders

_log = logging.getLogger(__name__)
_MOST_PAST_ANTIPODE = 0.01


def _score(found: Mapping[str, Any]) -> str:
    return f"{found['mean']:.4g} ± {found['ci95']:.2g}"


def show(run: Trained, workdir: Path, suffix: str) -> None:
    """Prints a run's result, and draws its pictures."""
    if not runtime.is_first_host():
        return
    results, method = run.results, run.plan.method
    about = [
        f"{len(results['scores'])} test tasks",
        f"{method.eval_steps} inner steps",
        f"seed {run.plan.schedule.seed}",
        *(f"{name} {value}" for name, value in (run.data.notes if run.data else {}).items()),
    ]
    name = pooling.method_name(results)
    print(f"{name}: {results['metric']} {_score(results)} ({', '.join(about)})", flush=True)
    for baseline in results.get("baselines", []):
        print(f"baseline, {baseline['name']}: {_score(baseline)}")
    if (share := results.get("past_antipode", 0)) > _MOST_PAST_ANTIPODE:
        _log.warning("%.1f%% of features pass an antipode: lower --feature_scale.", 100 * share)

    with folders.claimed(workdir) as folder:
        canvas = plots.Canvas(folder, suffix)
        plots.learning_curve(canvas, records.read_metrics(workdir), results["metric"])
        plots.adaptation_curves(canvas, {name: results})
        examples.draw(run.plan.problem, run, canvas)
    print(f"In {workdir}: results.json, {', '.join(canvas.drawn)}")


def pool(results: Sequence[dict], parent: Path, workdirs: Sequence[Path]) -> dict[str, Any]:
    """Prints and records the result over several seeds, and returns it."""
    pooled = pooling.pooled(results) | {"runs": [workdir.name for workdir in workdirs]}
    if runtime.is_first_host():
        with folders.claimed(parent, ["results.json"]):
            records.write_results(parent, pooled)
        seeds = ", ".join(map(str, pooled["seeds"]))
        name = pooling.method_name(pooled)
        print(f"{name}: {pooled['metric']} {_score(pooled)} over the tasks and the seeds {seeds}")
    return pooled
