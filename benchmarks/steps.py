"""Our meta-steps on random data, compiled as the binaries compile them."""

import time

import jax
import numpy as np
from jax import lax
from scipy import sparse

from benchmarks import timing
from camml_jax import Plan, Supervised
from camml_jax.problems import Classify, Complete, Graph, Reinforcement, Sinusoid
from camml_jax.runs import runtime
from camml_jax.runs.plan import parts
from camml_jax.tasks import ClassSampler, ImageEpisodes, PixelEpisodes


def like_pytorch(**changes):
    """The papers' classifier, with the loss on the final step only."""
    settings = {"head": "per_class", "transductive": True, "inner_steps": 5, "meta_batch": 1}
    return planned(Classify, **settings | changes)


def random_graph(nodes, edges, width):
    """Has 20 features a node and 7 classes, as Cora does."""
    from camml_jax.data import graphs

    rng = np.random.default_rng(0)
    entries = np.arange(nodes).repeat(20), rng.integers(width, size=20 * nodes)
    features = sparse.csr_array((np.ones(20 * nodes), entries), shape=(nodes, width))
    adjacency = graphs.undirected(*rng.integers(nodes, size=(2, edges)), nodes)
    return graphs.Graph(adjacency, features, np.arange(nodes) % 7, list("abcdefg"))


def planned(problem, **settings):
    """A plan from flat settings, as the binaries' flags give them."""
    return Plan.of(*parts(problem, settings))


def recipe(plan, shape):
    """`shape` is an image's or a node's, or the numbers of inputs and outputs of a regression."""
    if isinstance(plan.problem, Supervised):
        shape = {"inputs": f"float32[{shape[0]}]", "targets": f"float32[{shape[1]}]"}
    return plan.problem.recipe(plan, shape)


def episodes(plan, shape, items=1600):
    """`items` counts the images, or a graph's edges."""
    problem = plan.problem
    if isinstance(problem, Sinusoid | Reinforcement):
        return problem.read().episodes["train"]
    if isinstance(problem, Graph):
        graph = random_graph(items // 2, items, *shape)
        sizes = {"ways": problem.ways, "shots": problem.shots, "queries": problem.queries}
        sampler = ClassSampler.create(graph.labels, graph.names, "train", **sizes)
        return problem.neighbourhoods(graph)(sampler)
    side = problem.image_size if isinstance(problem, Complete) else shape[0]
    images = np.random.default_rng(0).integers(256, size=(items, side, side, 3), dtype=np.uint8)
    if isinstance(problem, Complete):
        return PixelEpisodes.of(images, items, side, problem.shots, problem.queries)
    sizes = {"ways": problem.ways, "shots": problem.shots, "queries": problem.queries}
    return ImageEpisodes.of(
        images, ClassSampler.create(np.arange(items) % 50, range(50), "train", **sizes)
    )


class Step:
    """Runs `repeats` updates a call, sampling included."""

    def __init__(self, plan, shape, repeats=1, source=None):
        self.recipe, self.repeats = recipe(plan, shape), repeats
        self.source = source or episodes(plan, shape)
        self.keys = jax.random.split(jax.random.key(0), repeats * plan.schedule.meta_batch)
        self.state = jax.jit(self.recipe.init)(self.keys[0])
        self.updates = jax.jit(self._updates)
        began = time.perf_counter()
        self.run = runtime.compiled(self.updates.lower(*self.arguments()))
        self.compile_seconds = time.perf_counter() - began

    def _updates(self, state, source, staged):
        staged = jax.tree.map(lambda x: x.reshape(self.repeats, -1, *x.shape[1:]), staged)
        step = self.recipe.learner.meta_step
        return lax.scan(lambda now, own: step(now, jax.vmap(source.draw)(own)), state, staged)

    def arguments(self):
        return self.state, self.source, self.source.stage(self.keys)

    def __call__(self):
        return self.run(*self.arguments())

    def seconds(self, budget=2.0):
        return timing.seconds(self, budget=budget) / self.repeats
