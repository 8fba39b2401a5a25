"""Tests a trained learner, and gathers what `results.json` holds."""

import logging
from typing import Any

import jax
import numpy as np

from camml_jax.runs import evaluation, records, runtime, splits, training
from camml_jax.runs.plan import Plan
from camml_jax.runs.problem import Data
from camml_jax.runs.programs import Programs
from camml_jax.runs.scores import interval

_log = logging.getLogger(__name__)
_TRAINING_NOTES = "validation", "best_step", "seconds_per_step", "compile_seconds", "implementation"


def test(
    plan: Plan, data: Data, programs: Programs, progress: training.Progress, notes: dict[str, Any]
) -> dict[str, Any]:
    """Scores the parameters that validated best on the test tasks."""
    metric, episodes = plan.problem.metric, data.episodes["test"]
    held_out = evaluation.HeldOut(plan, episodes, "test")
    _log.info("Testing on %d tasks.", held_out.count)
    columns = held_out.evaluate(held_out.evaluator(programs, progress.best), progress.best)
    if broken := np.count_nonzero(~np.isfinite(columns["loss"]).all(1)):
        raise FloatingPointError(
            f"adaptation diverged on {broken} of {held_out.count} test tasks, so there is "
            "no result: lower --eval_inner_steps or --inner_rate, or set --inner_clip"
        )
    scores = training.metric_of(columns, metric)
    final = scores[:, -1]
    mean, ci95 = interval(final)
    others = {
        name: float(np.nanmean(column[:, -1]))
        for name, column in columns.items()
        if name != metric.name and np.isfinite(column[:, -1]).any()
    }
    return others | {
        "format": records.RESULTS_FORMAT,
        "kind": plan.problem.kind,
        "metric": metric.name,
        "higher_is_better": metric.higher_is_better,
        "mean": mean,
        "ci95": ci95,
        "median": float(np.median(final)),
        "p99": float(np.percentile(final, 99)),
        "by_step": scores.mean(0).tolist(),
        "ci95_by_step": [interval(column)[1] for column in scores.T],
        **_baselines(plan, data),
        **data.notes,
        **{key: notes.get(key) for key in _TRAINING_NOTES},
        "steps_taken": int(progress.state.step),
        "masked_simulations": notes.get("masked", 0),
        "skipped_updates": int(progress.state.skipped),
        "flags": plan.settings,
        "trained_on": notes["settings"].get("data"),
        **runtime.describe(),
        **_provenance(data, held_out.first(), notes.get("split")),
        "scores": final.tolist(),
    }


def _baselines(plan: Plan, data: Data) -> dict[str, Any]:
    """Scores each untrained baseline, and names the one that is hardest to beat."""
    episodes = data.baseline_episodes or data.episodes["test"]
    held_out = evaluation.HeldOut(plan, episodes, "test")
    rows: list[dict[str, Any]] = []
    for name, baseline in data.baselines.items():
        mean, ci95 = interval(held_out.scores(baseline))
        if np.isfinite(mean):
            rows.append({"name": name, "mean": mean, "ci95": ci95})
        else:
            _log.warning("The baseline %s has no finite score, and is left out.", name)
    rows.sort(key=lambda row: row["mean"], reverse=plan.problem.metric.higher_is_better)
    return {"baseline": rows[0], "baselines": rows} if rows else {}


def _provenance(data: Data, first_task: Any, trained: splits.Record | None) -> dict[str, Any]:
    """Says which data the run saw, and identifies its test tasks so that reports can pair them."""
    tested = splits.record(data)["splits"]["test"]
    own = (trained["splits"] if trained else {}) | {"test": tested}
    # The data alone does not fix the tasks: their sizes and the way they are drawn do too.
    first = jax.tree.leaves(first_task)
    found: dict[str, Any] = {
        "test_tasks": splits.fingerprint([tested["fingerprint"], *first]),
        "fingerprints": {split: stored["fingerprint"] for split, stored in own.items()},
    }
    if data.classes:
        found["split_is_certain"] = bool(trained and not trained.get("recovered"))
        found["examples"] = {
            split: sum(one["examples"] for one in stored["classes"].values())
            for split, stored in own.items()
        }
    if names := splits.class_names({"splits": own}):
        found["classes"] = names
    return found
