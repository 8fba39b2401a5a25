"""Readers of users' images and graphs, and of the standard benchmarks."""

import unicodedata
from collections.abc import Iterable

SPLITS = ("train", "val", "test")
RESIDENT_BYTES = 2**31  # larger sets of images stay on disk, and are read ahead of the step


def class_key(name: str) -> str:
    """Returns the form under which two class names count as the same.

    Letter case, Unicode form and spacing make no difference, and an underscore is a space. So
    `Maple_Tree` and `maple  tree` have one key.

    Args:
        name: A class's name. Slashes separate the folders of a nested class.
    """
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold())
    return "/".join(" ".join(part.split()) for part in folded.replace("_", " ").split("/"))


def check_distinct(names: Iterable[str], source: object) -> None:
    """Refuses a list of classes in which two have the same `class_key`.

    Args:
        names: The classes.
        source: Where they were found, for the message.

    Raises:
        ValueError: If two may be the same class.
    """
    seen: dict[str, str] = {}
    for name in names:
        if (key := class_key(name)) in seen:
            raise ValueError(
                f"{source} has the classes {seen[key]!r} and {name!r}, which may be one: "
                "merge them, or name them further apart"
            )
        seen[key] = name
