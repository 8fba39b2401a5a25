"""Stores a run's arrays and notes with orbax.

`checkpoints/<step>/arrays` holds every array by its path in the tree, and
`checkpoints/<step>/notes` a JSON object with `format`, the arrays' SHA-256 `digest`, and the run's
own notes. Arrays are stored whole, so a checkpoint opens on any number of devices. Format 2 names
rules and optimisers where format 1 numbered them, and its notes record the run's split.
"""

import hashlib
import itertools
import logging
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from camml_jax.meta import trees
from camml_jax.runs import migrations

FORMAT = 2
_KEPT = 2
_log = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    arrays: dict[str, np.ndarray]
    notes: dict[str, Any]

    def fill(self, template: Any, name: str) -> Any:
        """Returns the subtree `name`, in the structure of `template`."""
        found = {}
        for path, wanted in trees.pick({name: template}).items():
            array: Any = self.arrays.get(path)
            if array is not None and is_key(wanted):
                array = jax.random.wrap_key_data(array)
            if array is None or array.shape != wanted.shape:
                raise ValueError(f"the checkpoint has no {path} of shape {wanted.shape}")
            found[path] = array
        return trees.put({name: template}, found)[name]


def is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def as_numpy(array: Any) -> np.ndarray:
    """Returns an array, or the bits of a random key, on the host."""
    return np.asarray(jax.random.key_data(array) if is_key(array) else array)


def _digest(arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for path in sorted(arrays):
        digest.update(path.encode() + np.asarray(arrays[path]).tobytes())
    return digest.hexdigest()


def _manager(workdir: Path, **options: Any) -> ocp.CheckpointManager:
    # Every host holds the whole state, so each works alone and only the first one writes.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    if jax.process_count() > 1:
        options["multiprocessing_options"] = alone
    options = ocp.CheckpointManagerOptions(create=False, **options)
    return ocp.CheckpointManager(workdir.absolute() / "checkpoints", options=options)


def _steps(workdir: Path) -> list[int]:
    names = (folder.name for folder in workdir.glob("checkpoints/*"))
    return sorted((int(name) for name in names if name.isdigit()), reverse=True)


def _read(folder: Path) -> Checkpoint:
    notes = ocp.JsonCheckpointHandler().restore(epath.Path(folder / "notes"))
    if notes["format"] > FORMAT:
        return Checkpoint({}, notes)
    stored = ocp.StandardCheckpointHandler().restore(epath.Path(folder / "arrays"))
    arrays = {path.replace(":", "/"): np.asarray(array) for path, array in stored.items()}
    if _digest(arrays) != notes["digest"]:
        raise ValueError("its arrays do not match their checksum")
    return Checkpoint(arrays, notes)


def restore(workdir: Path) -> Checkpoint | None:
    """Returns the newest sound checkpoint, or `None` if the run has saved none."""
    for step in (steps := _steps(workdir)):
        folder = workdir.absolute() / "checkpoints" / str(step)
        try:
            checkpoint = _read(folder)
        except Exception as error:  # orbax and tensorstore raise many kinds
            _log.warning("Checkpoint %s is damaged (%.100s); trying the one before.", folder, error)
            continue
        if checkpoint.notes["format"] > FORMAT:
            raise ValueError(
                f"{folder} has format {checkpoint.notes['format']}, and this camml-jax reads up "
                f"to {FORMAT}: upgrade it"
            )
        if checkpoint.notes["format"] == 1:
            return Checkpoint(*migrations.from_format_1(*checkpoint))
        return checkpoint
    if steps:
        raise ValueError(f"every checkpoint in {workdir} is damaged")
    return None


class Saver:
    """Saves in the background. An older checkpoint goes only once a newer one is complete."""

    def __init__(self, workdir: Path, step: int) -> None:
        """Sets aside any damaged checkpoints after `step`, from which the run resumes."""
        folder = workdir / "checkpoints"
        folder.mkdir(exist_ok=True)
        for later in (s for s in _steps(workdir) if s > step):
            names = (workdir / f"damaged-checkpoint-{later}-{i}" for i in itertools.count())
            (folder / str(later)).rename(next(name for name in names if not name.exists()))
        self._manager = _manager(workdir, max_to_keep=_KEPT, cleanup_tmp_directories=True)

    def save(self, step: int, tree: Any, notes: dict[str, Any]) -> None:
        arrays = {path: as_numpy(array) for path, array in trees.pick(tree).items()}
        stored = {path.replace("/", ":"): array for path, array in arrays.items()}
        notes = notes | {"format": FORMAT, "digest": _digest(arrays)}
        items = ocp.args.Composite(
            arrays=ocp.args.StandardSave(stored), notes=ocp.args.JsonSave(notes)
        )
        self._manager.save(step, args=items)

    def close(self) -> None:
        self._manager.close()
