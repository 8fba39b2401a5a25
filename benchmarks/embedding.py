"""Times training on a hierarchy beside gensim and geoopt, and the sparse optimiser's step.

    python -m benchmarks.embedding [noun_closure.tsv.gz]

Without a file it makes a random hierarchy of about WordNet's size.
"""

import itertools
import multiprocessing
import sys
import time

import geoopt
import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks import timing
from camml_jax import optim
from camml_jax.data import edges
from camml_jax.embed import graphs, ranking, search
from camml_jax.embed.settings import Settings

DIM, NEGATIVES = 10, 16
GENSIM_PAIRS, GENSIM_LIMIT = 30_000, 60  # it can hang where a node has too few negatives
GEOOPT_BATCHES = 256, 4096, 32_768


def hierarchy(path):
    if path:
        return edges.read(path, lengths=False).lengths
    rng = np.random.default_rng(0)
    return graphs.closure(edges.from_pairs((i, rng.integers(i)) for i in range(1, 80_000)).lengths)


def our_rate(links):
    task = ranking.Ranking(links, Settings(loss="ranking", negatives=NEGATIVES))
    state = task.begin(task.start([DIM], [-1.0], 0)[1], None)
    batches = len(task.data.children)
    firsts = itertools.count(0, batches)

    def epoch():
        nonlocal state
        first = next(firsts)
        state = search.advance(task.step, state, task.data, first, first + batches, 4800)
        return state

    return links.nnz / timing.seconds(epoch, budget=2)


def geoopt_rate(links, batch):
    ball, pairs = geoopt.PoincareBall(), torch.tensor(np.transpose(links.nonzero())).long()
    table = geoopt.ManifoldParameter(1e-3 * torch.randn(links.shape[0], DIM), manifold=ball)
    optimizer = geoopt.optim.SparseRiemannianAdam([table], lr=0.01)

    def step():
        # Its negatives are not even checked against the ancestors.
        negatives = torch.randint(len(table), (batch, NEGATIVES))
        rows = torch.cat([pairs[torch.randint(len(pairs), (batch,))], negatives], 1)
        points = torch.nn.functional.embedding(rows, table, sparse=True)
        logits = -ball.dist(points[:, :1], points[:, 1:])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, torch.zeros(batch, dtype=int)).backward()
        optimizer.step()

    step()
    return batch / timing.seconds(step, budget=1)


def gensim_rate(pairs):
    from gensim.models.poincare import PoincareModel

    model = PoincareModel(pairs.tolist(), size=DIM, negative=NEGATIVES, burn_in=0)
    model.all_relations = model.all_relations[:GENSIM_PAIRS]
    rates = []
    for batch in 10, 100:
        began = time.perf_counter()
        model.train(epochs=1, batch_size=batch)
        rates.append(len(model.all_relations) / (time.perf_counter() - began))
    return max(rates)


def training(links):
    rates = {"camml-jax": our_rate(links)}
    rates["geoopt, sparse Adam"] = max(geoopt_rate(links, batch) for batch in GEOOPT_BATCHES)
    pairs = np.random.default_rng(0).permutation(np.transpose(links.nonzero()))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        rates["gensim"] = pool.apply_async(gensim_rate, [pairs]).get(GENSIM_LIMIT)
    timing.table(
        [
            {
                "library": name,
                "pairs a second": rate,
                "ours is faster by": rates["camml-jax"] / rate,
            }
            for name, rate in rates.items()
        ]
    )


def sparse_step(count, width, touched):
    rng = np.random.default_rng(0)
    start = 0.01 * rng.standard_normal((count, width), np.float32)
    grads, batches = start[:touched].copy(), rng.integers(count, size=(64, touched))

    optimizer, table = optim.sparse_riemannian_adam(0.01, -1.0), jnp.array(start)
    state, our_grads = optimizer.init(table), jnp.array(grads)
    our_rows = itertools.cycle(list(jnp.array(batches)))

    def ours():
        nonlocal table, state
        table, state = optimizer.step(table, state, next(our_rows), our_grads)
        return table

    weights = geoopt.ManifoldParameter(torch.tensor(start), manifold=geoopt.PoincareBall())
    peer, their_grads = geoopt.optim.SparseRiemannianAdam([weights], lr=0.01), torch.tensor(grads)
    their_rows = itertools.cycle(torch.tensor(batches)[:, None])

    def theirs():
        weights.grad = torch.sparse_coo_tensor(
            next(their_rows), their_grads, weights.shape, check_invariants=False
        )
        peer.step()

    runs = {"camml-jax": ours, "geoopt": theirs}
    jax.block_until_ready([run() for run in runs.values()])
    times = timing.side_by_side(runs, budget=1)
    row = {"table": f"{count:,} x {width}", "rows touched": touched}
    row |= {f"{name}, ms": 1e3 * seconds for name, seconds in times.items()}
    return row | {"faster by": times["geoopt"] / times["camml-jax"]}


if __name__ == "__main__":
    training(hierarchy(sys.argv[1] if sys.argv[1:] else None))
    timing.table([sparse_step(10_000, 10, 256), sparse_step(1_000_000, 32, 3000)])
