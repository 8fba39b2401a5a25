"""Images to be labelled, which may be far too many to hold."""

import os
from collections.abc import Iterator

from camml_jax.data import files
from camml_jax.data.pictures import Entry


class Queries:
    """The images of a folder or an archive, or one image. A folder is listed anew on each pass.

    Raises:
        FileNotFoundError: If the path does not exist.
        ValueError: If it holds no images.
    """

    def __init__(self, path: str | os.PathLike) -> None:
        self._path = files.existing(path)
        file = files.on_disk(str(self._path))
        self._listed: list[files.File] | None = None
        if self._path.is_dir():
            self._count = sum(1 for _ in files.images(files.walk(files.opened(self._path))))
        else:
            found = (
                files.images(files.walk(files.unpacked(file))) if file.is_archive else [((), file)]
            )
            self._listed = sorted((file for _, file in found), key=lambda file: file.position)
            self._count = len(self._listed)
        if not self._count:
            raise ValueError(f"{path} holds no images")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Entry]:
        found = self._listed or (
            file for _, file in files.walk(files.opened(self._path)) if not file.is_document
        )
        return (Entry("", file.location, file.read) for file in found)
