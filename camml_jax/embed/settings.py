"""The settings of an embedding. Every field is also a flag of `camml-embed`.

This module imports no JAX, so that `--help` and bad flags are answered at once.
"""

import dataclasses
import numbers
from typing import Any

LOSSES = "distortion", "ranking"
MOST_DIMENSIONS = 1024


def _option(default: Any, help: str, low: float | None = None, high: float = 10**9) -> Any:
    return dataclasses.field(default=default, metadata={"help": help, "low": low, "high": high})


@dataclasses.dataclass(frozen=True)
class Settings:
    """What `fit` takes as keywords. `fit` describes them."""

    dim: int | None = _option(
        None, "Dimensions in all: those of --signature, or else 10.", 1, MOST_DIMENSIONS
    )
    loss: str = _option(
        "distortion",
        "distortion fits the graph's distances. ranking reads each edge as `child ancestor`, and "
        "puts every node nearer to its ancestors than to the rest.",
    )
    signature: str | None = _option(
        None, "Fixes the factors and their curvatures' signs, as in 'H5 x S5', H2^5 or E10."
    )
    closure: bool = _option(False, "For ranking, add the ancestors of ancestors.")
    largest_component: bool = _option(False, "Embed only the largest connected component.")
    hold_out: float = _option(0.0, "The share of links that is kept for testing.", 0, 0.9)
    negatives: int = _option(
        16, "For ranking, the non-ancestors that a pair is set against.", 1, 1024
    )
    steps: int | None = _option(None, "Updates. The default depends on the graph's size.", 0)
    rate: float = _option(1.0, "Scales every learning rate.", 1e-3, 100)
    seed: int = _option(0, "Seeds the start, the samples and the links held out.", 0, 2**31 - 1)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, low, high = getattr(self, field.name), *map(field.metadata.get, ("low", "high"))
            if low is None or (value is None and field.default is None):
                continue
            is_whole = field.type is not float
            allowed = isinstance(value, numbers.Integral if is_whole else numbers.Real)
            if not (allowed and low <= value <= high):
                noun = "a whole number" if is_whole else "a number"
                raise ValueError(
                    f"--{field.name} must be {noun} from {low} to {high}, not {value!r}"
                )
            # JSON cannot store NumPy's numbers.
            object.__setattr__(self, field.name, int(value) if is_whole else float(value))
        if self.loss not in LOSSES:
            raise ValueError(f"--loss must be {' or '.join(LOSSES)}, not {self.loss!r}")
        if self.loss != "ranking" and (self.closure or self.negatives != Settings.negatives):
            name = "closure" if self.closure else "negatives"
            raise ValueError(f"--{name} applies only to a hierarchy: add --loss=ranking")
