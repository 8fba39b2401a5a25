"""The experiment of `camml-rl`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import struct
from jax import Array

from camml_experiments import plots
from camml_experiments.evaluation import held_out_keys
from camml_experiments.experiment import Experiment
from camml_experiments.request import Request
from camml_jax import meta, rl
from camml_jax.rl import families
from camml_jax.runs import policies
from camml_jax.runs.methods import Recipe
from camml_jax.tasks.episodes import Episodes


class PolicyTasks(Episodes):
    sample_task: Callable = struct.field(pytree_node=False)

    def plan(self, key: Array) -> rl.PolicyTask:
        task_key, rollout_key = jax.random.split(key)
        return rl.PolicyTask(self.sample_task(task_key), rollout_key)


def experiment(request: Request) -> Experiment:
    settings = request.settings
    family = rl.family(settings.env, settings.backend)
    episodes, is_point = PolicyTasks(family.sample), isinstance(family.env, families.Point)

    def draw(recipe: Recipe, params: meta.MetaParams) -> None:
        def episode(at: Any, task: rl.PolicyTask) -> Any:
            policy = functools.partial(recipe.learner.act, at)
            return rl.simulate(
                family, policy, task.task, task.key, 3 if is_point else 1, settings.horizon
            )

        def show(task: rl.PolicyTask) -> Any:
            after = episode(recipe.learner.adapt(params, task, settings.eval_steps), task)
            return (episode(params.model, task)[0], after[0]) if is_point else after[1]

        tasks = episodes.sample(held_out_keys("test", 0, 4 if is_point else 1))
        if is_point:
            paths = jax.device_get(jax.jit(jax.vmap(show))(tasks))
            plots.navigation_paths(
                request.workdir / "paths.png", jax.device_get(tasks.task), *paths
            )
        elif hasattr(family.env, "sys"):
            physics = jax.tree.map(
                lambda x: x[0, :, 0], jax.device_get(jax.jit(jax.vmap(show))(tasks))
            )
            (request.workdir / "robot.html").write_text(families.page(family.env, physics), "utf-8")

    notes = {"env": settings.env, "backend": family.env.backend}
    return Experiment(
        dict.fromkeys(("train", "val", "test"), episodes), (), policies.build, notes, draw=draw
    )
