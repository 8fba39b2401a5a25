"""Shows a folder, a zip or a tar archive alike as a tree of files. Nothing is extracted to disk."""

import functools
import io
import json
import logging
import lzma
import os
import posixpath
import stat
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

MARKER = ".camml"  # in every folder that this project writes
TARS = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
ARCHIVES = (".zip", *TARS)
_LARGEST_FILE = 2**30
_SYSTEM_FILES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir"}
_SUFFIXES_OF_DOCUMENTS = """.aae .cfg .csv .docx .err .html .ini .ipynb .json .jsonl .log .m .mat
    .md .mov .mp4 .out .pdf .py .rtf .sh .toml .tsv .txt .xls .xlsx .xml .xmp .yaml .yml"""
_DOCUMENTS = {"", *_SUFFIXES_OF_DOCUMENTS.split()}
_BROKEN = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
    OSError,
)
_log = logging.getLogger(__name__)


class File(NamedTuple):
    """A file on disk or in an archive.

    Attributes:
        name: Its own name, in Unicode's composed form.
        location: Its whole path, for messages.
        read: Returns its bytes.
        position: Where it lies in its archive. A compressed tar is fast only when read in order.
    """

    name: str
    location: str
    read: Callable[[], bytes]
    position: int = 0

    @property
    def is_document(self) -> bool:
        """Whether its name shows that it is neither an image nor an archive of them."""
        return os.path.splitext(self.name)[1].lower() in _DOCUMENTS

    @property
    def is_archive(self) -> bool:
        """Whether it is named as a zip or a tar."""
        return self.name.lower().endswith(ARCHIVES)


class Folder(NamedTuple):
    """A folder on disk or in an archive, or an archive itself.

    Attributes:
        name: Its own name, in Unicode's composed form.
        location: Its whole path, for messages.
        children: Lists what it holds, by name, less hidden files and the folders of runs.
    """

    name: str
    location: str
    children: Callable[[], Iterator["File | Folder"]]


Found = tuple[tuple[str, ...], File]  # a file, after the folders that lead to it


def existing(name: str | os.PathLike) -> Path:
    """Returns a path with `~` expanded, or raises `FileNotFoundError`."""
    if not name:
        raise FileNotFoundError("no data was given: set --data")
    if not (path := Path(name).expanduser()).exists():
        raise FileNotFoundError(f"{name} does not exist")
    return path


def opened(path: Path) -> Folder:
    """Opens a folder or an archive.

    Raises:
        ValueError: If it is neither, or is broken.
    """
    if path.is_dir():
        name = _composed(os.path.basename(os.path.abspath(path)))
        return Folder(name, str(path), functools.partial(_on_disk, str(path), ()))
    if not (file := on_disk(str(path))).is_archive:
        raise ValueError(f"{path} is not a folder, an .npz file, or a zip or tar archive")
    return unpacked(file)


def on_disk(location: str) -> File:
    """Returns the file at a path, without reading it yet."""
    name = _composed(os.path.basename(location))
    return File(name, location, functools.partial(_read_from_disk, location))


def unpacked(archive: File) -> Folder:
    """Opens an archive. One that holds only a folder of its own name stands for that folder."""
    source = archive.location if os.path.isfile(archive.location) else io.BytesIO(archive.read())
    members = _zip_members if archive.name.lower().endswith(".zip") else _tar_members
    try:
        tree = _tree(members(source, archive.location), archive.location)
    except _BROKEN as error:
        raise ValueError(f"{archive.location} cannot be read: {error}") from None
    name, inside = stem(archive.name), list(_in_archive(tree, archive.location))
    if len(inside) == 1 and isinstance(inside[0], Folder) and inside[0].name == name:
        return inside[0]
    return Folder(name, archive.location, inside.__iter__)


def stem(name: str) -> str:
    """Returns the name of an archive or an `.npz` file without its suffix."""
    return next((name[: -len(s)] for s in (*ARCHIVES, ".npz") if name.lower().endswith(s)), name)


def walk(folder: Folder, above: tuple[str, ...] = ()) -> Iterator[Found]:
    """Yields every file below a folder, one at a time."""
    for child in folder.children():
        if isinstance(child, Folder):
            yield from walk(child, (*above, child.name))
        else:
            yield above, child


def images(found: Iterable[Found]) -> Iterator[Found]:
    """Leaves out documents, and says so. Any other file must turn out to be an image."""
    count, examples = 0, []
    for folders, file in found:
        if not file.is_document:
            yield folders, file
        elif (count := count + 1) <= 5:
            examples.append(file.location)
    if count:
        _log.warning("Skipping %d files that are not images: %s", count, ", ".join(examples))


