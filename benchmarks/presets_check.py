"""Takes two real updates with every preset of `camml-classify`, on a narrow network.

Presets that then differ only in their data or length share a row. Operations run one by one, so
that presets share their compiled code.
"""

import collections

import jax
import numpy as np

from benchmarks import steps, timing
from camml_experiments import presets
from camml_jax.problems import Classify

SHAPE = 16, 16, 3
NARROW = {"width": 32, "queries": 2, "inner_steps": 2, "meta_batch": 1, "data": "", "steps": 10}


def update_twice(settings):
    recipe, key = steps.recipe(settings, SHAPE), jax.random.key(0)
    tasks, start = steps.episodes(settings, SHAPE).sample(key[None]), recipe.init(key)
    with jax.disable_jit():
        state, first = recipe.learner.meta_step(start, tasks)
        state, second = recipe.learner.meta_step(state, tasks)
    moved = jax.tree.map(lambda a, b: (a != b).any(), start.params.model, state.params.model)
    return {
        "loss": float(first["loss"]),
        "then": float(second["loss"]),
        "share of arrays moved": np.mean(jax.tree.leaves(moved)),
        "skipped": int(state.skipped),
    }


def main():
    names = collections.defaultdict(list)
    for name, preset in presets.CLASSIFY.items():
        names[steps.planned(Classify, **preset | NARROW)].append(name)
    rows = [{"presets": " ".join(own)} | update_twice(settings) for settings, own in names.items()]
    timing.table(rows)
    if any(row["skipped"] or row["then"] == row["loss"] for row in rows):
        raise SystemExit("a preset did not train")


if __name__ == "__main__":
    main()
