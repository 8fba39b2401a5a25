"""The one run driver: train or resume, select on validation tasks, test, and record."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from camml_jax.runs import (
    allocator,
    checkpoints,
    continuing,
    migrations,
    options,
    records,
    results,
    runtime,
    splits,
    training,
)
from camml_jax.runs import workdir as folders
from camml_jax.runs.method import Method
from camml_jax.runs.plan import Plan
from camml_jax.runs.problem import Data, Problem
from camml_jax.runs.programs import Programs
from camml_jax.runs.schedule import Schedule
from camml_jax.runs.trained import Trained


@dataclasses.dataclass(frozen=True)
class _Finished:
    data: Data
    programs: Programs
    progress: training.Progress
    notes: dict[str, Any]


def fit(
    problem: Problem,
    method: Method | str = "caml",
    schedule: Schedule | None = None,
    *,
    workdir: str | os.PathLike,
    eval_only: bool = False,
    labels: Mapping[str, Any] | None = None,
) -> Trained:
    """Meta-trains, keeps the parameters that do best on validation tasks, and tests them.

    Calling it again resumes the run, bit for bit on a CPU. On Ctrl-C or SIGTERM it saves a
    checkpoint and then raises `SystemExit`.

    Args:
        problem: What to learn: one of `camml_jax.problems`, or a `Problem` of your own.
        method: How to adapt, as a `Method` or its name.
        schedule: How to train. Settings that it or the method leave out are the problem's defaults.
        workdir: The run's folder, for its checkpoints, metrics and `results.json`.
        eval_only: Only test the run that is already there. The data, the size of an episode and
            the test steps may then differ from those of its training.
        labels: Further entries for the `flags` of the results, such as a preset's name.

    Returns:
        The trained learner, with its `results`.

    Raises:
        ValueError: A setting cannot act, the folder holds another run or a file of the user's, the
            data has changed since the run began, or the run has seen a test class.
        FloatingPointError: Training, or adaptation to a test task, diverged.
    """
    method = Method(method) if isinstance(method, str) else method
    path = Path(workdir).expanduser()
    stored = records.read_settings(path)
    if stored and stored["kind"] == problem.kind:
        problem = options.as_before(problem, stored["settings"])
    plan = Plan.of(problem, method, schedule or Schedule())
    plan.refuse_idle(stored["settings"] if stored else {})
    if eval_only and not stored:
        raise FileNotFoundError(f"{path} holds no run to test")
    runtime.start()
    data = None if eval_only else _read(plan)
    with _held(path), allocator.keeping_memory():
        run = _reopened(plan, path) if data is None else _trained(plan, data, path)
        found = results.test(plan, run.data, run.programs, run.progress, run.notes)
        found["flags"] |= labels or {}
        if runtime.is_first_host():
            records.write_results(path, found)
    return Trained(
        plan, run.notes["shape"], run.programs.recipe, run.progress.best, found, run.data
    )


def train(plan: Plan, workdir: Path) -> Trained:
    """Trains without testing, as a stage of another run. It waits for others that share it."""
    data = _read(plan)
    with _held(workdir, wait=True):
        run = _trained(plan, data, workdir)
    return Trained(plan, data.shape, run.programs.recipe, run.progress.best)


def _held(path: Path, wait: bool = False) -> contextlib.AbstractContextManager:
    if not runtime.is_first_host():
        return contextlib.nullcontext()
    # Format 1 kept no list of its files, and is known by its settings.
    earlier = (*records.NAMES, *migrations.FORMAT_1_PICTURES) if records.read_settings(path) else ()
    return folders.claimed(path, records.NAMES, wait=wait, adopt=earlier)


def _require(data: Data, *wanted: str) -> Data:
    for split in wanted:
        if split not in data.episodes:
            raise ValueError(f"the data has no {split} split, only {', '.join(data.episodes)}")
    return data


def _read(plan: Plan) -> Data:
    if plan.schedule.meta_batch % jax.device_count():
        raise ValueError(
            f"--meta_batch={plan.schedule.meta_batch} does not divide among "
            f"{jax.device_count()} devices"
        )
    return _require(plan.problem.read(), "train", "val", "test")


def _trained(plan: Plan, data: Data, workdir: Path) -> _Finished:
    """Restores the newest checkpoint or starts afresh, and takes the steps that remain."""
    if checkpoint := checkpoints.restore(workdir):
        continuing.check_settings(plan, checkpoint.notes, workdir, testing=False)
        split = continuing.split_to_resume(plan, data, checkpoint, workdir)
        notes = checkpoint.notes | {"split": split}
        # The schedules keep the length that they had at the first launch.
        programs = Programs(plan.replace(steps=notes["settings"]["steps"]), data.shape)
        progress = training.restored(checkpoint, programs.recipe)
    else:
        plan.refuse_choices(data.idle)
        split = splits.record(data)
        continuing.refuse_overlap(split, data)
        kind, settings = plan.problem.kind, plan.settings
        notes = {"kind": kind, "settings": settings, "shape": data.shape, "split": split}
        programs = Programs(plan, data.shape)
        progress = training.fresh(plan, programs.recipe, workdir)
    runtime.agreed(0)  # every host has read the workdir before the first one writes to it
    step, steps = int(progress.state.step), plan.schedule.steps
    if step > steps:
        raise ValueError(f"{workdir} has taken {step} steps, more than --steps={steps}")
    if step < steps or not checkpoint:
        progress, notes = training.train(plan, data, programs, progress, notes, workdir)
    return _Finished(data, programs, progress, notes)


def _reopened(plan: Plan, workdir: Path) -> _Finished:
    """Restores the newest checkpoint, with test tasks that the run has not seen."""
    if not (checkpoint := checkpoints.restore(workdir)):
        raise FileNotFoundError(f"{workdir} holds no checkpoint to test")
    notes = checkpoint.notes
    continuing.check_settings(plan, notes, workdir, testing=True)
    now = plan.settings
    trained = plan.replace(**{k: v for k, v in notes["settings"].items() if now.get(k, v) != v})
    data = _require(plan.problem.read_test(trained.problem, notes["shape"]), "test")
    split = continuing.split_to_test(trained, data, checkpoint, workdir)
    programs = Programs(plan, notes["shape"])
    progress = training.restored(checkpoint, programs.recipe)
    return _Finished(data, programs, progress, notes | {"split": split})
