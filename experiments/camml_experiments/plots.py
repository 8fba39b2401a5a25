"""The pictures that a single run leaves in its workdir."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from camml_experiments.workdir import read_metrics


@contextlib.contextmanager
def panels(
    path: Path, rows: int = 1, columns: int = 1, size: tuple[float, float] = (4, 3), **options: Any
) -> Iterator[Any]:
    """Yields a `[rows, columns]` array of axes, then saves the figure."""
    import matplotlib
    from matplotlib.figure import Figure

    # Labels hold users' names, in which a dollar sign is not mathematics.
    with matplotlib.rc_context({"text.parse_math": False, "axes.formatter.use_mathtext": False}):
        figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
        yield figure.subplots(rows, columns, squeeze=False, **options)
        figure.savefig(path, dpi=110)


def log_scale(axes: Any) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "25" else "")


def learning_curve(workdir: Path, metric: str) -> None:
    rows = read_metrics(workdir)
    with panels(workdir / "learning_curve.png", 1, 2) as grid:
        for axes, name in zip(grid.flat, ("loss", "validation"), strict=True):
            points = np.array([(row["step"], row[name]) for row in rows if name in row]).reshape(
                -1, 2
            )
            axes.plot(*points.T, marker="." if len(points) < 50 else None)
            axes.set(
                xlabel="meta-updates",
                ylabel="training loss" if name == "loss" else f"validation {metric}",
            )
            if metric == "mse" and len(points):
                log_scale(axes)


def sinusoid_fits(path: Path, tasks: Any, before: np.ndarray, after: np.ndarray) -> None:
    with panels(path, 2, len(after) // 2, size=(3.2, 2.4), sharex=True) as grid:
        for i, axes in enumerate(grid.flat):
            x = tasks.query.inputs[i]
            axes.plot(x, tasks.query.targets[i], color="black", linewidth=1, label="truth")
            axes.plot(x, before[i], color="grey", linestyle=":", label="before the steps")
            axes.plot(x, after[i], color="tab:red", label="adapted")
            axes.plot(tasks.support.inputs[i], tasks.support.targets[i], "ko", label="support")
        grid[0, 0].legend(fontsize="small")


def completions(path: Path, tasks: Any, predictions: np.ndarray, side: int) -> None:
    with panels(
        path, 3, len(predictions), size=(1.4, 1.4), subplot_kw={"xticks": [], "yticks": []}
    ) as grid:
        for i, column in enumerate(grid.T):
            given = np.full((side, side, 3), 0.5)
            given[*np.rint(tasks.support.inputs[i] * side).astype(int).T] = tasks.support.targets[i]
            for axes, image in zip(
                column, (given, predictions[i], tasks.query.targets[i]), strict=True
            ):
                axes.imshow(np.clip(image, 0, 1).reshape(side, side, 3))
        for axes, label in zip(grid[:, 0], ("support", "completion", "truth"), strict=True):
            axes.set_ylabel(label)


def adaptation_curves(path: Path, runs: Mapping[str, Mapping[str, Any]]) -> None:
    """Draws results against the inner step, with a panel for each metric."""
    metrics = list(dict.fromkeys(run["metric"] for run in runs.values()))
    with panels(path, 1, len(metrics), size=(5, 3.5)) as grid:
        for axes, metric in zip(grid.flat, metrics, strict=True):
            for name, run in runs.items():
                if run["metric"] == metric:
                    axes.errorbar(
                        range(len(run["by_step"])), run["by_step"], run["ci95_by_step"], label=name
                    )
            axes.set(xlabel="inner steps", ylabel=f"test {metric}")
            axes.xaxis.get_major_locator().set_params(integer=True)
            axes.legend(fontsize="small")
            if metric == "mse":
                log_scale(axes)


def navigation_paths(path: Path, goals: np.ndarray, before: Any, after: Any) -> None:
    same_view = {"sharex": True, "sharey": True, "subplot_kw": {"aspect": "equal"}}
    with panels(path, 1, len(goals), size=(3, 3), **same_view) as grid:
        for i, axes in enumerate(grid.flat):
            for rollouts, colour, label in (
                (before, "grey", "before"),
                (after, "tab:red", "adapted"),
            ):
                points = np.where(
                    rollouts.weights[i, ..., None] > 0, rollouts.observations[i], np.nan
                )
                axes.plot(points[..., 0], points[..., 1], color=colour, linewidth=0.8)[0].set_label(
                    label
                )
            axes.plot(*goals[i], "k*", markersize=12, label="goal")
        grid[0, 0].legend(fontsize="small")