def fingerprint(path: Path, documents: bool = True) -> list[tuple]:
    """Changes whenever a file is added, removed, renamed or written.

    Args:
        path: A folder or a file.
        documents: Whether the documents in a folder count.
    """
    path = path.resolve()
    found = [file for _, file in walk(opened(path))] if path.is_dir() else [on_disk(str(path))]
    stats = ((f.location, os.stat(f.location)) for f in found if documents or not f.is_document)
    return [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _is_system(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def _is_run(names: Collection[str]) -> bool:
    has_progress = "checkpoints" in names or "metrics.jsonl" in names
    return MARKER in names or ("settings.json" in names and has_progress)


def _checked(read: Callable[[], bytes], location: str, size: int) -> bytes:
    if size > _LARGEST_FILE:
        raise ValueError(f"{location} is too large: the limit is {_LARGEST_FILE:,} bytes")
    try:
        return read()
    except _BROKEN as error:
        raise ValueError(f"{location} cannot be read: {error}") from None


def _read_from_disk(location: str) -> bytes:
    with open(location, "rb") as file:
        return _checked(file.read, location, os.fstat(file.fileno()).st_size)


def _on_disk(folder: str, above: tuple[str, ...]) -> Iterator[File | Folder]:
    if (real := os.path.realpath(folder)) in above:
        raise ValueError(f"{folder} links back to a folder that holds it: remove the link")
    names, folders = [], set()
    for entry in os.scandir(folder):
        names.append(entry.name)
        if entry.is_dir():
            folders.add(entry.name)
    if above and _is_run(names):
        return
    # The data's own folder may be a workdir too, and then the marker lists the run's files.
    written = json.loads(Path(folder, MARKER).read_bytes() or "{}") if MARKER in names else {}
    for name in sorted(names):
        if _is_system(name) or name in written:
            continue
        location = os.path.join(folder, name)
        if name in folders:
            children = functools.partial(_on_disk, location, (*above, real))
            yield Folder(_composed(name), location, children)
        else:
            yield on_disk(location)


# An archive's member is a file, or a link given as the path that it points to.
_Members = Iterator[tuple[str, File | str]]
_Tree = dict[str, "_Tree | File"]


def _member(archive: str, path: str, read: Callable[[], bytes], size: int, position: int) -> File:
    location, name = os.path.join(archive, path), posixpath.basename(path.replace("\\", "/"))
    checked = functools.partial(_checked, read, location, size)
    return File(_composed(name), location, checked, position)


def _zip_members(source: str | BinaryIO, location: str) -> _Members:
    archive = zipfile.ZipFile(source)
    for info in archive.infolist():
        path = info.filename
        if not info.flag_bits & 0x800:  # `zip` writes UTF-8 without setting this flag
            spelled = path.encode("cp437", "replace").decode("utf-8", "replace")
            path = path if "\ufffd" in spelled or "?" in spelled else spelled
        if stat.S_ISLNK(info.external_attr >> 16):
            target = archive.open(info).read(4096).decode("utf-8", "replace")
            yield path, posixpath.join(posixpath.dirname(path), target)
        elif not path.endswith(("/", "\\")):
            read = functools.partial(archive.read, info)
            yield path, _member(location, path, read, info.file_size, info.header_offset)


def _tar_members(source: str | BinaryIO, location: str) -> _Members:
    # It stays open for the readers.
    tar = tarfile.open(source) if isinstance(source, str) else tarfile.open(fileobj=source)  # noqa: SIM115

    @functools.lru_cache(1)  # for links: going back in a compressed tar starts it again
    def read(member: tarfile.TarInfo) -> bytes:
        return tar.extractfile(member).read()  # type: ignore[union-attr]

    for member in tar:
        path = member.name
        if member.issym():
            yield path, posixpath.join(posixpath.dirname(path), member.linkname)
        elif member.islnk():
            yield path, member.linkname
        elif member.isfile():
            own = functools.partial(read, member)
            yield path, _member(location, path, own, member.size, member.offset)


def _parts(path: str) -> list[str]:
    return posixpath.normpath(path.replace("\\", "/")).lstrip("/").split("/")


def _find(tree: _Tree, path: str) -> _Tree | File | None:
    found: _Tree | File | None = tree
    for part in _parts(path):
        if part != ".":
            found = found.get(part) if isinstance(found, dict) else None
    return found


def _tree(members: _Members, location: str) -> _Tree:
    """Nests an archive's members in their folders, with each link as what it points to."""
    tree: _Tree = {}

    def put(path: str, member: _Tree | File) -> None:
        *folders, name = _parts(path)
        folder = tree
        for part in folders:
            if isinstance(inner := folder.setdefault(part, {}), File):
                raise ValueError(f"{inner.location} is both a file and a folder: pack it again")
            folder = inner
        folder[name] = member

    links = {}
    for path, member in members:
        if isinstance(member, File):
            put(path, member)
        elif not any(map(_is_system, _parts(path))):
            links[path] = member
    while links:  # a link may lead through others
        reached = {path: found for path, to in links.items() if (found := _find(tree, to))}
        if not reached:
            raise ValueError(
                f"{os.path.join(location, min(links))} links to something outside the archive: "
                "pack it again with the files themselves, as `tar -h` does"
            )
        for path, found in reached.items():
            if isinstance(found, File):
                name = _composed(_parts(path)[-1])
                found = found._replace(name=name, location=os.path.join(location, path))
            put(path, found)
            del links[path]
    return tree


def _in_archive(tree: _Tree, folder: str, above: tuple[int, ...] = ()) -> Iterator[File | Folder]:
    if id(tree) in above:
        raise ValueError(f"{folder} links back to a folder that holds it: remove the link")
    for name, child in sorted(tree.items()):
        if _is_system(name):
            continue
        if isinstance(child, File):
            yield child
        elif not _is_run(child):
            location = os.path.join(folder, name)
            children = functools.partial(_in_archive, child, location, (*above, id(tree)))
            yield Folder(_composed(name), location, children)
