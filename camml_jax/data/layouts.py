"""The rule that finds splits and classes in a tree of files. docs/data.md states it."""

import collections
import itertools
import logging
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import PurePosixPath

from camml_jax.data import SPLITS, check_distinct, class_key, files
from camml_jax.data.files import File, Folder
from camml_jax.data.pictures import Entry

WORDS = {  # that name a split
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_log = logging.getLogger(__name__)


def split_named(name: str) -> str | None:
    """Returns the split that a name such as `Training`, `val.zip` or `seg_test` stands for."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", files.stem(name)).lower())
    named = {WORDS.get(re.sub(r"^meta|(set|data)$", "", word)) for word in words} - {None}
    return named.pop() if len(named) == 1 else None


def _is_plain(name: str) -> bool:
    """Whether a name is a split's, and nothing more."""
    return files.stem(name).lower() in WORDS


def _is_packed(node: File | Folder) -> bool:
    return isinstance(node, File) and files.stem(node.name) != node.name


def _holds_images(node: File | Folder) -> bool:
    if isinstance(node, File):
        return not node.is_document
    return any(not file.is_document for _, file in files.walk(node))


def _holds_classes(node: File | Folder) -> bool:
    if isinstance(node, File):
        return _is_packed(node)
    return any(isinstance(child, Folder) and _holds_images(child) for child in node.children())


def _listed(names: Iterable[str]) -> str:
    first = list(itertools.islice(names, 7))
    return ", ".join(first[:6]) + (", ..." if len(first) > 6 else "")


def splits(folder: Folder, labelled: bool = True) -> dict[str, File | Folder]:
    """Returns the part that holds each split or, if there are none, the folder under the name ''.

    Args:
        folder: The data.
        labelled: Whether images lie in the folders of their classes.

    Raises:
        ValueError: If the layout could mean two things.
    """
    inner = folder
    while True:
        content = [child for child in inner.children() if _holds_images(child)]
        if found := _splits_among(content, inner.location, labelled):
            return found
        if len(content) != 1 or isinstance(content[0], File):
            return {"": folder}
        inner = content[0]


def _splits_among(
    content: Sequence[File | Folder], location: str, labelled: bool
) -> dict[str, File | Folder]:
    named: dict[str, list[File | Folder]] = collections.defaultdict(list)
    for node in content:
        if (isinstance(node, Folder) or _is_packed(node)) and (split := split_named(node.name)):
            named[split].append(node)
    # A plain name wins over `train_augmented`, and `test_tube` alone is no split.
    plain = {split: [n for n in nodes if _is_plain(n.name)] for split, nodes in named.items()}
    chosen = {
        s: plain[s] or named[s] for s in SPLITS if s in named and (plain[s] or len(named) > 1)
    }
    parts = [node for nodes in chosen.values() for node in nodes]
    others = [node.name for node in content if node not in parts]
    nested = any(map(_holds_classes, parts))
    sure = len(chosen) == len(SPLITS) or (len(chosen) > 1 and any(plain.values()))
    if not parts or (others and not nested and (labelled or not sure)):
        return {}  # CIFAR has a class called train
    if not sure and any(isinstance(n, Folder) and n not in parts for n in content):
        raise ValueError(
            f"{parts[0].location} may be a split, or a group of classes beside {_listed(others)}: "
            "rename it, name the others as splits, or give its own path"
        )
    if twice := next((nodes for nodes in chosen.values() if len(nodes) > 1), None):
        raise ValueError(
            f"{twice[0].location} and {twice[1].location} are the same split: remove one"
        )
    if others:
        _log.warning("%s has its own splits, so skipping %s", location, _listed(others))
    if [*chosen] == ["train"] and not others and isinstance(parts[0], Folder):
        return {}  # it only wraps the data
    return {split: nodes[0] for split, nodes in chosen.items()}


def entries(part: File | Folder, labelled: bool = True) -> tuple[list[Entry], str]:
    """Labels each image by its folder, nested or not, less any folders that wrap them all.

    Args:
        part: A folder or an archive.
        labelled: Whether images must lie in the folders of their classes.

    Returns:
        The images in the order in which they are stored, and the path of the wrapping folders.

    Raises:
        ValueError: If there are no images, or their classes are unclear.
    """
    if isinstance(part, File) and not part.is_archive:
        raise ValueError(f"{part.location} is an .npz file inside an archive: unpack it")
    folder = files.unpacked(part) if isinstance(part, File) else part
    found = sorted(files.images(files.walk(folder)), key=lambda found: found[1].position)
    if not found:
        raise ValueError(f"{folder.location} holds no images")
    if packed := next((file for _, file in found if _is_packed(file)), None):
        raise ValueError(
            f"{packed.location} is not an image: give its own path, name it as a split, "
            "or move it out of the data"
        )
    example = {folders: file for folders, file in reversed(found)}
    wrapping = PurePosixPath(posixpath.commonpath(["/".join(f) for f in example])).parts
    if labelled and wrapping in example:
        if not wrapping or len(example) > 1:
            raise ValueError(
                f"{example[wrapping].location} is not in a class's folder: move it into one"
            )
        wrapping = wrapping[:-1]
    names = {folders: "/".join(folders[len(wrapping) :]) for folders in example}
    if labelled:
        check_classes(list(names.values()), folder.location)
    return [Entry(names[f], file.location, file.read) for f, file in found], "/".join(wrapping)


def check_classes(names: Collection[str], source: object) -> None:
    """Refuses classes of which two may be one, and so could fall into different splits."""
    check_distinct(names, source)
    paths = {tuple(name.split("/")): name for name in sorted(names)}
    unsplit: dict[tuple[str, ...], str] = {}
    groups = collections.defaultdict(list)
    for path, name in paths.items():
        if outer := next((path[:i] for i in range(1, len(path)) if path[:i] in paths), None):
            raise ValueError(
                f"{source}: the class {paths[outer]!r} holds both images and the folder {name!r}, "
                "which may be part of it or another class: merge them, or move one"
            )
        rest = tuple(class_key(part) for part in path if not _is_plain(part))
        if rest and (other := unsplit.setdefault(rest, name)) != name:
            raise _same_class(source, other, name)
        # Omniglot numbers the characters of every alphabet from 1.
        if len(path) > 1 and not path[-1][-1:].isdigit():
            groups[class_key(path[-1])].append(path)
    # Few groups that share many names are collections of the same classes, such as day1 and day2.
    # Many that share a few are kinds of thing, each of them fresh or rotten, say.
    repeated = [same for same in groups.values() if len(same) > 1]
    if len(repeated) > len({path[:-1] for same in repeated for path in same}):
        raise _same_class(source, paths[repeated[0][0]], paths[repeated[0][1]])


def _same_class(source: object, first: str, second: str) -> ValueError:
    return ValueError(
        f"{source} has {first!r} and {second!r}, which may be one class: "
        "merge them, or give their folders different names"
    )


def check_disjoint(classes: Mapping[str, Iterable[str]], source: object) -> None:
    """Refuses splits that share a class."""
    seen: dict[str, str] = {}
    for split, names in classes.items():
        for name in names:
            if (first := seen.setdefault(class_key(name), split)) != split:
                raise ValueError(
                    f"the class {name!r} is in both the {first} and the {split} split of "
                    f"{source}: few-shot splits must not share classes, so give each class one "
                    "folder, or give the path of one split"
                )


def split_entries(
    parts: Mapping[str, File | Folder], labelled: bool, source: object
) -> list[Entry]:
    """Returns the images of all the parts, each labelled `SPLIT/CLASS`."""
    found = {split: entries(part, labelled) for split, part in parts.items()}
    if labelled:  # before the work of decoding them
        names = {split: sorted({e.label for e in listed}) for split, (listed, _) in found.items()}
        check_disjoint(names, source)
        whole = {s: [posixpath.join(found[s][1], name) for name in names[s]] for s in names}
        check_disjoint(whole, source)
    return [
        entry._replace(label=f"{split}/{entry.label}")
        for split, (listed, _) in found.items()
        for entry in listed
    ]
