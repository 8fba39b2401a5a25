"""A run's own record of its data, so that it never tests on what it has seen.

For each split, the record has a `fingerprint` and its `classes`. Each class has its number of
examples, their `fingerprint`, and a `sketch`: the smallest of their hashes, by which it is known
again under another name, or with examples added or removed.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from camml_jax.data import class_key
from camml_jax.runs.checkpoints import as_numpy
from camml_jax.runs.problem import Data

Record = Mapping[str, Any]

_CLASS_SKETCH = 32
_UNLABELLED_SKETCH = 1024
_SHARED = 0.25  # of a class's examples; CIFAR-FS has a few duplicates across its splits
_NUMBERED = re.compile(r"(.*:)?[-+.\d]*")  # numbers start again in every data set
_SEEN = {"train": "trained", "val": "validated"}


def fingerprint(parts: Iterable[Any]) -> str:
    """Hashes strings, and arrays with their shapes."""
    digest = hashlib.sha256()
    for part in parts:
        array = as_numpy(part)
        digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()[:16]


def record(data: Data) -> dict[str, Any]:
    """Returns the record of every split that the data has, as JSON holds it."""
    splits: dict[str, Any] = {}
    if not data.classes:
        for split, episodes in data.episodes.items():
            arrays = jax.tree.leaves(episodes)
            splits[split] = {"classes": {}, "fingerprint": fingerprint([data.source, *arrays])}
    for split, classes in data.classes.items():
        own = {name: _describe(name, digests) for name, digests in classes.items()}
        whole = fingerprint(found["fingerprint"] for found in own.values())
        splits[split] = {"classes": own, "fingerprint": whole}
    return {"source": data.source, "pinned": dict(data.pinned), "splits": splits}


def _describe(name: str, digests: np.ndarray) -> dict[str, Any]:
    smallest = np.unique(digests)[: _CLASS_SKETCH if name else _UNLABELLED_SKETCH]
    return {
        "examples": len(digests),
        "fingerprint": fingerprint([np.sort(digests)]),
        "sketch": smallest.astype(">u8").tobytes().hex(),
    }


def class_names(stored: Record) -> dict[str, list[str]]:
    """Returns the names in each split that has classes."""
    names = {split: [*filter(None, found["classes"])] for split, found in stored["splits"].items()}
    return {split: own for split, own in names.items() if own}


def change(stored: Record, now: Record) -> str | None:
    """Says how the data differs from a run's record of it, or returns `None` if it does not."""
    for name, value in stored["pinned"].items():
        if now["pinned"].get(name) != value:
            return f"its {name} was {value}, and is now {now['pinned'].get(name)}"
    before, after = (
        {name: split for split, names in class_names(found).items() for name in names}
        for found in (stored, now)
    )
    if added := sorted(after.keys() - before.keys()):
        return f"the class {added[0]!r} is new"
    if removed := sorted(before.keys() - after.keys()):
        return f"the class {removed[0]!r} is gone"
    for name, split in before.items():
        if after[name] != split:
            return f"the class {name!r} has moved from the {split} to the {after[name]} split"
    for split, old in stored["splits"].items():
        new = now["splits"].get(split)
        for name in filter(None, old["classes"]):
            if old["classes"][name]["fingerprint"] != new["classes"][name]["fingerprint"]:
                return f"the examples of the class {name!r} have changed"
        if new is None or old["fingerprint"] != new["fingerprint"]:
            return f"the {split} split has changed"
    return None


def overlap(stored: Record, data: Data) -> str | None:
    """Names a test class of `data` that a run has seen, by its name or by its examples."""
    tested = data.classes.get("test", {})
    if not tested:
        return None
    names, keys = list(tested), {class_key(name): name for name in tested}
    digests = [np.unique(tested[name]) for name in names]
    owners = np.repeat(np.arange(len(names)), [len(own) for own in digests])
    order = np.argsort(np.concatenate(digests))
    ordered, owners = np.concatenate(digests)[order], owners[order]

    for split, verb in _SEEN.items():
        for name, seen in stored["splits"].get(split, {}).get("classes", {}).items():
            is_telling = stored["source"] == data.source or not _NUMBERED.fullmatch(name)
            if name and is_telling and class_key(name) in keys:
                return f"the run was {verb} on the test class {keys[class_key(name)]!r}"
            sketch = np.frombuffer(bytes.fromhex(seen["sketch"]), ">u8").astype(np.uint64)
            if (
                np.searchsorted(ordered, sketch) == np.searchsorted(ordered, sketch, "right")
            ).all():
                continue  # as for almost every class, which keeps this from being quadratic
            # A sketch says nothing of the hashes above its largest, unless it holds them all.
            is_whole = len(sketch) == seen["examples"]
            reach = len(ordered) if is_whole else np.searchsorted(ordered, sketch[-1], "right")
            found = np.isin(ordered[:reach], sketch)
            comparable = np.bincount(owners[:reach], minlength=len(names))
            shared = np.bincount(owners[:reach][found], minlength=len(names))
            shares = shared / np.maximum(np.minimum(comparable, len(sketch)), 1)
            if shares.max() >= _SHARED:
                copy = names[shares.argmax()]
                if not copy:
                    return f"the run was {verb} on many of the test examples"
                return f"the test class {copy!r} has the examples of {name!r} in the {split} split"
    return None
