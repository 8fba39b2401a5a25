"""A run's folder: who may use it, and what it records besides checkpoints."""

import contextlib
import itertools
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from camml_experiments.request import FREE
from camml_jax.runs.settings import Settings

_log = logging.getLogger(__name__)
_LOCK = ".lock"
RESULTS_FORMAT = 1


def write_text(path: Path, text: str) -> None:
    """Writes all of the text or none of it."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text)
    partial.replace(path)


@contextlib.contextmanager
def locked(workdir: Path, wait: bool = False) -> Iterator[None]:
    workdir.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(workdir / _LOCK).acquire(blocking=wait)
    except filelock.Timeout:
        raise ValueError(f"{workdir} is in use by another run") from None
    with held:
        yield


def first_settings(workdir: Path, settings: Settings, changeable: set[str] = FREE) -> Any:
    """Returns the settings of the first launch, after checking that these continue it."""
    path = workdir / "settings.json"
    if not path.exists():
        if any(
            (workdir / name).exists() for name in ("checkpoints", "results.json", "metrics.jsonl")
        ):
            raise ValueError(f"{workdir} holds a run's files but no settings.json: choose another")
        return settings
    stored = json.loads(path.read_text())
    if stored["kind"] != settings.kind:
        raise ValueError(f"{workdir} belongs to camml-{stored['kind']}: choose another --workdir")
    first = settings.stored(stored["settings"])
    changed = [
        f"--{name}={value!r} (now {getattr(settings, name)!r})"
        for name, value in vars(first).items()
        if name not in changeable and value != getattr(settings, name)
    ]
    if changed:
        raise ValueError(f"{workdir} was made with {', '.join(changed)}: choose another --workdir")
    return first


def record_settings(workdir: Path, settings: Settings) -> None:
    if not (path := workdir / "settings.json").exists():
        write_text(path, json.dumps({"kind": settings.kind, "settings": vars(settings)}, indent=2))


def record_results(workdir: Path, results: dict[str, Any]) -> None:
    """Writes `results.json`. Earlier results that differ are kept beside it."""
    path = workdir / "results.json"
    if path.exists():
        earlier = json.loads(path.read_text())
        if any(earlier.get(key) != results[key] for key in ("flags", "scores")):
            names = (workdir / f"results.{i}.json" for i in itertools.count(1))
            kept = path.rename(next(name for name in names if not name.exists()))
            _log.info("The earlier results are now in %s.", kept)
    write_text(path, json.dumps(results, indent=2, allow_nan=False))


def read_metrics(workdir: Path) -> list[dict[str, float]]:
    path = workdir / "metrics.jsonl"
    lines = path.read_text().split("\n") if path.exists() else []
    return [json.loads(line) for line in lines[:-1]]  # a killed run may leave half a line


@contextlib.contextmanager
def metrics_writer(workdir: Path, step: int) -> Iterator[Any]:
    """Yields `write(step, **scalars)` for JSON Lines and TensorBoard, continuing after `step`."""
    import tensorboardX

    path = workdir / "metrics.jsonl"
    write_text(
        path,
        "".join(json.dumps(row) + "\n" for row in read_metrics(workdir) if row["step"] <= step),
    )
    board = tensorboardX.SummaryWriter(str(workdir / "tensorboard"), purge_step=step + 1)
    with path.open("a", buffering=1) as lines, board:

        def write(step: int, **scalars: float) -> None:
            lines.write(json.dumps({"step": step, **scalars}) + "\n")
            for name, value in scalars.items():
                board.add_scalar(name, value, step)

        yield write
