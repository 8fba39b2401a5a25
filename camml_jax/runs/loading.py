"""Reopens a stored run, and imports the code that it names only when asked to."""

import os
from pathlib import Path
from typing import Any

from camml_jax.runs import checkpoints, options, records, training
from camml_jax.runs.plan import Plan
from camml_jax.runs.problem import Problem
from camml_jax.runs.trained import Trained
from camml_jax.runs.trust import problem_class, refuse_code


def load(
    workdir: str | os.PathLike,
    *,
    trust_code: bool = False,
    problem: Problem | None = None,
    **code: Any,
) -> Trained:
    """Returns the learner that was trained in a folder, ready to adapt.

    A run with a problem, a rule, a backbone or an environment of someone's own names their code.
    Importing code runs it, so either pass those parts, or say that you trust the folder.

    Args:
        workdir: The folder of a run, from `fit` or from a binary.
        trust_code: Import whatever `MODULE:NAME` the run names.
        problem: The run's own problem, if it is not a built-in one.
        **code: The run's own `rule`, `backbone` or `env`, as a function or its `MODULE:FUNCTION`.

    Returns:
        The parameters that did best on validation tasks, with their learner.

    Raises:
        ValueError: The run names code that was neither passed nor trusted.
    """
    path = Path(workdir).expanduser()
    if not (checkpoint := checkpoints.restore(path)):
        raise FileNotFoundError(f"{path} holds no checkpoint")
    notes = checkpoint.notes
    if notes["kind"] == "pretraining":  # it opens as the classifier by prototypes that it validated
        notes = notes | {"kind": "classify", "shape": notes["shape"][:-1]}
    kind = type(problem) if problem else problem_class(notes["kind"], trust_code)
    if problem:
        fields = {name: getattr(problem, name) for name in options.declared(problem)}
        code |= {name: value for name, value in fields.items() if value is not options.DEFAULT}
    if not trust_code:
        refuse_code(kind, notes["settings"], passed=code)
    plan = Plan.stored(kind, notes["settings"] | code)
    recipe = plan.problem.recipe(plan, notes["shape"])
    params = checkpoint.fill(training.template(recipe).params, "best")
    results = path / "results.json"
    found = records.read_results(results) if results.exists() else {}
    return Trained(plan, notes["shape"], recipe, params, found)
