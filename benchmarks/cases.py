"""What `benchmarks.features` times. Each case returns a `Timed`, in a process of its own."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from PIL import Image

from benchmarks import floors, operations, steps, timing
from camml_jax import Trained, problems
from camml_jax.runs.trust import problem_class

SMALL, LARGE = (32, 32, 3), (84, 84, 3)
KEY = jax.random.key(0)


class Timed(NamedTuple):
    run: Callable
    operations: float = 0
    traffic: float = 0  # bytes that must be read or written
    peer: Callable | None = None  # makes a function that does one repeat's work
    repeats: int = 1  # units of work in a call
    compile_seconds: float = 0
    notes: dict | None = None


def meta_step(kind, shape, repeats=1, peer=False, items=1600, **changes):
    make = (
        steps.like_pytorch
        if kind == "classify"
        else partial(steps.planned, problem_class(kind, False))
    )
    chosen = make(multi_step_loss=False, **changes)
    step = steps.Step(chosen, shape, repeats, steps.episodes(chosen, shape, items))

    def pytorch():
        from benchmarks import torch_policy, torch_steps

        if kind == "rl":
            return torch_policy.meta_step(chosen)
        return torch_steps.meta_step(chosen, shape)

    draw = jax.jit(lambda source, staged: jax.vmap(source.draw)(staged))
    sampling = timing.seconds(lambda: draw(*step.arguments()[1:]), budget=0.1)
    return Timed(
        step,
        floors.operations(step.updates, *step.arguments()),
        repeats * (2 * floors.size(step.state)) + floors.size(step.source.sample(step.keys)),
        pytorch if peer else None,
        repeats,
        step.compile_seconds,
        {
            "working MiB": step.run.memory_analysis().temp_size_in_bytes / 2**20,
            "sampling ms": 1e3 * sampling / repeats,
        },
    )


def geometry(name, rows, factors, dim, order, jit):
    arrays = operations.inputs(name, rows, factors, dim)
    function, args = operations.jax_orders(operations.ours(name), arrays)[order]
    run = partial(jax.jit(function) if jit else function, *jax.device_put(args))
    results = jax.tree.leaves(jax.eval_shape(function, *args))
    return Timed(
        run,
        traffic=floors.size(args) + sum(4 * result.size for result in results),
        peer=lambda: operations.torch_orders(operations.geoopt(name), arrays)[order],
    )


def rollouts(env, episodes, horizon):
    """The flat policy's episodes, beside Brax alone with random actions."""
    from camml_jax import rl

    recipe = steps.recipe(steps.planned(problems.Reinforcement, method="maml", env=env), ())
    family, params = recipe.learner.family, jax.jit(recipe.init)(KEY).params.model

    def ours(params, key):
        policy = partial(recipe.learner.act, params)
        return rl.simulate(family, policy, family.sample(key), key, episodes, horizon)[0]

    @jax.jit
    def bare(key):
        def step(state, actions):
            state = jax.vmap(family.env.step)(state, actions)
            return state, state.reward

        actions = jax.random.normal(key, (horizon, episodes, family.env.action_size)).clip(-1, 1)
        return lax.scan(step, jax.vmap(family.env.reset)(jax.random.split(key, episodes)), actions)

    return Timed(
        partial(jax.jit(ours), params, KEY),
        floors.operations(ours, params, KEY),
        peer=lambda: partial(bare, KEY),
    )


def prediction(ways, queries):
    """`camml_jax.load(...).classify`, with untrained parameters."""
    chosen, rng = steps.planned(problems.Classify), np.random.default_rng(0)
    recipe = steps.recipe(chosen, SMALL)
    run = Trained(chosen, SMALL, recipe, jax.jit(recipe.init)(KEY).params)
    images = rng.integers(256, size=(2 * ways + queries, *SMALL), dtype=np.uint8)
    support, rest, labels = images[: 2 * ways], images[2 * ways :], np.arange(2 * ways) % ways

    def arithmetic(support, rest):
        return run.adapt(support, np.eye(ways)[labels])(rest)

    return Timed(
        lambda: run.classify(support, list(map(str, labels)), rest),
        floors.operations(arithmetic, np.float32(support), np.float32(rest)),
    )


def photos(folder, count, side=32):
    """Writes noise as JPEG files in 20 class folders."""
    rng = np.random.default_rng(0)
    for i in range(count):
        (home := Path(folder) / f"class {i % 20}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(side, side, 3), dtype=np.uint8)).save(
            home / f"{i}.jpg"
        )
    return folder


