"""Example: camml-report runs/caml runs/maml --figures=pdf

Compares finished runs in a table, with 95% intervals and the published figures. Runs that differ
only in their seeds share a row, whose interval includes the spread between them. A row that has the
same test tasks as an earlier one is also compared with it, task by task. The command draws the
adaptation curves and, for each run that adapts its curvature, what the curvature does.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from camml_experiments import cli, plots, pooling, published
from camml_experiments.pooling import Results
from camml_jax.runs import records, workdir
from camml_jax.runs.scores import difference

_log = logging.getLogger(__name__)
_COLUMNS = (
    "run", "task", "method", "updates", "seeds", "tasks", "metric", "mean", "baseline", "published",
    "paired difference",
)  # fmt: skip


def read(path: Path) -> dict[str, Any]:
    """Reads a workdir's results, or a results file."""
    return records.read_results(path / "results.json" if path.is_dir() else path)


def _task_name(results: Results) -> str:
    settings = results["flags"]
    if "env" in results:
        return f"{results['env']} ({results['backend']})"
    words = [published.data_name(settings.get("data")) or results["kind"].rpartition(":")[2]]
    words += [f"{settings[name]}-{name[:-1]}" for name in ("ways", "shots") if name in settings]
    if settings.get("ordered"):
        words.append("ordered")
    if "normalisation" in results:
        words.append(results["normalisation"])
    return " ".join(words)


def _rows(runs: Mapping[str, Results]) -> dict[str, list[Results]]:
    """Names each group of seeds by what their runs' names share."""
    rows: dict[str, list[Results]] = {}
    for group in pooling.groups(runs):
        first = next(iter(group))
        stem = re.sub(r"[-_/]*(seed)?[-_]*\d+$", "", first)
        is_shared = len(group) > 1 and all(name.startswith(stem) for name in group)
        name = stem if is_shared and stem and stem not in (*runs, *rows) else first
        rows[name] = list(group.values())
    return rows


def _paired(name: str, rows: Mapping[str, list[Results]]) -> str:
    own = rows[name]
    if not (tasks := pooling.tasks(own[0])):
        return "tasks unknown: test again with --eval_only"
    first = next(other for other, seeds in rows.items() if pooling.tasks(seeds[0]) == tasks)
    if first == name:
        return ""
    count = min(len(results["scores"]) for results in (*own, *rows[first]))
    mean, ci95 = difference(pooling.scores(own, count), pooling.scores(rows[first], count))
    caveat = " (one seed)" if min(len(own), len(rows[first])) == 1 else ""
    return f"{mean:+.3g} ± {ci95:.2g} from {first}{caveat}"


def table(runs: Mapping[str, Results]) -> str:
    """Returns a Markdown table of results, given by their runs' names."""
    rows, cells = _rows(runs), [list(_COLUMNS), ["---"] * len(_COLUMNS)]
    for name, seeds in rows.items():
        results = pooling.pooled(seeds)
        baseline, figure = results.get("baseline"), published.figure(results)
        row = [
            name,
            _task_name(results),
            pooling.method_name(results),
            str(results["steps_taken"]),
            str(len(seeds)),
            str(len(results["scores"])),
            results["metric"],
            f"{results['mean']:.4g} ± {results['ci95']:.2g}",
            f"{baseline['mean']:.4g} ({baseline['name']})" if baseline else "",
            f"{figure:.4g}" if figure else "",
            _paired(name, rows),
        ]
        cells.append([_as_text(cell) for cell in row])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def _as_text(cell: str) -> str:
    """Keeps a name from breaking the table, or from becoming HTML or a link."""
    return " ".join(cell.split()).translate({ord(sign): f"\\{sign}" for sign in "\\|<["})


def _named(arguments: Sequence[str]) -> dict[str, Path]:
    """Names each run by its folder. A folder of several seeds stands for them all."""
    paths = [Path(argument).expanduser() for argument in arguments]
    paths = [path.parent if path.name == "results.json" else path for path in paths]
    are_distinct = len({path.name for path in paths}) == len(paths)
    named: dict[str, Path] = {}
    for path in paths:
        name = path.name if are_distinct and path.name else str(path)
        seeds = sorted(seed.parent for seed in path.glob("seed-*/results.json"))
        named |= {f"{name}/{seed.name}": seed for seed in seeds} or {name: path}
    return named


def _earlier_report(out: Path) -> list[str]:
    """Format 1 kept no list of its files, and its reports are known by their table's header."""
    text = (out / "table.md").read_bytes() if (out / "table.md").is_file() else b""
    header = [cell.strip() for cell in text.partition(b"\n")[0].split(b"|")]
    if header[1:3] != [b"run", b"task"] or b"paired difference" not in header:
        return []
    return ["table.md", "adaptation.png", *(path.name for path in out.glob("curvature-*.png"))]


def main(argv: Sequence[str]) -> None:
    """Runs `camml-report` on a command line, whose first word is the program's name."""
    values = flags.FlagValues()
    flags.DEFINE_string("out", "runs/report", "The folder for the table and the figures.", values)
    flags.DEFINE_integer(
        "tasks", 50, "Test tasks for the curvature figures; 0 for none.", 0, 10_000, values
    )
    flags.DEFINE_enum("figures", "png", ["png", "svg", "pdf"], "The figures' format.", values)
    flags.DEFINE_boolean(
        "trust_code", False, "Import the code that runs name, to draw them.", values
    )
    folders = _named(cli.parse(values, argv, __doc__, positional=True))
    if not folders:
        raise ValueError("name at least one workdir")
    runs, out = {name: read(path) for name, path in folders.items()}, Path(values.out).expanduser()
    text = table(runs)
    print(text, flush=True)
    with workdir.claimed(out, adopt=_earlier_report(out)) as folder:
        written = folder.write("table.md", lambda path: path.write_text(text + "\n", "utf-8"))
        canvas = plots.Canvas(folder, values.figures)
        plots.adaptation_curves(canvas, {n: pooling.pooled(s) for n, s in _rows(runs).items()})
        for number, group in enumerate(pooling.groups(runs) if values.tasks else [], 1):
            from camml_experiments import curvature_figures

            name = next(iter(group))
            try:
                run = curvature_figures.reopened(folders[name], runs[name], values.trust_code)
            except (OSError, ValueError) as error:
                _log.warning("No curvature figures for %s: %s", name, error)
                continue
            if run:
                stem = f"curvature-{number}-{Path(name).name}"
                curvature_figures.draw(run, values.tasks, canvas, stem)
    print(f"In {out}: {', '.join([written.name, *canvas.drawn])}")


run = cli.binary(main)
