"""camml-embed --data edges.csv --dim 10 --workdir runs/graph
camml-embed --data parents.tsv --dim 5 --loss ranking --closure --workdir runs/tree

Embeds a graph or a hierarchy, in a product of curved spaces that it finds by itself.
It writes embedding.npz, embedding.png and results.json. Rerun a command to resume it.
"""

import dataclasses
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags

from camml_experiments import cli
from camml_jax import embed
from camml_jax.embed.settings import Settings

_DEFINE: dict[Any, Any] = {
    bool: flags.DEFINE_boolean,
    float: flags.DEFINE_float,
    int: flags.DEFINE_integer,
    int | None: flags.DEFINE_integer,
    str: flags.DEFINE_string,
    str | None: flags.DEFINE_string,
}
_GROUPS = {
    "The graph": ["data", "header", "lengths", "closure", "largest_component", "hold_out"],
    "The embedding": ["dim", "loss", "signature"],
    "The run": ["workdir", "steps", "rate", "negatives", "seed", "save_seconds"],
}


def _flags() -> flags.FlagValues:
    values = flags.FlagValues()
    for field in dataclasses.fields(Settings):
        _DEFINE[field.type](field.name, field.default, field.metadata["help"], flag_values=values)
    flags.DEFINE_string("data", None, "An edge list: CSV, TSV or spaces, gzipped or not.", values)
    flags.DEFINE_boolean("header", None, "Whether the first row is a header, if in doubt.", values)
    flags.DEFINE_string(
        "lengths", None, "The column of the edges' lengths, if in doubt, or none.", values
    )
    flags.DEFINE_string("workdir", None, "The run's folder. By default it is under runs/.", values)
    flags.DEFINE_float("save_seconds", 60, "Time between checkpoints.", 0, flag_values=values)
    return values


def _summary(results: dict[str, Any]) -> str:
    def ranked(scores: dict[str, float]) -> str:
        return f"MAP {scores['map']:.4f}, mean rank {scores['mean_rank']:.2f}"

    lines = [f"{results['signature']}, with k = {', '.join(f'{k:.3g}' for k in results['k'])}"]
    scored = results["scored_nodes"]
    if results["distortion"] is not None:
        lines.append(f"Distortion {results['distortion']:.4f}, from {scored['distortion']} nodes")
    lines.append(f"{ranked(results)}, from {scored['map']} nodes")
    if results["held_out"]:
        lines.append(f"Held-out links: {ranked(results['held_out'])}")
    return "\n".join(lines)


def main(argv: Sequence[str]) -> None:
    cli.parse(values := _flags(), argv, __doc__, groups=_GROUPS)
    if not values.data:
        raise ValueError("--data is required: name an edge list")
    given = {field.name: getattr(values, field.name) for field in dataclasses.fields(Settings)}
    is_ranking = Settings(**given).loss == "ranking"
    if is_ranking and values.lengths not in (None, "none"):
        raise ValueError("--loss=ranking uses no lengths: leave --lengths out")

    # OpenBLAS's idle threads would spin on the cores that XLA needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from camml_jax.data import edges

    lengths = False if is_ranking or values.lengths == "none" else values.lengths or True
    graph = edges.read(values.data, header=values.header, lengths=lengths)

    from camml_jax.embed.run import fingerprint
    from camml_jax.runs import runtime

    runtime.start()
    chosen = {name: value for name, value in given.items() if value != getattr(Settings, name)}
    digest = hashlib.sha256(f"{chosen} {fingerprint(graph)}".encode()).hexdigest()[:8]
    workdir = Path(values.workdir or f"runs/embed-{digest}")
    embedding = embed.fit(graph, workdir=workdir, save_seconds=values.save_seconds, **chosen)
    print(f"{_summary(embedding.results)}\nThe embedding is in {workdir}.")


run = cli.binary(main)
