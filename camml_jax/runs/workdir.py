"""Writes into a folder without ever replacing a file that someone else put there.

The folder's `.camml` file lists what was written. A picture or a table is listed with its hash, so
that one which the user has since edited or replaced is theirs.
"""

import contextlib
import hashlib
import itertools
import json
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import filelock

MARKER = ".camml"
_LOCK = ".camml.lock"
_log = logging.getLogger(__name__)


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _replace(path: Path, save: Callable[[Path], object]) -> None:
    """Writes all of a file or none of it."""
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
        save(Path(scratch, path.name))
        Path(scratch, path.name).replace(path)


def write_text(path: Path, text: str) -> None:
    """Writes all of the text or none of it."""
    _replace(path, lambda partial: partial.write_text(text, "utf-8"))


def write_bytes(path: Path, data: bytes) -> None:
    """Writes all of the bytes or none of them."""
    _replace(path, lambda partial: partial.write_bytes(data))


class Folder:
    """A folder that this process holds. Get one from `claimed`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        marker = path / MARKER
        self._written: dict[str, str | None] = (
            json.loads(marker.read_text("utf-8")) if marker.exists() else {}
        )

    def _is_free(self, name: str) -> bool:
        path = self.path / name
        if not path.exists():
            return not path.is_symlink()
        return name in self._written and (
            self._written[name] is None or (path.is_file() and self._written[name] == _hash(path))
        )

    def _record(self, written: dict[str, str | None]) -> None:
        self._written = written
        write_text(self.path / MARKER, json.dumps(written, indent=2))

    def write(self, name: str, save: Callable[[Path], object]) -> Path:
        """Writes a whole file by `save(path)`, under a numbered name if the user's is in the way.

        Returns:
            Where it went.
        """
        stem, suffix = Path(name).stem, Path(name).suffix
        numbered = (f"{stem}.{i}{suffix}" for i in itertools.count(1))
        free = next(filter(self._is_free, itertools.chain([name], numbered)))
        if free != name:
            _log.warning("%s is not this program's, so it writes %s.", self.path / name, free)
        self._record(self._written | {free: None})
        _replace(self.path / free, save)
        self._record(self._written | {free: _hash(self.path / free)})
        return self.path / free


@contextlib.contextmanager
def claimed(
    path: Path, names: Iterable[str] = (), *, wait: bool = False, adopt: Iterable[str] = ()
) -> Iterator[Folder]:
    """Locks a folder, and makes sure that the files which will be written are not the user's.

    Args:
        path: The folder, which is made if need be.
        names: Files and folders that the caller will write itself, in any way.
        wait: Wait for another process that holds the folder, instead of refusing it.
        adopt: Names to take as this program's if the folder has no list of them yet.

    Raises:
        ValueError: The folder is in use, or one of `names` is someone else's.
    """
    if path.exists() and not path.is_dir():
        raise ValueError(f"{path} is a file: choose a folder")
    path.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(path / _LOCK).acquire(blocking=wait)
    except filelock.Timeout:
        raise ValueError(f"{path} is in use by another run") from None
    with held:
        folder, reserved = Folder(path), dict.fromkeys(names)
        if not (path / MARKER).exists():
            folder._written = {name: None for name in adopt if (path / name).exists()}
        for name in reserved:
            if not folder._is_free(name):
                raise ValueError(
                    f"{path / name} is not as camml-jax wrote it, and would be overwritten: "
                    "move it, or choose another folder"
                )
        folder._record(folder._written | reserved)
        try:
            yield folder
        finally:
            # A name that was never used may yet become a file of the user's.
            folder._record({n: h for n, h in folder._written.items() if (path / n).exists()})
