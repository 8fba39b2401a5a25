"""Trains an embedding in short stretches, between which it can save and stop."""

import contextlib
import logging
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from camml_jax.embed import polar, search
from camml_jax.embed.distortion import Distortion
from camml_jax.embed.ranking import Ranking
from camml_jax.runs import checkpoints, runtime

Task = Distortion | Ranking

_STRETCH_SECONDS = 0.5
_LOG_SECONDS = 10
_log = logging.getLogger(__name__)


class Progress(NamedTuple):
    """A checkpoint's notes."""

    dims: Sequence[int]
    steps: int
    step: int = 0
    seconds: float = 0.0
    compile_seconds: float = 0.0


def first_state(
    task: Task,
    dims: Sequence[int],
    signs: Sequence[float] | None,
    steps: int | None,
    folder: Path | None,
) -> tuple[Any, Progress]:
    """Resumes from the folder's checkpoint, or else chooses the factors and starts."""
    if folder and (checkpoint := checkpoints.restore(folder)):
        progress = Progress(*(checkpoint.notes[name] for name in Progress._fields))
        _log.info("Resuming from step %d of %d.", progress.step, progress.steps)
        flat = np.zeros(len(progress.dims))
        blank = polar.from_tangent(np.ones((task.nodes, sum(dims))), progress.dims, flat)
        return jax.device_put(checkpoint.fill(task.begin(blank, signs), "state")), progress
    steps = task.default_steps if steps is None else steps
    dims, params = task.start(dims, signs, steps)
    return task.begin(params, signs), Progress(dims, steps)


def _advance(task: Task, state: Any, progress: Progress, count: int) -> tuple[Any, float]:
    """Takes `count` steps. Returns the state and the seconds taken."""
    began, last = time.perf_counter(), progress.step + count
    state = search.advance(task.step, state, task.data, progress.step, last, progress.steps)
    if not np.isfinite(polar.curvatures(task.params(state))).all():
        raise FloatingPointError(f"training diverged by step {last}: lower --rate")
    return state, time.perf_counter() - began


def finish(
    task: Task, state: Any, progress: Progress, folder: Path | None, save_seconds: float
) -> tuple[Any, Progress]:
    """Takes the remaining steps. On SIGINT or SIGTERM it saves before it stops."""
    if progress.step == progress.steps:
        return state, progress
    state, seconds = _advance(task, state, progress, 0)
    progress = progress._replace(compile_seconds=seconds)
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(runtime.deferred_signals())
        if saver := checkpoints.Saver(folder, progress.step) if folder else None:
            stack.callback(saver.close)
        count, saved, logged = 1, time.monotonic(), time.monotonic()
        while progress.step < progress.steps:
            state, seconds = _advance(task, state, progress, count)
            step, now, stopping = progress.step + count, time.monotonic(), bool(signals)
            progress = progress._replace(step=step, seconds=progress.seconds + seconds)
            count = max(int(count * min(_STRETCH_SECONDS / seconds, 4)), 1)
            count = min(count, progress.steps - step)
            if saver and (stopping or not count or now - saved >= save_seconds):
                # Copied, since the next steps reuse these buffers while the saver writes.
                saver.save(step, {"state": jax.tree.map(np.array, state)}, progress._asdict())
                saved = now
            if stopping:
                _log.info("Stopped at step %d%s.", step, ": rerun to resume" if saver else "")
                if signals[0] == signal.SIGINT:
                    raise KeyboardInterrupt
                raise SystemExit(128 + signals[0])
            if now - logged >= _LOG_SECONDS:
                _log.info("Step %d of %d.", step, progress.steps)
                logged = now
    return state, progress
