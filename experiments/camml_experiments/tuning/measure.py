"""Turns the outcomes of trials into the user's table of measurements, and reports them."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import filelock
import jax

from camml_experiments.tuning import pool
from camml_experiments.tuning.pool import Outcome
from camml_experiments.tuning.trial import Trial
from camml_jax.runs import workdir
from camml_kernels import cards, table


def require_gpu() -> None:
    """Refuses a machine on which no kernel can be measured."""
    device = jax.local_devices()[0]
    if not cards.is_nvidia(device):
        raise ValueError(
            f"JAX sees no NVIDIA GPU, only {device.device_kind}: install camml-jax's cuda extra, "
            "or pass --rehearse to try the command without one"
        )
    if obstacle := cards.obstacle(device):
        raise ValueError(f"no kernel can run on this GPU: {obstacle}. Training will use XLA")


def key(trial: Trial) -> table.Key:
    """Returns a trial's place in the table. No device goes by a rehearsal's entries."""
    card = jax.local_devices()[0].device_kind if trial.implementation == "pallas" else "interpreter"
    return table.Key(
        card, jax.__version__, f"camml_jax.{trial.operation}", trial.dtype, trial.width
    )


def speedups(outcome: Outcome) -> table.Speedups:
    """Returns XLA's time over the kernel's for the three orders together, at each size."""
    found = {}
    for elements, group in itertools.groupby(outcome.get("times", []), lambda row: row["elements"]):
        rows = list(group)
        found[elements] = round(sum(r["xla"] for r in rows) / sum(r["kernel"] for r in rows), 2)
    return found


def describe(trial: Trial, outcome: Outcome) -> str:
    """Returns a line that says where `auto` will use the kernel, or why it will not."""
    name = f"{trial.operation}, {trial.dtype}, width {trial.width}"
    if "fault" in outcome:
        return f"{name}: left out, {outcome['fault']}"
    found = speedups(outcome)
    used = [speedup >= table.LEAST_SPEEDUP for speedup in found.values()]
    verdict = "used" if all(used) else "used where faster" if any(used) else "left out, no faster"
    figures = ", ".join(f"{ratio}x at 2^{size.bit_length() - 1}" for size, ratio in found.items())
    return f"{name}: {verdict}. Error {max(outcome['errors'].values()):.0e}. Speed-up {figures}"


def device_lock() -> Path:
    """Returns the file that a process locks while it needs the GPU to itself."""
    file = table.path().resolve()
    return file.with_name(f".{file.name}.device.lock")


def tune(trials: Sequence[Trial], deadline: float, workers: int) -> list[tuple[Trial, Outcome]]:
    """Runs trials until the deadline, and saves and prints each outcome as it comes.

    Those that the table lacks go first, so that a second call carries on from the first.

    Args:
        trials: What to measure, most important first.
        deadline: When to stop, on the monotonic clock.
        workers: How many trials compile side by side.

    Returns:
        The trials that ended in time, with their outcomes.

    Raises:
        ValueError: If the table's path holds something else, which is left as it is.
    """
    file = table.path().resolve()
    known = table.read(file)
    file.parent.mkdir(parents=True, exist_ok=True)
    waiting, ended = sorted(trials, key=lambda trial: key(trial) in known), []
    for trial, outcome in pool.outcomes(waiting, device_lock(), deadline, workers):
        # Hosts that share a home folder may be tuning too.
        with filelock.FileLock(file.with_name(f".{file.name}.lock")):
            entries = table.read(file) | {key(trial): speedups(outcome)}
            workdir.write_text(file, table.dumps(entries))
        print(describe(trial, outcome), flush=True)
        ended.append((trial, outcome))
    return ended
