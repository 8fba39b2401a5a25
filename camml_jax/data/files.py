"""Lists the files of a folder, a zip or a tar archive alike. Nothing is extracted to disk."""

import functools
import logging
import os
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

TARS = (".tar", ".tgz", ".tar.gz")
ARCHIVES = (".zip", *TARS)
_LARGEST_FILE = 2**30
_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}
_DOCUMENTS = {"", ".txt", ".md", ".csv", ".json", ".xml", ".mat", ".pdf", ".html", ".py"}
_BROKEN = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError, OSError)
_log = logging.getLogger(__name__)


class File(NamedTuple):
    parts: tuple[str, ...]  # its path below the folder or archive
    location: str  # for messages
    read: Callable[[], bytes]


def _is_system(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def _walk(folder: str, above: tuple[str, ...] = ()) -> Iterator[os.DirEntry]:
    if (real := os.path.realpath(folder)) in above:
        raise ValueError(f"{folder} links back to a folder that holds it")
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not _is_system(entry.name):
            yield from _walk(entry.path, (*above, real)) if entry.is_dir() else [entry]


def fingerprint(path: Path) -> list[tuple]:
    """Changes whenever a file is added, removed, renamed or written."""
    entries = _walk(str(path.resolve())) if path.is_dir() else [path.resolve()]
    stats = ((os.fspath(entry), entry.stat()) for entry in entries)
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]


def _read_member(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    return tar.extractfile(member).read()  # type: ignore[union-attr]


def _members(path: Path) -> Iterator[tuple[str, int, Callable[[], bytes]]]:
    if path.is_dir():
        for entry in _walk(str(path)):
            yield (
                Path(entry).relative_to(path).as_posix(),
                entry.stat().st_size,
                Path(entry).read_bytes,
            )
    elif path.name.lower().endswith(TARS):
        tar = tarfile.open(path)  # noqa: SIM115 (it stays open for the readers)
        for member in filter(tarfile.TarInfo.isfile, tar):
            yield member.name, member.size, functools.partial(_read_member, tar, member)
    elif path.suffix.lower() == ".zip":
        archive = zipfile.ZipFile(path)
        for info in archive.infolist():
            if not info.is_dir():
                yield info.filename, info.file_size, functools.partial(archive.read, info)
    else:
        raise ValueError(f"{path} is not a folder, an .npz file, or a zip or tar archive")


def _checked(read: Callable[[], bytes], location: str, size: int) -> bytes:
    if size > _LARGEST_FILE:
        raise ValueError(f"{location} is too large: the limit is {_LARGEST_FILE:,} bytes")
    try:
        return read()
    except _BROKEN as error:
        raise ValueError(f"{location} cannot be read: {error}") from None


def everything(path: Path) -> list[File]:
    """Lists files in their stored order, without those that operating systems leave about."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    try:
        members = list(_members(path))
    except _BROKEN as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    files = []
    for name, size, read in members:
        parts = PurePosixPath(unicodedata.normalize("NFC", name.replace("\\", "/"))).parts
        if not any(map(_is_system, parts)):
            location = os.path.join(path, name)
            files.append(File(parts, location, functools.partial(_checked, read, location, size)))
    return files


def images(files: list[File]) -> list[File]:
    """Leaves out documents, and says so. Any other file must turn out to be an image."""
    suffixes = [os.path.splitext(file.parts[-1])[1].lower() for file in files]
    if skipped := [f.location for f, s in zip(files, suffixes, strict=True) if s in _DOCUMENTS]:
        _log.warning(
            "Skipping %d files that are not images: %s", len(skipped), ", ".join(skipped[:5])
        )
    return [file for file, suffix in zip(files, suffixes, strict=True) if suffix not in _DOCUMENTS]
