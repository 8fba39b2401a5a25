"""Recovers the split of a format 1 run, which did not store it, by replaying its stored scores."""

import logging
import math
from pathlib import Path

import numpy as np

from camml_jax import meta
from camml_jax.runs import checkpoints, records, splits, training
from camml_jax.runs.evaluation import HeldOut
from camml_jax.runs.plan import Plan
from camml_jax.runs.problem import Data
from camml_jax.runs.programs import Programs

_log = logging.getLogger(__name__)
_ROUNDING = 0.003  # how far a score may move between versions and devices
_REPLAYED_TASKS = 40
_AGREEING = 0.75  # of those; rounding may flip a query in the others


def recovered(
    plan: Plan, data: Data, checkpoint: checkpoints.Checkpoint, workdir: Path
) -> splits.Record:
    """Takes the present split of the run's own data for its own, unless its scores deny that."""
    if not data.classes:
        return splits.record(data)
    notes = checkpoint.notes
    programs = Programs(plan, notes["shape"])
    best = checkpoint.fill(training.template(programs.recipe).params, "best")
    if tested := _test_scores(plan, notes, workdir):
        agrees = _tests_alike(programs, data, best, tested)
    elif "validation" in notes:
        _, validate = training.validator(programs, data, best)
        agrees = math.isclose(validate(best), notes["validation"], rel_tol=_ROUNDING)
    else:
        agrees = True
    if not agrees:
        raise ValueError(
            f"{workdir} did not store its split, and it cannot be recovered, because the run no "
            "longer scores on its data as it did: restore the data, or train a new run"
        )
    _log.warning(
        "%s did not store its split, so that cannot be recovered for certain. The score is honest "
        "only if the data has not changed since the run began.",
        workdir,
    )
    return splits.record(data) | {"recovered": True}


def _test_scores(plan: Plan, notes: dict, workdir: Path) -> list[float] | None:
    """Finds each task's score in a test of these parameters, with the settings of the training."""
    for file in sorted(workdir.glob("results*.json")):
        try:
            results = records.read_results(file)
        except ValueError:
            continue
        is_own = results["best_step"] == notes.get("best_step") and "test_tasks" not in results
        if is_own and not plan.differences(results["flags"]):
            return results["scores"]
    return None


def _tests_alike(
    programs: Programs, data: Data, best: meta.MetaParams, before: list[float]
) -> bool:
    plan = programs.plan.replace(eval_tasks=min(len(before), _REPLAYED_TASKS))
    held_out = HeldOut(plan, data.episodes["test"], "test")
    columns = held_out.evaluate(held_out.evaluator(programs, best), best)
    now = columns[plan.problem.metric.name][:, -1]
    return bool(np.isclose(now, before[: len(now)], rtol=_ROUNDING).mean() >= _AGREEING)
