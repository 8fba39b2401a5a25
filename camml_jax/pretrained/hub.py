"""Finds a model's files, in a folder or on the Hugging Face Hub. No pickle or code is fetched."""

import hashlib
import json
import logging
from pathlib import Path
from typing import NamedTuple

FILES = CONFIG, PREPROCESSOR, WEIGHTS = (
    "config.json",
    "preprocessor_config.json",
    "model.safetensors",
)
FAMILIES = "dinov2", "dinov2_with_registers", "vit"
_log = logging.getLogger(__name__)


class Snapshot(NamedTuple):
    """One version of a model.

    Attributes:
        folder: Holds `FILES`.
        revision: The commit on the Hub, or a hash of the files in a folder of the user's.
    """

    folder: Path
    revision: str

    def settings(self, name: str) -> dict:
        """Reads `CONFIG` or `PREPROCESSOR`."""
        try:
            return dict(json.loads((self.folder / name).read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"{self.folder / name} is broken, so fetch it again: {error}"
            ) from None


def find(name: str) -> Snapshot:
    """Returns a model's files, downloading them only if the Hub's cache lacks them.

    Args:
        name: `hf:OWNER/MODEL`, `hf:OWNER/MODEL@REVISION`, or a folder with or without `hf:`.

    Raises:
        OSError: If the model cannot be found or downloaded.
        ValueError: If it is not of one of `FAMILIES`.
    """
    bare = name.removeprefix("hf:")
    if bare and (folder := Path(bare).expanduser()).is_dir():
        return _in_folder(folder)
    if bare == name:
        raise FileNotFoundError(
            f"{name} is not a folder: name a model on the Hub as hf:OWNER/MODEL"
        )
    repository, _, revision = bare.partition("@")
    folder = _download(repository, CONFIG, revision or None).parent
    snapshot = _checked(Snapshot(folder, folder.name), name)
    for file in PREPROCESSOR, WEIGHTS:
        _download(repository, file, snapshot.revision)
    return snapshot


def _checked(snapshot: Snapshot, name: object) -> Snapshot:
    if (family := snapshot.settings(CONFIG).get("model_type")) not in FAMILIES:
        raise ValueError(f"{name} is a {family} model: choose one of {', '.join(FAMILIES)}")
    return snapshot


def _in_folder(folder: Path) -> Snapshot:
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise FileNotFoundError(
            f"{folder} has no {' or '.join(missing)}: save both the model and its image processor "
            "there with save_pretrained"
        )
    whole = hashlib.sha256()
    for name in FILES:
        with (folder / name).open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return _checked(Snapshot(folder, whole.hexdigest()[:40]), folder)


def _download(repository: str, file: str, revision: str | None) -> Path:
    import huggingface_hub  # slow to import
    from huggingface_hub import errors

    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, file, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        _log.info("Downloading %s of %s", file, repository)
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision))
    except Exception as error:  # the Hub's client lets those of its HTTP library through
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
            raise OSError(
                f"the Hub has no {file} for {repository!r} that you may read: "
                "check the model's name, or log in if it is private"
            ) from None
        raise OSError(
            f"{file} of {repository} could not be downloaded ({type(error).__name__}): check the "
            "network and try again, or name a folder that holds the model"
        ) from None
