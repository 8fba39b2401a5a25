"""Decides which runs are seeds of one method, and which were tested on the same tasks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from camml_jax.runs.scores import interval

Results = Mapping[str, Any]

# Flags that leave both the trained parameters and the test's tasks alone.
_INCIDENTAL = (
    "seed", "preset", "data", "eval_tasks", "chunk", "remat", "implementation", "pretrain_dir",
    "save_seconds",
)  # fmt: skip
# Before results identified their tasks, these flags did, for the problems that read no files.
_FORMAT_1_TASKS = "shots", "env", "backend", "rollouts", "horizon"
_OF_ONE_SEED = "validation", "best_step", "median", "p99", "loss", "past_antipode"


def method_name(results: Results) -> str:
    flags = results["flags"]
    return f"{flags['method']} + {flags['rule']}" if flags.get("rule") else flags["method"]


def tasks(results: Results) -> Any:
    """Identifies a run's test tasks, or returns `None` if they cannot be known."""
    if "test_tasks" in results:
        return results["metric"], results["test_tasks"]
    flags = results["flags"]
    return None if "data" in flags else (results["kind"], *map(flags.get, _FORMAT_1_TASKS))


def _recipe(results: Results) -> tuple:
    flags = {name: x for name, x in results["flags"].items() if name not in _INCIDENTAL}
    trained_on = results.get("fingerprints", {}).get("train")
    return results["kind"], tasks(results), trained_on, results["steps_taken"], flags


def groups(runs: Mapping[str, Results]) -> list[dict[str, Results]]:
    """Gathers the runs that differ only in their seeds, in the order of their first appearance."""
    found: list[dict[str, Results]] = []
    for name, results in runs.items():
        for group in found:
            seeds = {other["flags"]["seed"] for other in group.values()}
            is_alike = _recipe(next(iter(group.values()))) == _recipe(results)
            if is_alike and tasks(results) and results["flags"]["seed"] not in seeds:
                group[name] = results
                break
        else:
            found.append({name: results})
    return found


def scores(seeds: Sequence[Results], count: int | None = None) -> np.ndarray:
    """Returns `[seeds, tasks]`. A longer test begins with the tasks of a shorter one."""
    count = count or min(len(results["scores"]) for results in seeds)
    return np.array([results["scores"][:count] for results in seeds])


def pooled(seeds: Sequence[Results]) -> dict[str, Any]:
    """Returns results over several seeds, whose intervals include the spread between them."""
    first: dict[str, Any] = dict(seeds[0], seeds=[results["flags"]["seed"] for results in seeds])
    if len(seeds) == 1:
        return first
    mean, ci95 = interval(scores(seeds))
    by_step = np.array([results["by_step"] for results in seeds])
    # Each step's scores are stored only as a mean and an interval, so the two spreads add roughly.
    over_tasks = np.mean([results["ci95_by_step"] for results in seeds], axis=0)
    over_seeds = [interval(column)[1] for column in by_step.T]
    return {name: x for name, x in first.items() if name not in _OF_ONE_SEED} | {
        "mean": mean,
        "ci95": ci95,
        "mean_by_seed": scores(seeds).mean(1).tolist(),
        "by_step": by_step.mean(0).tolist(),
        "ci95_by_step": [*np.hypot(over_tasks, over_seeds)[:-1].tolist(), ci95],
        "flags": first["flags"] | {"seed": None},
        "scores": scores(seeds).mean(0).tolist(),
    }