def loading(count, side, cached):
    from camml_jax.data import cache, images

    folder = photos(cache.folder() / "photos", count, side)

    def load():
        if not cached:
            shutil.rmtree(cache.folder() / "images", ignore_errors=True)
        return [np.asarray(found.images) for found in images.load_classes(str(folder)).values()]

    return Timed(load, traffic=2 * count * min(side, 84) ** 2 * 3)


def _both(name, *args, **options):
    return {
        f"{name}, {method}": partial(meta_step, *args, method=method, **options)
        for method in ("maml", "caml")
    }


_HALVED = [
    ("conv4", "conv4", SMALL, 4, "maml"),
    ("conv4", "conv4", SMALL, 4, "caml"),
    ("conv4 84x84", "conv4", LARGE, 1, "maml"),
    ("resnet12", "resnet12", SMALL, 1, "caml"),
]
_TEN = partial(meta_step, "classify", SMALL, width=16, factors=4, inner_steps=2, queries=2)
CASES = {
    **_both("sinusoid", "sinusoid", (1, 1), 200, True),
    "sinusoid 3x70, 7 factors, 20 steps, caml": partial(
        meta_step, "sinusoid", (1, 1), 10, True, width=70, depth=3, factors=7, inner_steps=20
    ),
    **_both("conv4", "classify", SMALL, 4, True),
    **_both("conv4 84x84", "classify", LARGE, 1, True),
    "conv4 x39, 3 factors, 20-way, caml": partial(
        meta_step, "classify", SMALL, 1, True, width=39, factors=3, ways=20
    ),
    **{
        f"conv4 x128, {method}": partial(meta_step, "classify", SMALL, 2, width=128, method=method)
        for method in ("maml", "gap", "approx_gap")
    },
    "resnet12, caml": partial(meta_step, "classify", SMALL, 1, True, backbone="resnet12"),
    **{
        f"{name} bfloat16, {method}": partial(
            meta_step, "classify", shape, repeats, method=method, backbone=backbone, bfloat16=True
        )
        for name, backbone, shape, repeats, method in _HALVED
    },
    "completion, caml": partial(meta_step, "complete", (2, 3), 4, True, meta_batch=4, smooth=False),
    **{
        f"smooth completion of {shots} pixels, caml": partial(
            meta_step, "complete", (2, 3), 4, meta_batch=4, shots=shots
        )
        for shots in (10, 100)
    },
    **_both("graph of Cora's size", "graph", (1433,), 32, items=5278, backbone="gcn"),
    "graph of a million edges, caml": partial(
        meta_step, "graph", (1433,), 32, items=10**6, backbone="gcn"
    ),
    **_both("navigation", "rl", (), 4, True, inner_steps=1, inner_clip=0.0),
    "cheetah rollouts": partial(rollouts, "cheetah_direction", 100, 50),
    "growth: base": partial(_TEN, 8),
    "growth: 10x tasks": partial(_TEN, meta_batch=10),
    "growth: 10x shots and queries": partial(_TEN, shots=10, queries=20),
    "growth: 10x inner steps": partial(_TEN, inner_steps=20),
    "growth: 10x images": partial(_TEN, 8, items=16_000),
    **{
        f"{name}{['', ' gradient'][order]} {rows}x7x{dim}, {['eager', 'jit'][jit]}": partial(
            geometry, name, rows, 7, dim, order, jit
        )
        for name, rows, dim in [("rebase", 15, 3), ("rebase", 50_000, 13), ("dist", 15, 3)]
        for order, jit in [(0, False), (1, False), (1, True)]
    },
    "prediction, 12-way, 1000 images": partial(prediction, 12, 1000),
    "decoding 1000 photos of 300x300": partial(loading, 1000, 300, False),
    "decoding 40 photos of 3000x3000": partial(loading, 40, 3000, False),
    "loading 2000 images from the cache": partial(loading, 2000, 32, True),
    "loading 20000 images from the cache": partial(loading, 20_000, 32, True),
}
# Our own row that another's cost is stated against. It comes earlier in `CASES`.
BASELINES = {
    **{name: "growth: base" for name in CASES if name.startswith("growth: 10x")},
    **{f"conv4 x128, {method}": "conv4 x128, maml" for method in ("gap", "approx_gap")},
    **{f"{name} bfloat16, {method}": f"{name}, {method}" for name, *_, method in _HALVED},
    "conv4, caml": "conv4, maml",
    "conv4 84x84, caml": "conv4 84x84, maml",
    "graph of a million edges, caml": "graph of Cora's size, caml",
}
