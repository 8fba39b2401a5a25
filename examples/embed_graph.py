"""Embeds a graph in a product with learned curvature, and in a flat space of equal width.

    python examples/embed_graph.py GRAPH [--signature "H2 x H2 x S2"] [--picture embedding.png]

GRAPH is an .npz file with `senders` and `receivers`, or a CSV file with the columns source and
target. Distortion is the mean of |embedded distance / graph distance - 1| over all pairs.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy.sparse import csgraph

from camml_jax import geometry, optim
from camml_jax.data import graphs

MOST_NODES = 20_000  # the table of graph distances is dense
SOURCES = 32  # nodes whose distances to all others make up a step


def largest_component(path):
    if path.suffix == ".npz":
        with np.load(path) as stored:
            names = np.stack([stored["senders"], stored["receivers"]], axis=1)
    else:
        names = np.array([ends for _, *ends in graphs.read_edges(path)])
    nodes, ends = np.unique(names, return_inverse=True)
    if not 2 <= len(nodes) <= MOST_NODES:
        raise ValueError(f"{path} has {len(nodes)} nodes; this example takes 2 to {MOST_NODES:,}")
    adjacency = graphs.undirected(*ends.reshape(-1, 2).T, len(nodes))
    component = csgraph.connected_components(adjacency)[1]
    kept = np.flatnonzero(component == np.bincount(component).argmax())
    print(f"Embedding the largest component: {len(kept)} of {len(nodes)} nodes.")
    return adjacency[kept][:, kept]


def distortion(space, params, hops, sources):
    embedded = space.pairwise_dist(params["points"][sources], params["points"], params["k"])
    errors = jnp.abs(embedded * jnp.exp(params["log_scale"]) / jnp.maximum(hops[sources], 1) - 1)
    return errors.mean(where=hops[sources] > 0)


def embed(space, hops, steps):
    # Both spaces start from classical scaling of the distances to a few landmarks.
    squares = np.array(hops[:, :: max(len(hops) // 200, 1)], float) ** 2
    squares -= squares.mean(0)
    left, sizes, _ = np.linalg.svd(squares - squares.mean(1, keepdims=True), full_matrices=False)
    start = np.pad(left * np.sqrt(sizes), [(0, 0), (0, space.dim)])[:, : space.dim]
    noise = 0.01 * jax.random.normal(jax.random.key(0), start.shape)
    points = space.expmap0(0.3 * start / np.sqrt(np.square(start).sum(1).mean()) + noise, space.k)
    params = {"points": points, "k": space.k, "log_scale": jnp.log(hops.mean())}
    rate = optax.cosine_decay_schedule(0.03, steps)
    if any(space.curvatures):
        optimizer = optim.riemannian_adam(
            rate, lambda p: {"points": optim.OnProduct(space, p["k"])}
        )
    else:
        frozen = optax.freeze({"points": False, "k": True, "log_scale": False})
        optimizer = optax.chain(frozen, optim.riemannian_adam(rate, {"points": 0.0}))

    def step(carry, key, hops):
        params, state = carry
        sources = jax.random.randint(key, (SOURCES,), 0, len(hops))
        grads = jax.grad(distortion, argnums=1)(space, params, hops, sources)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    carry, compiled = (params, optimizer.init(params)), jax.jit(step)
    for key in jax.random.split(jax.random.key(1), steps):
        carry = compiled(carry, key, hops)
    return carry[0], float(distortion(space, carry[0], hops, jnp.arange(len(hops))))


def draw(path, space, params, adjacency):
    figure = Figure((4 * min(len(space.dims), 4), 4), layout="constrained")
    panels = figure.subplots(1, min(len(space.dims), 4), squeeze=False)[0]
    for axes, start, dim, k in zip(
        panels, np.cumsum([0, *space.dims]), space.dims, params["k"], strict=False
    ):
        points = np.pad(params["points"][:, start : start + dim], [(0, 0), (0, 1)])[:, :2]
        axes.add_collection(
            LineCollection(points[np.transpose(adjacency.nonzero())], linewidths=0.2)
        )
        axes.plot(*points.T, "k.", markersize=1)
        if k < 0:
            turn = np.linspace(0, 2 * np.pi, 200)
            axes.plot(np.cos(turn) / np.sqrt(-k), np.sin(turn) / np.sqrt(-k), color="grey")
        axes.set(title=f"k = {k:.2f}", aspect="equal", xticks=[], yticks=[])
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("graph", type=Path)
    parser.add_argument("--signature", default="H2 x H2 x S2")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--picture", default="embedding.png")
    options = parser.parse_args()
    try:
        space, adjacency = (
            geometry.Product.parse(options.signature),
            largest_component(options.graph),
        )
    except (KeyError, OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    hops = jnp.asarray(csgraph.shortest_path(adjacency, unweighted=True), jnp.float32)
    params, curved = embed(space, hops, options.steps)
    _, flat = embed(geometry.Product.parse(f"E{space.dim}"), hops, options.steps)
    print(f"{options.signature}: distortion {curved:.4f}, curvatures {np.round(params['k'], 2)}")
    print(f"E{space.dim}: distortion {flat:.4f}")
    draw(options.picture, space, params, adjacency)


if __name__ == "__main__":
    main()
