"""Reads numbers as people write them, with a decimal point or comma and groups of thousands."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_PLAIN = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_FIRST_GROUP = r"[-+]?[1-9]\d{0,2}"
_WITH_POINT = rf"{_FIRST_GROUP}([, ’']\d{{3}})+(\.\d*)?"
_WITH_COMMA = rf"({_FIRST_GROUP}([. ]\d{{3}})+(,\d*)?|[-+]?\d*,\d+([eE][-+]?\d+)?)"


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    """Returns whether each text is, as a whole, a match of a regular expression."""
    return pc.match_substring_regex(texts, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)


def parse(texts: pa.Array, expect_commas: bool) -> tuple[np.ndarray, np.ndarray]:
    """Reads all the distinct cells of one table, which together show how it writes decimals.

    Args:
        texts: `[n]` strings.
        expect_commas: Whether a decimal comma is likely, as it is where semicolons separate cells.

    Returns:
        `float64 [n]` numbers, and `bool [n]` for the texts such as `1,500` that the others leave
        ambiguous. The number is NaN for those, and for anything that is not a number.
    """
    texts = pc.replace_substring(texts, "−", "-")
    plain, point, comma = (matches(texts, form) for form in (_PLAIN, _WITH_POINT, _WITH_COMMA))
    dotted = pc.match_substring(texts, ".").to_numpy(zero_copy_only=False)
    spaced = pc.match_substring(texts, " ").to_numpy(zero_copy_only=False)
    has_points = (dotted & (plain | point) & ~comma).any()
    has_commas = (comma & ~plain & ~point).any()

    ambiguous = np.zeros(len(texts), bool)
    if has_points or not has_commas:
        ambiguous |= comma & point & ~spaced  # 1,500
    if has_commas or (expect_commas and not has_points):
        ambiguous |= comma & plain  # 1.500

    numbers = np.full(len(texts), np.nan)
    numbers[plain] = _cast(texts.filter(plain))
    point, comma = point & ~comma, comma & ~plain
    numbers[point] = _cast(pc.replace_substring_regex(texts.filter(point), "[, ’']", ""))
    ungrouped = pc.replace_substring_regex(texts.filter(comma), "[. ]", "")
    numbers[comma] = _cast(pc.replace_substring(ungrouped, ",", "."))
    numbers[ambiguous] = np.nan
    return numbers, ambiguous


def _cast(texts: pa.Array) -> np.ndarray:
    return pc.utf8_ltrim(texts, "+").cast(pa.float64()).to_numpy()
