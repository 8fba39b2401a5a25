"""Scores a grid of sinusoid settings on validation tasks, compiling once for all its points.

    python -m benchmarks.tune_sinusoid --method=maml -- inner_rate=0.005,0.01 outer_rate=1e-3,3e-3

Flags before `--` are those of camml-sinusoid. The grid may hold only rates and scales.
"""

import dataclasses
import itertools
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import steps, timing
from camml_experiments import presets
from camml_experiments.request import from_flags
from camml_jax.problems import Sinusoid
from camml_jax.runs.evaluation import held_out
from camml_jax.tasks.episodes import task_keys

STRETCH = 1000


def main(flags, grid):
    request = from_flags(Sinusoid, presets.SINUSOID, flags, __doc__)
    plan = steps.planned(Sinusoid, **request.launches[0].settings)
    settings, episodes = types.SimpleNamespace(**plan.settings), plan.problem.read().episodes
    axes = {name: values.split(",") for name, values in (axis.split("=") for axis in grid)}
    points = dict(
        zip(axes, np.array([*itertools.product(*axes.values())], np.float32).T, strict=True)
    )
    init_key, task_key = jax.random.split(jax.random.key(settings.seed))

    def over_grid(function):
        def at(point, state, data):
            return function(steps.recipe(plan.replace(**point), (1, 1)), state, data)

        return jax.jit(
            lambda states, data, **more: lax.map(
                lambda pair: at(pair[0] | more, pair[1], data), (points, states)
            )
        )

    states = over_grid(lambda recipe, _, key: recipe.init(key))(None, init_key)
    train = over_grid(
        lambda recipe, state, tasks: lax.scan(recipe.learner.meta_step, state, tasks)[0]
    )
    for start in range(0, settings.steps, STRETCH):
        numbers = start * settings.meta_batch + np.arange(STRETCH * settings.meta_batch)
        tasks = episodes["train"].sample(task_keys(task_key, numbers))
        states = train(states, jax.tree.map(lambda x: x.reshape(STRETCH, -1, *x.shape[1:]), tasks))
    score = over_grid(
        lambda recipe, state, tasks: dataclasses.replace(recipe.learner, chunk=100).evaluate(
            state.params, tasks, settings.eval_inner_steps, every_step=False
        )
    )
    tasks, rows = held_out(episodes["val"], "val", 0, 2000), []
    # This setting acts only at test time, so one training serves all its values.
    for scale in (
        (1.0, 0.5, 0.25, 0.1) if settings.eval_inner_steps > settings.inner_steps else (1.0,)
    ):
        scores = score(states, tasks, extra_step_scale=scale)
        rows += [
            {name: float(values[i]) for name, values in points.items()}
            | {"extra_step_scale": scale, "median": float(jnp.median(scores["mse"][i]))}
            | {name: float(x[i].mean()) for name, x in scores.items() if name != "loss"}
            for i in range(len(states.step))
        ]
    print(*flags[1:])
    timing.table(sorted(rows, key=lambda row: np.nan_to_num(row["mse"], nan=np.inf)))


if __name__ == "__main__":
    cut = sys.argv.index("--")
    main(sys.argv[:cut], sys.argv[cut + 1 :])
