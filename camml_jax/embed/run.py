"""One embedding, from its edges to its scores and files."""

import dataclasses
import hashlib
import json
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from camml_jax.data import edges
from camml_jax.data.edges import Edges
from camml_jax.embed import Embedding, graphs, metrics, picture, polar, search, training
from camml_jax.embed.distortion import Distortion
from camml_jax.embed.polar import Points
from camml_jax.embed.ranking import Ranking
from camml_jax.embed.settings import MOST_DIMENSIONS, Settings
from camml_jax.geometry import Product
from camml_jax.runs import records, runtime
from camml_jax.runs import workdir as workdirs

_RESERVED = "checkpoints", "settings.json", "results.json"
_MOST_COORDINATES = 2**28
_MOST_CHARACTERS = 2**29
_log = logging.getLogger(__name__)


def fingerprint(graph: Edges) -> str:
    """Returns a digest of the graph, however its file was laid out."""
    digest = hashlib.sha256(json.dumps(graph.names).encode())
    for array in graph.lengths.indptr, graph.lengths.indices, graph.lengths.data:
        digest.update(array.astype(float).tobytes())
    return digest.hexdigest()


def _space(settings: Settings) -> tuple[tuple[int, ...], tuple[float, ...] | None]:
    """Returns the factors' dimensions, and their signs if they are fixed."""
    if settings.signature is None:
        return (settings.dim or 10,), None
    product = Product.parse(settings.signature)
    if settings.dim not in (None, product.dim):
        raise ValueError(
            f"--signature={settings.signature!r} has {product.dim} dimensions, but --dim is "
            f"{settings.dim}: leave --dim out"
        )
    if product.dim > MOST_DIMENSIONS:
        raise ValueError(f"--signature may have {MOST_DIMENSIONS} dimensions, not {product.dim}")
    return product.dims, product.curvatures


def _prepared(graph: Edges, settings: Settings) -> Edges:
    if settings.largest_component:
        graph = graphs.largest_component(graph)
    if settings.loss == "distortion":
        graphs.require_connected(graph)
        return graph.undirected()
    graphs.require_acyclic(graph)
    links = graphs.require_closure(graph.lengths) if settings.closure else graph.lengths
    return Edges(graph.names, links.astype(bool))


def _check_size(graph: Edges, dim: int) -> None:
    nodes, longest = len(graph.names), max(graph.names, key=len)
    if nodes * dim > _MOST_COORDINATES:
        raise ValueError(
            f"{nodes:,} nodes in {dim} dimensions exceed the limit of {_MOST_COORDINATES:,} "
            "coordinates: lower --dim"
        )
    if nodes * len(longest) > _MOST_CHARACTERS:
        raise ValueError(
            f"embedding.npz would pad {nodes:,} names to the {len(longest):,} characters of "
            f"{longest[:40]!r}: shorten the longest names"
        )


def _record(folder: Path, settings: Settings, digest: str) -> None:
    """Stores what a run is, or checks that this launch continues it."""
    stored, now = records.read_settings(folder), dataclasses.asdict(settings)
    if stored and stored["kind"] != "embed":
        raise ValueError(f"{folder} holds another kind of run: choose another --workdir")
    if stored and any(folder.glob("checkpoints/*")):
        first = dataclasses.asdict(Settings()) | stored["settings"]
        changed = [f"--{n}={first[n]} (now {now[n]})" for n in now if first[n] != now[n]]
        if changed or first["edges"] != digest:
            raise ValueError(
                f"{folder} was made with {', '.join(changed) or 'other edges'}: "
                "choose another --workdir"
            )
    records.write_settings(folder, "embed", now | {"edges": digest})


def _scores(
    task: training.Task, points: Points, links: sparse.csr_array, held: sparse.csr_array | None
) -> dict[str, Any]:
    trained = links if held is None else links.astype(bool) > held
    precision, mean_rank = metrics.ranks(points, trained, links)
    distortion = task.score(points) if isinstance(task, Distortion) else None
    chief = distortion or precision
    scores: dict[str, Any] = {
        "metric": "distortion" if distortion else "map",
        "mean": chief.mean,
        "ci95": chief.ci95,
        "distortion": distortion.mean if distortion else None,
        "map": precision.mean,
        "mean_rank": mean_rank,
        "scored_nodes": {
            "map": precision.nodes,
            "distortion": distortion.nodes if distortion else 0,
        },
        "held_out": None,
    }
    if held is not None:
        precision, mean_rank = metrics.ranks(points, held, links)
        scores["held_out"] = {"map": precision.mean, "mean_rank": mean_rank}
    return scores


def _embed(graph: Edges, settings: Settings, folder: Path | None, save_seconds: float) -> Embedding:
    links, held, is_hierarchy = graph.lengths, None, settings.loss == "ranking"
    counts = {"nodes": len(graph.names), "links": links.nnz // (1 if is_hierarchy else 2)}
    _log.info("Embedding %(nodes)d nodes and %(links)d links.", counts)
    if settings.hold_out:
        held = graphs.hold_out(links, settings.hold_out, settings.seed, is_hierarchy)
        links = links * (links.astype(bool) > held)
    task = Ranking(links, settings) if is_hierarchy else Distortion(links, settings)
    state, progress = training.first_state(task, *_space(settings), settings.steps, folder)
    state, progress = training.finish(task, state, progress, folder, save_seconds)

    params, dims = task.params(state), tuple(progress.dims)
    points, k = polar.coordinates(params, dims)
    if not np.isfinite(points).all():
        raise FloatingPointError("training diverged: lower --rate")
    points, k = points * task.unit(k), k / task.unit(k) ** 2
    results = _scores(task, polar.rounded(params, dims), graph.lengths, held) | counts
    results |= {
        "signature": search.signature(dims, k),
        "k": k.tolist(),
        "steps": progress.steps,
        "seconds_per_step": progress.seconds / max(progress.steps, 1),
        "compile_seconds": progress.compile_seconds,
        "flags": dataclasses.asdict(settings),
    }
    space = Product(dims, tuple(np.sign(k).tolist()))
    return Embedding(graph.names, points, space, k, results | runtime.describe())


def _write(folder: workdirs.Folder, embedding: Embedding, graph: Edges, is_hierarchy: bool) -> None:
    names, points, space, k, results = embedding
    folder.write(
        "embedding.npz",
        lambda path: np.savez(path, names=names, points=points, dims=space.dims, k=k),
    )
    workdirs.write_text(folder.path / "results.json", json.dumps(results, indent=2))
    folder.write(
        "embedding.png", lambda path: picture.draw(path, embedding, graph.lengths, is_hierarchy)
    )


def fit(
    data: Any, settings: Settings, workdir: str | os.PathLike | None, save_seconds: float
) -> Embedding:
    """See `camml_jax.embed.fit`."""
    dims, _ = _space(settings)
    settings = dataclasses.replace(settings, dim=sum(dims))
    if isinstance(data, str | os.PathLike):
        data = edges.read(data, lengths=settings.loss == "distortion")
    given = data if isinstance(data, Edges) else edges.from_pairs(data)
    graph = _prepared(given, settings)
    _check_size(graph, sum(dims))
    if workdir is None:
        return _embed(graph, settings, None, save_seconds)
    with workdirs.claimed(Path(workdir).expanduser(), _RESERVED) as folder:
        _record(folder.path, settings, fingerprint(given))
        embedding = _embed(graph, settings, folder.path, save_seconds)
        _write(folder, embedding, graph, settings.loss == "ranking")
    return embedding
