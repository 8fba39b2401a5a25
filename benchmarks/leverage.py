"""Measures how far `rebase` is from a bias in trained runs, on their validation tasks.

    python -m benchmarks.leverage WORKDIR...

A figure is the norm of what the best bias leaves unexplained of a layer's outputs, over the norm of
those outputs about their mean. It is for the queries of 20 tasks, after adapting.
"""

import sys

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import camml_jax
from benchmarks import timing
from camml_jax import nn
from camml_jax.runs.evaluation import held_out

TASKS = 20


def departure(before, after):
    before, after = (x.reshape(-1, x.shape[-1]) for x in (before, after))
    before, after = before - before.mean(0), after - after.mean(0)
    return jnp.linalg.norm(after - before) / jnp.linalg.norm(after)


def by_layer(run, task):
    found = []

    def listen(call, args, kwargs, context):
        result = call(*args, **kwargs)
        if isinstance(context.module, nn.Rebase) and context.method_name == "__call__":
            found.append(departure(args[0], result[0]))
        return result

    adapted = run.recipe.learner.adapt(run.params, task.support, run.plan.method.eval_steps)
    with flax.linen.intercept_methods(listen):
        run.recipe.predict(adapted, task.support, task.query.inputs)
    return jnp.array(found)


def row(workdir):
    run = camml_jax.load(workdir)
    episodes = run.plan.problem.read().episodes["val"]
    tasks = jax.vmap(episodes.draw)(held_out(episodes, "val", 0, TASKS))
    shares = np.mean(lax.map(lambda task: by_layer(run, task), tasks), 0)
    layers = " ".join(f"{100 * share:.1f}" for share in shares)
    return {"run": workdir, "validation": run.results["validation"], "% by layer": layers}


if __name__ == "__main__":
    timing.table([row(workdir) for workdir in sys.argv[1:]])
