"""Turns flags and presets into the settings and the folder of a run."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags

from camml_experiments import cli
from camml_experiments.presets import TUNED
from camml_jax.runs.settings import Settings

_DEFINE: dict[Any, Callable] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    float | None: flags.DEFINE_float,
    str: flags.DEFINE_string,
}
# Settings that leave the trained parameters alone, so a rerun may change them.
FREE = {"steps", "eval_tasks", "chunk", "remat", "implementation", "pretrain_dir"}


class Request(NamedTuple):
    """What a training binary was asked to do."""

    settings: Any
    workdir: Path
    preset: str | None = None
    eval_only: bool = False
    save_seconds: float = 60


def from_flags(
    kind: type[Settings], presets: Mapping[str, dict], argv: Sequence[str], usage: str
) -> Request:
    values = flags.FlagValues()
    for field in dataclasses.fields(kind):
        choices = f" One of {', '.join(field.metadata['of'])}." if field.metadata["of"] else ""
        _DEFINE[field.type](
            field.name, field.default, field.metadata["help"] + choices, flag_values=values
        )
    flags.DEFINE_enum("preset", None, list(presets), "Settings that flags override.", values)
    flags.DEFINE_string("workdir", None, "The run's folder. By default it is under runs/.", values)
    flags.DEFINE_boolean(
        "eval_only", False, "Test the run in --workdir, with its settings.", values
    )
    flags.DEFINE_float("save_seconds", 60, "Time between checkpoints.", 0, flag_values=values)
    tuned = "".join(
        f"\nDefaults for {base}: {own}" for base, own in TUNED.get(kind.kind, {}).items()
    )
    cli.parse(values, argv, f"{usage}\nPresets: {', '.join(presets)}{tuned}")

    given = {
        f.name: values[f.name].value for f in dataclasses.fields(kind) if values[f.name].present
    }
    chosen: dict[str, Any] = presets.get(values.preset, {}) | given
    if chosen.get("data") and Path(chosen["data"]).expanduser().exists():
        chosen["data"] = str(Path(chosen["data"]).expanduser().resolve())
    if values.eval_only and values.workdir:
        stored = Path(values.workdir) / "settings.json"
        if not stored.exists():
            raise FileNotFoundError(f"{values.workdir} holds no run to test")
        run = json.loads(stored.read_text())
        chosen = (vars(kind.stored(run["settings"])) if run["kind"] == kind.kind else {}) | chosen
    for name in "method", "env":
        word = chosen.get(name, getattr(kind, name, "")).partition("_")[0]
        chosen = TUNED.get(kind.kind, {}).get(word, {}) | chosen
    settings = kind(**chosen)
    workdir = Path(values.workdir or default_workdir(settings))
    return Request(settings, workdir, values.preset, values.eval_only, values.save_seconds)


def default_workdir(settings: Settings) -> Path:
    """A folder of its own for each choice of settings, so that a rerun resumes."""
    fixed = {name: value for name, value in vars(settings).items() if name not in FREE}
    digest = hashlib.sha256(json.dumps(fixed, sort_keys=True).encode()).hexdigest()[:8]
    return Path("runs") / f"{settings.kind}-{settings.method}-{digest}"
