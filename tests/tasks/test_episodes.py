import chex
import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest
from scipy import sparse

from camml_jax.data.graphs import undirected
from camml_jax.problems import Graph
from camml_jax.tasks import ClassSampler, ImageEpisodes, PixelEpisodes, Sinusoids, classes, images
from camml_jax.tasks.graphs import GraphEpisodes, NodeEpisodes, Rows, stack_graphs
from tests.plans import recipe

KEYS = jax.random.split(jax.random.key(0), 50)
LABELS = np.array([-1, 0, 1, 2, 3] * 6 + [0, 0])


def sampler(**sizes):
    return ClassSampler.create(
        LABELS, "abcd", "train", **{"ways": 3, "shots": 2, "queries": 4} | sizes
    )


def test_distinct_draws_are_uniform():
    draws = jax.jit(jax.vmap(lambda key: classes.distinct(key, 2, 4)))(
        jax.random.split(KEYS[0], 12_000)
    )
    counts = np.bincount(draws @ np.array([4, 1]), minlength=16).reshape(4, 4)
    np.testing.assert_allclose(counts, 1000 * (1 - np.eye(4)), rtol=0.12)


def test_support_and_query_never_overlap_in_memory_or_on_disk(monkeypatch):
    numbered = np.uint8(np.arange(len(LABELS)))[:, None, None, None] * np.ones((8, 8, 1), np.uint8)
    tasks = ImageEpisodes.of(numbered, sampler(), True, True).sample(KEYS)
    numbers = np.rint(
        (np.hstack([part.inputs[:, :, 0, 0, 0] for part in tasks]) + 1) * 127.5
    ).astype(int)
    assigned = np.hstack([part.targets.argmax(-1) for part in tasks])
    for drawn, labels in zip(numbers, assigned, strict=True):
        assert len({*drawn}) == 18 and LABELS[drawn].min() >= 0
        assert len({*zip(LABELS[drawn], labels, strict=True)}) == len({*LABELS[drawn]}) == 3
    monkeypatch.setattr(images, "RESIDENT_BYTES", 0)
    on_disk = ImageEpisodes.of(numbered, sampler(), True, True)
    assert on_disk.resident is None
    chex.assert_trees_all_equal(on_disk.sample(KEYS), tasks)


def test_rotations_are_classes():
    corner = np.zeros((len(LABELS), 2, 2, 1), np.uint8)
    corner[:, 0, 0] = 255
    query = ImageEpisodes.of(corner, sampler(ways=16, variants=4)).sample(KEYS[:1]).query
    turns = query.inputs.reshape(4, 16, 4).argmax(-1)
    assert (turns == turns[0]).all() and np.bincount(turns[0]).tolist() == [4] * 4


def test_an_episode_that_the_data_cannot_fill_is_refused():
    with pytest.raises(
        ValueError, match="need 7 examples a class, but 'b' in the train split has 6"
    ):
        sampler(queries=5)
    with pytest.raises(ValueError, match="need 5 classes"):
        sampler(ways=5)


def test_sinusoids_are_sine_waves_in_the_papers_ranges():
    y = Sinusoids(5, 101, grid=True).sample(KEYS).query.targets[..., 0]
    twice_cosine = ((y[:, 2:] + y[:, :-2]) * y[:, 1:-1]).sum(1) / (y[:, 1:-1] ** 2).sum(1)
    frequency = np.arccos(twice_cosine / 2) / 0.1
    assert 0.79 < frequency.min() < 0.85 and 1.15 < frequency.max() < 1.21
    assert 4.5 < y.max() <= 5 and y[:, 50].min() >= 0


@pytest.mark.parametrize("ordered", [False, True])
def test_pixels_come_with_their_coordinates(ordered):
    image = np.uint8(np.stack(np.indices((4, 4)), -1)[None])
    tasks = PixelEpisodes.of(image, 1, 4, 5, 16, ordered).sample(KEYS)
    for part in tasks:
        np.testing.assert_allclose(part.targets * 255, part.inputs * 4, atol=1e-5)
    assert (tasks.support.inputs == tasks.query.inputs[:, :5]).all() == ordered


def test_neighbourhoods_follow_edges():
    count = len(LABELS)
    adjacency = undirected(*np.random.default_rng(0).integers(count - 1, size=(2, 40)), count)
    episodes = NodeEpisodes(
        Rows.of(adjacency), Rows.of(sparse.eye_array(count).tocsr()), sampler(), 3, 2
    )
    trees = jax.device_get(jax.tree.map(lambda x: x[0], episodes.sample(KEYS[:1]).query.inputs))
    for nodes, senders, receivers, real in zip(
        trees.nodes.argmax(-1), trees.senders, trees.receivers, trees.edges > 0, strict=True
    ):
        assert adjacency.toarray()[nodes[senders[real]], nodes[receivers[real]]].all()
        assert len({*nodes[1:4][real[:3]]}) == min(adjacency.sum(1)[nodes[0]], 3)


def test_whole_graphs_of_any_size_are_classified():
    def ring(size, label):
        nodes, ends = np.tile(np.eye(4)[label], (size, 1)), np.arange(size)
        return jraph.GraphsTuple(
            nodes, None, ends, np.roll(ends, 1), None, np.array([size]), np.array([size])
        )

    tasks = GraphEpisodes(
        stack_graphs([ring(3 + i % 4, label) for i, label in enumerate(LABELS)]), sampler()
    ).sample(KEYS[:2])
    built = recipe(Graph, (4,), method="caml_prototypes", depth=1)
    scores = jax.jit(lambda: built.learner.evaluate(built.init(KEYS[0]).params, tasks))()
    assert jnp.allclose(scores["accuracy"], 1)
