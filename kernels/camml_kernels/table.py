"""The measurements that `implementation="auto"` goes by.

The package ships some, in `measured.json`. `camml-tune` adds the user's, which take precedence.
"""

import functools
import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

_FORMAT = 1
_SHIPPED = Path(__file__).with_name("measured.json")
# XLA fuses a call with its neighbours, which a kernel forbids, so a near tie goes to XLA.
LEAST_SPEEDUP = 1.1


class Key(NamedTuple):
    """What a measurement holds for. Every field must match exactly.

    Attributes:
        card: The device's kind, such as `NVIDIA H100 80GB HBM3`.
        jax: JAX's version.
        operation: The formula's package and name, as in `Program.operation`.
        dtype: The name of the narrowest dtype among the arrays.
        width: The length of a row's vectors.
    """

    card: str
    jax: str
    operation: str
    dtype: str
    width: int


# XLA's time over the kernel's, by elements in the array. It is empty if the kernel failed.
Speedups = Mapping[int, float]
Table = dict[Key, Speedups]


def path() -> Path:
    """Returns where the user's table is: `$CAMML_KERNEL_TABLE`, or in the settings folder."""
    home = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config")
    return Path(
        os.environ.get("CAMML_KERNEL_TABLE") or home / "camml-jax/kernels.json"
    ).expanduser()


def read(file: Path) -> Table:
    """Reads a table.

    Args:
        file: The table's path.

    Returns:
        The speed-ups for each key. A file that does not exist holds none.

    Raises:
        ValueError: If the file is damaged, or is anything but a table that this version reads.
    """
    try:
        stored = json.loads(file.read_bytes())
        if stored["format"] != _FORMAT:
            raise ValueError(f"its format is {stored['format']}")
        return dict(map(_entry, stored["entries"]))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{file} is not a table of kernel measurements ({type(error).__name__}: {error}): "
            "move it away, or name another file in CAMML_KERNEL_TABLE, and run camml-tune"
        ) from None


def _entry(stored: Mapping[str, Any]) -> tuple[Key, Speedups]:
    for field, kind in Key.__annotations__.items():
        if not isinstance(stored[field], kind):
            raise TypeError(f"{field} is {stored[field]!r}")
    speedups = {int(size): float(speedup) for size, speedup in stored["speedups"].items()}
    return Key(*(stored[field] for field in Key._fields)), speedups


def dumps(table: Table) -> str:
    """Returns the text that `read` reads."""
    entries = [key._asdict() | {"speedups": table[key]} for key in sorted(table)]
    return json.dumps({"format": _FORMAT, "entries": entries}, indent=1) + "\n"


@functools.cache
def _combined(file: Path) -> Table:
    try:
        return read(_SHIPPED) | read(file)
    except ValueError as error:
        # The damaged file may have ruled out one of the shipped entries.
        warnings.warn(f'"auto" runs no kernels, because {error}', stacklevel=1)
        return {}


def favours_kernel(key: Key, elements: int) -> bool:
    """Returns whether the kernel was right, and faster at the nearest measured size below."""
    speedups = _combined(path()).get(key, {})
    smaller = [size for size in speedups if size <= elements]
    return bool(smaller) and speedups[max(smaller)] >= LEAST_SPEEDUP
