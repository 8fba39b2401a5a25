"""Declares the fields of a problem, a method or a schedule. Each is also a flag of the binaries."""

import dataclasses
import enum
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple


class _Unset(enum.Enum):
    DEFAULT = enum.auto()

    def __repr__(self) -> str:
        return "default"


DEFAULT = _Unset.DEFAULT  # stands for the value that the problem will choose


class Needs(NamedTuple):
    """When a setting has any effect.

    Attributes:
        what: Completes "it needs ...", for the message that refuses the setting.
        holds: Tells from a run's `Plan` whether the setting acts.
    """

    what: str
    holds: Callable[[Any], object]


@dataclasses.dataclass(frozen=True)
class Option:
    """What `option` records of a field."""

    default: Any
    help: str = ""
    low: float = -math.inf
    high: float = math.inf
    of: tuple[str, ...] = ()
    needs: Needs | None = None
    may_change: Literal["never", "in a test", "always"] = "never"
    is_code: bool = False
    group: str = "Tasks and model"

    def allows(self, value: Any) -> bool:
        """Whether a value is one of the choices, of which `hf:NAME` stands for any with `hf:`."""
        prefix, colon, _ = str(value).partition(":")
        return (f"{prefix}:NAME" if colon else value) in self.of

    def names_code(self, value: Any) -> bool:
        return self.is_code and (callable(value) or (":" in str(value) and not self.allows(value)))


def option(
    default: Any,
    help: str,
    low: float = 0,
    high: float = 10**9,
    *,
    tuned: bool = False,
    **more: Any,
) -> Any:
    """Declares a setting, as a field of a dataclass.

    Args:
        default: Its value unless one is given. A run that was stored before the setting existed
            takes this value, so it must reproduce such runs.
        help: What it does, for `--help`.
        low: The least that a number may be.
        high: The most that a number may be.
        tuned: Let `Problem.defaults` choose another default.
        **more: `of`, the strings that it may be; `needs`, a `Needs`; `may_change`, which is
            `"in a test"` or `"always"` if a stored run may go on with another value; `is_code`, if
            a value with a colon names a user's function; and its `group` in `--help`.

    Returns:
        The field.
    """
    declared = Option(default, help, low, high, **more)
    return dataclasses.field(default=DEFAULT if tuned else default, metadata={"option": declared})


def declared(owner: Any) -> dict[str, Option]:
    """Returns the options of a dataclass. A plain field is an option with no help or limits."""
    return {
        field.name: field.metadata.get("option") or Option(field.default)
        for field in dataclasses.fields(owner)
        if field.init
    }


def check(owner: Any) -> None:
    """Refuses values that are outside their options' limits."""
    for name, spec in declared(owner).items():
        value = getattr(owner, name)
        if value is DEFAULT or spec.names_code(value):
            continue
        if spec.of and not spec.allows(value):
            choices = ", ".join(spec.of) + (", or MODULE:FUNCTION" if spec.is_code else "")
            raise ValueError(f"{name} must be one of {choices}, not {value!r}")
        if not spec.help or not isinstance(value, numbers.Real):
            continue
        if not spec.low <= float(value) <= spec.high:
            raise ValueError(f"{name} must be from {spec.low:g} to {spec.high:,}, not {value}")
        if type(spec.default) is int and not isinstance(value, numbers.Integral):
            raise ValueError(f"{name} must be a whole number, not {value}")


def as_before(owner: Any, stored: Mapping[str, Any]) -> Any:
    """Keeps a problem's newer default from reaching a run that was stored before its setting."""
    later = {
        name: spec.default
        for name, spec in declared(owner).items()
        if name not in stored and getattr(owner, name) is DEFAULT
    }
    return dataclasses.replace(owner, **later) if later else owner
