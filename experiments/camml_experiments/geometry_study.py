"""Does adapted curvature follow a task's geometry? A study on generated trees, cycles and grids.

A task is one random graph. From the hop counts of a few pairs of nodes, the learner predicts those
of all pairs, as distances between nodes that a graph network places in one two-dimensional space.
CAML adapts that space's curvature, and is compared with the same learner at fixed curvatures.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flax.linen
import jax
import jax.numpy as jnp
import jraph
import numpy as np
from absl import flags
from jax import Array, lax
from scipy.sparse import csgraph

from camml_experiments import cli, plots
from camml_experiments.curvature_figures import curvatures
from camml_experiments.scores import interval
from camml_jax import geometry, meta, nn
from camml_jax.data.graphs import undirected
from camml_jax.runs import methods
from camml_jax.runs.settings import SinusoidSettings

FAMILIES = "tree", "cycle", "grid"
FIXED = -2.0, -1.0, 0.0, 0.5, 1.0, 2.0
_NODES, _EDGES, _SUPPORT, _QUERY, _BATCH = 36, 120, 40, 200, 6


def _edges(rng: np.random.Generator, family: str) -> np.ndarray:
    nodes = np.arange(_NODES)
    if family == "tree":  # each node hangs from one of the earlier half, so trees are bushy
        return np.stack([nodes[1:], rng.integers((nodes[1:] + 1) // 2)])
    if family == "cycle":
        return np.stack([nodes, np.roll(nodes, 1)])
    grid = nodes.reshape(rng.choice([3, 4, 6]), -1)
    return np.hstack([[g[:-1].ravel(), g[1:].ravel()] for g in (grid, grid.T)])


def make_task(rng: np.random.Generator, family: str) -> meta.Task:
    """Node features are the graph's classical scaling in the plane, turned at random."""
    adjacency = undirected(*_edges(rng, family), _NODES)  # type: ignore[call-arg]
    hops = csgraph.shortest_path(adjacency, unweighted=True)
    hops /= hops.mean()
    centre = np.eye(_NODES) - 1 / _NODES
    values, vectors = np.linalg.eigh(-0.5 * centre @ hops**2 @ centre)
    features = vectors[:, -2:] * np.sqrt(values[-2:]) @ np.linalg.qr(rng.normal(size=(2, 2)))[0]
    senders, receivers = (np.pad(ends, (0, _EDGES - len(ends))) for ends in adjacency.nonzero())
    real = np.float32(np.arange(_EDGES) < adjacency.nnz)
    graph = jraph.GraphsTuple(np.float32(features), real, receivers, senders, None, None, None)
    pairs = rng.permutation(np.transpose(np.triu_indices(_NODES, 1)))[: _SUPPORT + _QUERY]
    return meta.Task(
        *((graph, part, np.float32(hops[*part.T])) for part in np.split(pairs, [_SUPPORT]))
    )


def make_tasks(seed: int, count: int) -> meta.Task:
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda *xs: np.stack(xs), *(make_task(rng, FAMILIES[i % 3]) for i in range(count))
    )


class Embedder(flax.linen.Module):
    """Returns the distance of each pair, and the flat distance of its input features."""

    fixed: Any  # the output space's curvature, or None to learn it

    @flax.linen.compact
    def __call__(self, graph: jraph.GraphsTuple, pairs: Array) -> tuple[Array, Array]:
        hidden = nn.ManifoldGraphConv(32)(graph)[0].nodes
        hidden = flax.linen.relu(flax.linen.Dense(32)(jnp.hstack([hidden, graph.nodes])))
        moves = flax.linen.Dense(2, kernel_init=flax.linen.initializers.normal(0.01))(hidden)
        k = nn.Curvature(nn.Manifold(1))()[0] if self.fixed is None else self.fixed
        points = geometry.expmap0((graph.nodes + moves) / 2, k)
        flat = jnp.linalg.norm(graph.nodes[pairs[:, 0]] - graph.nodes[pairs[:, 1]], axis=-1)
        return geometry.dist(points[pairs[:, 0]], points[pairs[:, 1]], k), flat


