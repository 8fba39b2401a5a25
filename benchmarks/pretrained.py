"""The figures of docs/pretrained.md.

python -m benchmarks.pretrained accuracy DATA   few-shot accuracy on all of DATA's classes
python -m benchmarks.pretrained speed           embedding, beside `transformers`
python -m benchmarks.pretrained command         camml-predict on 25 + 200 photographs
python -m benchmarks.pretrained memory MODEL    its peak memory for 1,000 and 100,000 queries
"""

import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import timing
from camml_jax import pretrained

TASKS = 1000
# Each class's number of queries. A task's classes come in random order.
QUERIES = {
    "5-way, even": [15] * 5,
    "5-way, 30 falling to 3": [30, 17, 9, 5, 3],
    "5-way, 30 and four 3s": [30, 3, 3, 3, 3],
    "20-way, even": [15] * 20,
}


def scores(classes, shots, counts, tasks=TASKS):
    """Accuracy with its 95% interval, and the mean stated probability, in percent."""
    rng, found = np.random.default_rng(0), []
    labels, truth = (np.repeat(np.arange(len(counts)), n) for n in (shots, counts))
    for _ in range(tasks):
        chosen = [classes[i] for i in rng.choice(len(classes), len(counts), replace=False)]
        drawn = [
            rng.choice(c, shots + n, replace=False) for c, n in zip(chosen, counts, strict=True)
        ]
        classifier = pretrained.NearestMean.fit(np.vstack([d[:shots] for d in drawn]), labels)
        queries = np.vstack([d[shots:] for d in drawn])
        both = classifier.probabilities(queries), classifier.informed_by(queries)[1]
        found.append([[(p.argmax(1) == truth).mean(), p.max(1).mean()] for p in both])
    means, errors = 100 * np.mean(found, 0), 196 * np.std(found, 0) / tasks**0.5
    row = {}
    for mode, (mean, stated), (error, _) in zip(
        ["alone", "transductive"], means, errors, strict=True
    ):
        row |= {mode: f"{mean:.1f} ± {error:.1f}", f"stated, {mode}": f"{stated:.1f}"}
    return row


def accuracy(data):
    splits = pretrained.embed_classes(data, border=True).splits.values()
    classes = [s.features[s.labels == label] for s in splits for label in range(len(s.names))]
    timing.table(
        [
            {"tasks": name, "shots": shots} | scores(classes, shots, counts)
            for name, counts in QUERIES.items()
            for shots in (1, 5)
        ]
    )


def speed():
    """From `uint8` pixels to features, for each of the peer's precisions and batch sizes."""
    import torch
    import transformers

    def theirs(model, pixels, batch):
        with torch.inference_mode():
            for part in torch.from_numpy(pixels).split(batch):
                model((part.permute(0, 3, 1, 2) / 58 - 2).to(model.dtype))

    name = pretrained.DEFAULT.removeprefix("hf:")
    peers = {
        dtype: transformers.AutoModel.from_pretrained(name, dtype=dtype).eval()
        for dtype in ("float32", "bfloat16")
    }
    rows = []
    for side, count in (224, 24), (112, 96):
        pixels = np.random.default_rng(0).integers(256, size=(count, side, side, 3), dtype=np.uint8)
        runs = {"camml-jax": functools.partial(pretrained.load(side=side).embed_pixels, pixels)}
        for dtype, batch in [("float32", 8), *(("bfloat16", batch) for batch in (2, 8, 24))]:
            runs[f"{dtype} x {batch}"] = functools.partial(theirs, peers[dtype], pixels, batch)
        for run in runs.values():
            run()
        times = timing.side_by_side(runs, budget=0.1)
        rows.append({"ms an image at": side} | {n: 1000 * t / count for n, t in times.items()})
    timing.table(rows)


def _photographs(folder, size, queries):
    """Makes 25 examples and some queries, as links to one grainy JPEG."""
    rng = np.random.default_rng(0)
    blots = Image.fromarray(rng.integers(20, 230, (48, 64, 3), np.uint8)).resize(size)
    grainy = np.asarray(blots) + rng.integers(12, size=(*size[::-1], 1), dtype=np.uint8)
    Image.fromarray(grainy).save(folder / "photo.jpg", quality=90)
    places = [f"support/{i % 5}" for i in range(25)] + ["query"] * queries
    for i, place in enumerate(places):
        (folder / place).mkdir(parents=True, exist_ok=True)
        (folder / place / f"{i}.jpg").symlink_to(folder / "photo.jpg")


def _predict(size, queries, *flags):
    """Runs the binary with an empty compilation cache."""
    with tempfile.TemporaryDirectory() as folder:
        _photographs(Path(folder), size, queries)
        code = "from camml_experiments import predict; predict.run()"
        paths = [f"--{name}={folder}/{name}" for name in ("support", "query")]
        began = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, "-c", code, *paths, *flags],
            stdout=subprocess.DEVNULL,
            env=os.environ | {"CAMML_CACHE": f"{folder}/cache"},
        )
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise SystemExit("camml-predict failed")
        seconds = time.perf_counter() - began
    return {"pixels": size, "queries": queries, "seconds": seconds, "MiB": usage.ru_maxrss // 1024}


def command():
    timing.table([_predict(size, 200) for size in [(500, 375), (4032, 3024)]])


def memory(model, *flags):
    rows = [_predict((32, 32), n, f"--backbone={model}", *flags) for n in (1000, 100_000)]
    timing.table(rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, speed, command, memory)}
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        raise SystemExit(__doc__)
    parts[sys.argv[1]](*sys.argv[2:])
