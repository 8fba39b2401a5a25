"""Decides whether a stored run may go on with a plan and its data."""

import logging
from pathlib import Path
from typing import Any

from camml_jax.runs import checkpoints, splits
from camml_jax.runs.plan import Plan, as_flag
from camml_jax.runs.problem import Data
from camml_jax.runs.recovery import recovered

_log = logging.getLogger(__name__)


def check_settings(plan: Plan, notes: dict[str, Any], workdir: Path, testing: bool) -> None:
    """Refuses a plan that would not continue the stored run."""
    if notes.get("kind") != plan.problem.kind:
        raise ValueError(f"{workdir} holds a run of {notes.get('kind')}: choose another folder")
    changed = plan.differences(notes["settings"], testing=testing)
    if "split" in notes:
        changed.pop("data", None)  # the data may have moved, and its fingerprint speaks for it
    if changed:
        now = plan.settings
        flags = [f"{as_flag(name, old)} (now {now[name]!r})" for name, old in changed.items()]
        raise ValueError(
            f"{workdir} was made with {', '.join(flags)}: give those, or choose another folder"
        )


def split_to_resume(
    plan: Plan, data: Data, checkpoint: checkpoints.Checkpoint, workdir: Path
) -> splits.Record:
    """Returns the run's record of its split, after checking that the data still gives it."""
    stored = checkpoint.notes.get("split") or recovered(plan, data, checkpoint, workdir)
    if change := splits.change(stored, splits.record(data)):
        raise ValueError(
            f"the data is not what {workdir} was trained on, as {change}: "
            "restore the data, or choose another folder"
        )
    return stored


def split_to_test(
    trained: Plan, data: Data, checkpoint: checkpoints.Checkpoint, workdir: Path
) -> splits.Record | None:
    """Returns the run's record of its split, after checking that it has not seen the test."""
    stored = checkpoint.notes.get("split")
    if stored is None:
        try:
            original = trained.problem.read()
        except (FileNotFoundError, ImportError) as error:
            _log.warning(
                "%s did not store its split, and its data cannot be read (%s), so it may have seen "
                "these test classes.",
                workdir,
                error,
            )
            return None
        stored = recovered(trained, original, checkpoint, workdir)
    refuse_overlap(stored, data)
    return stored


def refuse_overlap(stored: splits.Record, data: Data) -> None:
    if seen := splits.overlap(stored, data):
        raise ValueError(
            f"{seen}, so the score would be too high: keep the run's own data and split, or test "
            "on classes that it has not seen"
        )
