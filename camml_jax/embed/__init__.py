"""Embeds a graph or a hierarchy in a product of curved spaces, which it can find by itself."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from camml_jax.embed.settings import Settings

if TYPE_CHECKING:
    import numpy as np

    from camml_jax.data.edges import Edges
    from camml_jax.geometry import Product

__all__ = ["Embedding", "fit"]


class Embedding(NamedTuple):
    """A point for each node.

    Attributes:
        names: The nodes' names.
        points: Stereographic coordinates in float64, `[nodes, dim]`, the factors side by side.
        space: The factors. `space.dist(points[i], points[j], k)` is a distance, which under the
            distortion loss is in the graph's own units.
        k: The factors' curvatures, `[factors]`.
        results: The scores, as in `results.json`: `distortion`, `map`, `mean_rank`, `held_out`.
    """

    names: list[str]
    points: "np.ndarray"
    space: "Product"
    k: "np.ndarray"
    results: dict[str, Any]


def fit(
    data: "str | os.PathLike | Edges | Iterable[Sequence[Any]]",
    *,
    workdir: str | os.PathLike | None = None,
    save_seconds: float = 60,
    **settings: Any,
) -> Embedding:
    """Embeds a graph, and scores the result. This is all that `camml-embed` does.

    Args:
        data: The path of an edge list, the result of `camml_jax.data.edges.read`, or tuples
            `(first, second)` or `(first, second, length)`, such as a NetworkX graph's `edges`.
        workdir: A folder for `embedding.npz`, `embedding.png`, `results.json` and checkpoints.
            The same call resumes there. Without one, nothing is written.
        save_seconds: The time between checkpoints.
        **settings: Any of the following.
            `dim`: the dimensions in all, 10 by default.
            `loss`: `"distortion"`, the default, minimises the mean of `|d(x, y) / path - 1|` over
            pairs of nodes. `"ranking"` reads edges as `(child, ancestor)`, and puts each node
            nearer to its ancestors than to any other node.
            `signature`: fixes the factors and their curvatures' signs, as in `"H5 x S5"`.
            `closure`: for ranking, adds the ancestors of ancestors.
            `largest_component`: embeds only the largest connected component.
            `hold_out`: the share of links that is kept from training, and ranked afterwards.
            `negatives`: for ranking, the non-ancestors that each pair is set against.
            `steps`, `rate`, `seed`: the number of updates, a factor on their size, and the seed.

    Returns:
        The embedding, with its scores.

    Raises:
        ValueError: If the edges cannot be read, a graph is disconnected, a hierarchy has a cycle,
            or `workdir` holds a run with other data or settings.
    """
    checked = Settings(**settings)
    # Imported here, so that `camml-embed` answers `--help` and bad flags without JAX.
    from camml_jax.embed import run

    return run.fit(data, checked, workdir, save_seconds)
