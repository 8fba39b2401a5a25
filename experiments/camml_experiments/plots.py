"""Draws figures into a folder, and the curves that every run has."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from camml_jax.runs.workdir import Folder

_STYLE: Any = {
    "text.parse_math": False,  # labels hold users' names, in which a dollar is not mathematics
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": "small",
    "pdf.fonttype": 42,  # publishers refuse the default Type 3 fonts
    "savefig.dpi": 150,
}


@dataclasses.dataclass
class Canvas:
    """A claimed folder, the format of its figures, and the names of those drawn so far."""

    folder: Folder
    suffix: str = "png"
    drawn: list[str] = dataclasses.field(default_factory=list)

    def write(self, name: str, save: Callable[[Path], object]) -> None:
        self.drawn.append(self.folder.write(name, save).name)

    @contextlib.contextmanager
    def panels(
        self,
        stem: str,
        rows: int = 1,
        columns: int = 1,
        size: tuple[float, float] = (4, 3),
        **options: Any,
    ) -> Iterator[Any]:
        """Yields a `[rows, columns]` array of axes, then saves the figure."""
        import matplotlib
        from matplotlib.figure import Figure

        with matplotlib.rc_context(_STYLE):
            figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
            yield figure.subplots(rows, columns, squeeze=False, **options)
            self.write(f"{stem}.{self.suffix}", figure.savefig)


def label_edges(grid: Any, x: str, y: str) -> None:
    for axes in grid[-1]:
        axes.set_xlabel(x)
    for axes in grid[:, 0]:
        axes.set_ylabel(y)


def key_above(grid: Any) -> None:
    """Puts the first panel's key above them all, where it hides nothing."""
    handles, labels = grid[0, 0].get_legend_handles_labels()
    grid[0, 0].figure.legend(handles, labels, loc="outside upper center", ncols=len(labels))


def count_along_x(axes: Any) -> None:
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)


def _log_if_wide(axes: Any, values: Any) -> None:
    """Uses a logarithmic axis for positive values that span enough to put numbers on one."""
    if np.size(values) and np.min(values) > 0 and np.max(values) > 5 * np.min(values):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "25" else "")


def learning_curve(canvas: Canvas, rows: Sequence[Mapping[str, float]], metric: str) -> None:
    labels = {"loss": "training loss", "validation": f"validation {metric}"}
    with canvas.panels("learning_curve", 1, 2) as grid:
        for axes, (name, label) in zip(grid.flat, labels.items(), strict=True):
            steps = [row["step"] for row in rows if name in row]
            values = [row[name] for row in rows if name in row]
            axes.plot(steps, values, marker="." if len(steps) < 50 else None)
            axes.set(xlabel="meta-updates", ylabel=label)
            count_along_x(axes)
            _log_if_wide(axes, values)


def adaptation_curves(canvas: Canvas, runs: Mapping[str, Mapping[str, Any]]) -> None:
    """Draws results against the inner step, with a panel for each metric."""
    metrics = list(dict.fromkeys(run["metric"] for run in runs.values()))
    with canvas.panels("adaptation", 1, len(metrics), size=(5, 3.5)) as grid:
        for axes, metric in zip(grid.flat, metrics, strict=True):
            own = {name: run for name, run in runs.items() if run["metric"] == metric}
            style = {"marker": ".", "capsize": 2}
            lines = [
                axes.errorbar(range(len(r["by_step"])), r["by_step"], r["ci95_by_step"], **style)
                for r in own.values()
            ]
            axes.set(xlabel="inner steps", ylabel=f"test {metric}, with its 95% interval")
            axes.legend(lines, list(own))
            count_along_x(axes)
            if metric != "accuracy":
                _log_if_wide(axes, np.concatenate([run["by_step"] for run in own.values()]))
