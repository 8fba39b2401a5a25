"""Readers of users' images and graphs, and of the standard benchmarks."""

import unicodedata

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
