"""camml-report WORKDIR...: compares finished runs.

Prints a table with 95% intervals and the published figures. A run that shares its test tasks with
an earlier row is also compared with that row, task by task. Draws the adaptation curves, and for
each run that adapts its curvature, what the curvature does.
"""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

from camml_experiments import cli, plots, published
from camml_experiments.scores import interval
from camml_experiments.workdir import RESULTS_FORMAT

_log = logging.getLogger(__name__)
# Runs that agree on these were tested on the same tasks.
_TASK_FLAGS = (
    "data",
    "split_seed",
    "ways",
    "shots",
    "ordered",
    "image_size",
    "fanout",
    "env",
    "backend",
    "rollouts",
    "horizon",
)


def read(path: Path) -> dict[str, Any]:
    """Reads a workdir's results, or a results file."""
    file = path / "results.json" if path.is_dir() else path
    if not file.exists():
        raise FileNotFoundError(f"{file} does not exist: has the run finished?")
    try:
        results = json.loads(file.read_text())
        newer = results["format"] > RESULTS_FORMAT
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{file} is not a results file") from None
    if newer:
        raise ValueError(f"{file} has format {results['format']}: upgrade camml-jax to read it")
    return results


def _tasks(results: Mapping[str, Any]) -> tuple:
    settings = results["flags"]
    queries = settings["queries"] if results["metric"] == "accuracy" else None
    return results["kind"], queries, *map(settings.get, _TASK_FLAGS)


def _task_name(results: Mapping[str, Any]) -> str:
    settings = results["flags"]
    if results["kind"] == "rl":
        return f"{settings['env']} ({results['backend']})"
    words = [published.data_name(settings.get("data")) or results["kind"]]
    words += [f"{settings['ways']}-way"] if "ways" in settings else []
    words += [f"{settings['shots']}-shot", "ordered" * settings.get("ordered", False)]
    return " ".join(filter(None, [*words, results.get("normalisation")]))


def table(runs: Mapping[str, Mapping[str, Any]]) -> str:
    rows = [
        [
            "run",
            "task",
            "method",
            "updates",
            "tasks",
            "metric",
            "mean",
            "published",
            "paired difference",
        ]
    ]
    rows.append(["---"] * len(rows[0]))
    for name, results in runs.items():
        first = next(other for other in runs if _tasks(runs[other]) == _tasks(results))
        pairs = np.array([*zip(results["scores"], runs[first]["scores"], strict=False)])
        change = interval(pairs[:, 0] - pairs[:, 1])
        rows.append(
            [
                name,
                _task_name(results),
                results["flags"]["method"],
                str(results["steps_taken"]),
                str(len(results["scores"])),
                results["metric"],
                f"{results['mean']:.4g} ± {results['ci95']:.2g}",
                f"{figure:.4g}" if (figure := published.figure(results)) else "",
                "" if first == name else f"{change[0]:+.3g} ± {change[1]:.2g} from {first}",
            ]
        )
    cells = [[cell.replace("|", r"\|").replace("<", r"\<") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def main(argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    flags.DEFINE_string("out", "runs/report", "The folder for the table and the figures.", values)
    flags.DEFINE_integer(
        "tasks", 50, "Test tasks for the curvature figures; 0 for none.", 0, 10_000, values
    )
    paths = [Path(path) for path in cli.parse(values, argv, __doc__, positional=True)]
    if not paths:
        raise ValueError("name at least one workdir")
    paths = [path.parent if path.name == "results.json" else path for path in paths]
    short = len({path.name for path in paths}) == len(paths)
    folders = {path.name if short and path.name else str(path): path for path in paths}
    runs, out = {name: read(path) for name, path in folders.items()}, Path(values.out)
    print(text := table(runs), flush=True)
    out.mkdir(parents=True, exist_ok=True)
    (out / "table.md").write_text(text + "\n", "utf-8")
    plots.adaptation_curves(out / "adaptation.png", runs)
    drawn = ["adaptation.png"]
    for number, (name, results) in enumerate(runs.items(), 1):
        if values.tasks and results["kind"] != "rl" and folders[name].is_dir():
            from camml_experiments import curvature_figures

            picture = out / f"curvature-{number}-{Path(name).name}.png"
            try:
                drawn += [picture.name] * curvature_figures.draw(
                    folders[name], results, values.tasks, picture
                )
            except FileNotFoundError as error:
                _log.warning("No curvature figures for %s: %s", name, error)
    print(f"In {out}: table.md, {', '.join(drawn)}")


run = cli.binary(main)