def train_and_test(
    fixed: Any, rate: Any, steps: int, tasks: Sequence[meta.Task]
) -> dict[str, Array]:
    """Trains on `tasks[0]`. Returns each other set's errors, and the last one's curvatures."""
    model = Embedder(fixed)

    def objective(params: Any, data: tuple) -> tuple[Array, dict]:
        predicted, flat = model.apply(params, *data[:2])
        aux = {"features": jnp.stack([predicted, flat, data[2]], -1)}
        return jnp.square(predicted - data[2]).mean(), aux | (
            {"k": curvatures(params)[0, 0]} if fixed is None else {}
        )

    settings = SinusoidSettings(
        steps=steps, inner_steps=3, inner_clip=0, multi_step_loss=False, extra_step_scale=1
    )
    settings = dataclasses.replace(
        settings, method="caml" if fixed is None else "maml", inner_rate=rate, curvature_rate=1.0
    )
    learner = dataclasses.replace(methods.supervised(settings, objective), mesh=None)
    example, key = jax.tree.map(lambda x: x[0], tasks[0].support), jax.random.key(0)

    def update(state: meta.State, key: Array) -> tuple:
        chosen = jax.random.randint(key, (_BATCH,), 0, len(tasks[0].query[1]))
        return learner.meta_step(state, jax.tree.map(lambda x: x[chosen], tasks[0]))

    state = learner.init(key, model.init(key, *example[:2]), example)
    state, _ = lax.scan(update, state, jax.random.split(key, steps))
    held_out = jax.tree.map(lambda *xs: jnp.concatenate(xs), *tasks[1:])
    return {
        name: x[:, 0]
        for name, x in learner.evaluate(state.params, held_out, every_step=False).items()
    }


def main(argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    flags.DEFINE_integer("steps", 3000, "Meta-updates for each learner.", 1, flag_values=values)
    flags.DEFINE_integer("tasks", 100, "Test tasks of each family.", 2, flag_values=values)
    flags.DEFINE_string("picture", "geometry_study.png", "Where to save the figure.", values)
    cli.parse(values, argv, __doc__)
    count = 3 * values.tasks
    tasks = [make_tasks(seed, size) for seed, size in enumerate((5 * count, count, count))]
    run = jax.jit(train_and_test, static_argnums=2)
    errors, adapted = {}, np.zeros(0)
    for fixed in None, *FIXED:
        # Each learner gets the same choice of inner rates, settled on the validation tasks.
        trials = [jax.device_get(run(fixed, rate, values.steps, tasks)) for rate in (0.03, 0.1)]
        best = min(
            trials, key=lambda trial: np.nan_to_num(trial["loss"][:count].mean(), nan=np.inf)
        )
        errors["CAML" if fixed is None else f"k = {fixed:g}"] = best["loss"][count:]
        adapted = best["k"][count:] if fixed is None else adapted

    print("| learner |", " | ".join(FAMILIES), "| all | all, less CAML |\n|" + " --- |" * 6)
    for name, error in errors.items():
        parts = [*(error[i::3] for i in range(3)), error, error - errors["CAML"]]
        print(
            f"| {name} |",
            " | ".join("{:.4f} ± {:.4f}".format(*interval(part)) for part in parts),
            "|",
        )
    print(
        "Adapted curvature:",
        *(f"{name} {adapted[i::3].mean():.2f}" for i, name in enumerate(FAMILIES)),
    )
    with plots.panels(Path(values.picture), 1, 2, size=(5, 3.5)) as ((left, right),):
        for i, family in enumerate(FAMILIES):
            left.hist(adapted[i::3], np.linspace(-2, 2, 41), label=family)
            means = [error[i::3].mean() for error in errors.values()]
            (line,) = right.plot(FIXED, means[1:], ".-", label=family)
            right.plot(adapted[i::3].mean(), means[0], "*", markersize=12, color=line.get_color())
        left.set(xlabel="adapted curvature", ylabel="test tasks")
        right.set(xlabel="curvature", ylabel="test error", title="Lines: fixed. Stars: CAML.")
        left.legend()


if __name__ == "__main__":
    cli.binary(main)()
