"""Plans and learners from flat settings, as flags give them."""

from camml_jax import Plan
from camml_jax.runs.plan import parts

ONE_TO_ONE = {"inputs": "float32[1]", "targets": "float32[1]"}


def plan(problem, **settings):
    return Plan.of(*parts(problem, settings))


def recipe(problem, shape=(), **settings):
    planned = plan(problem, **settings)
    return planned.problem.recipe(planned, shape)
