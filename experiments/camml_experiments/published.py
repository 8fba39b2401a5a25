"""The figures that the two papers report, to set beside a run's own."""

import re
from collections.abc import Mapping
from typing import Any

# By width, depth and inner steps in training, then method: MSE at 5, 10 and 20 shots.
_SINUSOID = {
    (40, 2, 1): {"maml": (1.24, 0.75, 0.49), "caml": (0.28, 0.09, 0.04)},
    (80, 3, 1): {"maml": (0.84, 0.56, 0.33), "caml": (0.14, 0.06, 0.03)},
    (40, 2, 5): {
        "maml": (1.13, 0.77, 0.48),
        "meta_sgd": (0.90, 0.53, 0.31),
        "gap": (0.16, 0.04, 0.01),
    },
}
# CelebA MSE from 10 and 100 random pixels, then from 10 and 100 ordered ones.
_COMPLETION = {"maml": (0.040, 0.017, 0.055, 0.047), "caml": (0.034, 0.014, 0.052, 0.045)}
# 5-way accuracy in percent, at 1 and 5 shots.
_CLASSIFICATION = {
    ("mini_imagenet", "conv4"): {
        "maml": (48.70, 63.11), "caml": (54.66, 72.90),
        "gap": (54.86, 71.55), "approx_gap": (53.52, 70.75),
    },
    ("mini_imagenet", "resnet12"): {"maml": (51.03, 68.26), "caml": (63.13, 81.04)},
    ("tiered_imagenet", "conv4"): {
        "maml": (49.06, 67.48), "caml": (57.13, 75.70),
        "gap": (57.60, 74.90), "approx_gap": (56.86, 74.41),
    },
    ("tiered_imagenet", "resnet12"): {"maml": (58.58, 71.24), "caml": (68.46, 83.84)},
    ("cub", "conv4"): {"maml": (55.92, 72.09), "caml": (64.74, 81.66)},
    ("cub", "resnet12"): {"caml": (74.00, 86.77)},
    ("cifar_fs", "conv4"): {"maml": (56.50, 70.50), "caml": (65.43, 81.50)},
}  # fmt: skip
# The same for Conv-4 trained on mini-ImageNet and tested elsewhere.
_CROSS_DOMAIN = {
    "tiered_imagenet": {
        "maml": (51.61, 65.76),
        "gap": (58.56, 72.82),
        "approx_gap": (57.47, 71.66),
    },
    "cub_gap": {"maml": (40.51, 53.09), "gap": (44.74, 64.88), "approx_gap": (43.77, 62.92)},
    "cars": {"maml": (33.57, 44.56), "gap": (38.44, 55.04), "approx_gap": (37.00, 53.28)},
}
# Return after three steps: from MAML's own paper, and from CAML's under its own reward.
_NAVIGATION = {("navigation", "maml"): -3.23, ("navigation_squared", "caml"): -7.91}


def data_name(data: str | None) -> str:
    """A benchmark's name, or the last part of a path."""
    named = re.match(r"(?:tfds:)?([a-z_0-9]{2,})(:|$)", data or "")
    return named[1] if named else re.split(r"[/\\]", data or "")[-1]


def _column(row: tuple | None, columns: tuple, wanted: Any) -> float | None:
    return row[columns.index(wanted)] if row and wanted in columns else None


def figure(results: Mapping[str, Any]) -> float | None:
    """Returns the published figure for the same task and method, if there is one."""
    flags, kind = results["flags"], results["kind"]
    method, data = flags["method"], data_name(flags.get("data"))
    if kind == "sinusoid":
        rows = _SINUSOID.get((flags["width"], flags["depth"], flags["inner_steps"]), {})
        return _column(rows.get(method), (5, 10, 20), flags["shots"])
    if kind == "complete" and data == "celeb_a":
        columns = (10, False), (100, False), (10, True), (100, True)
        return _column(_COMPLETION.get(method), columns, (flags["shots"], flags["ordered"]))
    if kind == "classify" and flags["ways"] == 5:
        source = data_name(results["trained_on"]), flags["backbone"]
        across = _CROSS_DOMAIN.get(data, {}) if source == ("mini_imagenet", "conv4") else {}
        table = _CLASSIFICATION.get(source, {}) if source[0] == data else across
        percent = _column(table.get(method), (1, 5), flags["shots"])
        return percent and percent / 100
    return _NAVIGATION.get((flags.get("env"), method))
