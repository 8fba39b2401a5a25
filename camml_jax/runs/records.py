"""What a run writes beside its checkpoints: its settings, its metrics and its results."""

import contextlib
import itertools
import json
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from camml_jax.runs.workdir import write_text

RESULTS_FORMAT = 1
NAMES = "settings.json", "checkpoints", "metrics.jsonl", "tensorboard", "results.json"
_log = logging.getLogger(__name__)


def read_settings(workdir: Path) -> dict[str, Any] | None:
    """Returns the `kind` and the `settings` of a run's first launch, or `None` if it holds none."""
    try:
        stored = json.loads((workdir / "settings.json").read_text("utf-8"))
        return {"kind": str(stored["kind"]), "settings": dict(stored["settings"])}
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write_settings(workdir: Path, kind: str, settings: dict[str, Any]) -> None:
    text = json.dumps({"kind": kind, "settings": settings}, indent=2)
    write_text(workdir / "settings.json", text)


def read_results(file: Path) -> dict[str, Any]:
    """Reads a `results.json`."""
    if not file.exists():
        raise FileNotFoundError(f"{file} does not exist: has the run finished?")
    try:
        results = json.loads(file.read_text("utf-8"))
        newer = results["format"] > RESULTS_FORMAT
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{file} is not a results file") from None
    if newer:
        raise ValueError(f"{file} has format {results['format']}: upgrade camml-jax to read it")
    return results


def write_results(workdir: Path, results: dict[str, Any]) -> None:
    """Writes `results.json`. Earlier results that differ are kept beside it."""
    path, text = workdir / "results.json", json.dumps(results, indent=2, allow_nan=False)
    if path.exists():
        try:
            earlier, now = read_results(path), json.loads(text)
            is_repeat = all(earlier.get(key) == now.get(key) for key in ("flags", "scores"))
        except ValueError:
            is_repeat = False
        if not is_repeat:
            names = (workdir / f"results.{i}.json" for i in itertools.count(1))
            kept = path.rename(next(name for name in names if not name.exists()))
            _log.info("The earlier results are now in %s.", kept)
    write_text(path, text)


def read_metrics(workdir: Path) -> list[dict[str, float]]:
    path = workdir / "metrics.jsonl"
    lines = path.read_text().split("\n") if path.exists() else []
    return [json.loads(line) for line in lines[:-1]]  # a killed run may leave half a line


@contextlib.contextmanager
def metrics_writer(workdir: Path, step: int) -> Iterator[Callable[..., None]]:
    """Yields `write(step, **scalars)` for JSON Lines and TensorBoard, continuing after `step`."""
    import tensorboardX

    path = workdir / "metrics.jsonl"
    kept = [row for row in read_metrics(workdir) if row["step"] <= step] if step else []
    write_text(path, "".join(json.dumps(row) + "\n" for row in kept))
    board = tensorboardX.SummaryWriter(str(workdir / "tensorboard"), purge_step=step + 1)
    with path.open("a", buffering=1) as lines, board:

        def write(step: int, **scalars: float) -> None:
            lines.write(json.dumps({"step": step, **scalars}) + "\n")
            for name, value in scalars.items():
                board.add_scalar(name, value, step)

        yield write
