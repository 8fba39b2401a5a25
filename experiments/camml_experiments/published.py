"""The figures that the two papers report, to set beside a run's own."""

import math
import re
from collections.abc import Mapping
from typing import Any

from camml_jax.data.benchmarks import BENCHMARKS

# By width, depth, inner steps in training and testing, and whether the frequency is fixed, then by
# method: MSE at 5, 10 and 20 shots. GAP's paper names no frequency, and follows MAML's.
_SINUSOID = {
    (40, 2, 1, 5, False): {"maml": (1.24, 0.75, 0.49), "caml": (0.28, 0.09, 0.04)},
    (80, 3, 1, 5, False): {"maml": (0.84, 0.56, 0.33), "caml": (0.14, 0.06, 0.03)},
    (40, 2, 5, 10, True): {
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
# By environment, horizon and method: the return after three steps, from that method's own paper.
_NAVIGATION = {("navigation", 100, "maml"): -3.23, ("navigation_squared", 200, "caml"): -7.91}
# How many images each whole benchmark has.
_IMAGES = {
    "mini_imagenet": {"train": 38_400, "val": 9600, "test": 12_000},
    "cifar_fs": {"train": 38_400, "val": 9600, "test": 12_000},
    "tiered_imagenet": {"train": 448_695, "val": 124_261, "test": 206_209},
    "celeb_a": {"train": 162_770, "val": 19_867, "test": 19_962},
}
_FEWEST_A_CLASS = {"cub": 55, "cub_gap": 55, "cars": 38}  # on average, in any split
# A run with any other value is an ablation or a variant, which the figures are not for.
_WHOLE_METHOD = {
    "rule": "", "generator": True, "updater": "both", "fixed_curvature": None,
    "shared_curvature": False, "attention": True, "smooth": False, "step_decay": 1.0,
    "noise_gain": 1.0,
}  # fmt: skip


def data_name(data: str | None) -> str:
    """A benchmark's name, or the last part of a path."""
    named = re.match(r"(?:tfds:)?([a-z_0-9]{2,})(:|$)", data or "")
    return named[1] if named else re.split(r"[/\\]", data or "")[-1]


def _column(row: tuple | None, columns: tuple, wanted: Any) -> float | None:
    return row[columns.index(wanted)] if row and wanted in columns else None


def _benchmark(results: Mapping[str, Any], data: str | None, split: str) -> str | None:
    """Names the benchmark of which a run's split has exactly the classes, and all the images."""
    classes = results.get("classes", {}).get(split)
    if not classes or not results["split_is_certain"]:
        return None
    count = results["examples"][split]
    for name, benchmark in BENCHMARKS.items():
        if {benchmark.class_of(own) for own in classes} != {*benchmark.splits[split]}:
            continue
        if name in _IMAGES and count == _IMAGES[name][split]:
            return name
        # Whether these are cropped as in the papers is known only if they were read by name.
        if name == data_name(data) and count >= _FEWEST_A_CLASS.get(name, math.inf) * len(classes):
            return name
    return None


def _classification(results: Mapping[str, Any]) -> float | None:
    flags = results["flags"]
    trained = _benchmark(results, results["trained_on"], "train")
    tested = _benchmark(results, flags["data"], "test")
    is_protocol = flags["ways"] == 5 and flags["queries"] == 15 and flags["transductive"]
    if not (trained and tested and is_protocol and flags["backbone"] in ("conv4", "resnet12")):
        return None
    if flags["image_size"] not in (0, BENCHMARKS[tested].side):
        return None
    is_across = trained != tested
    if is_across and (trained, flags["backbone"]) != ("mini_imagenet", "conv4"):
        return None
    if flags["width"] != (128 if "gap" in flags["method"] or is_across else 64):
        return None
    if flags.get("last_width", 0) not in ((0, 1600) if flags["method"] == "caml" else (0,)):
        return None  # CAML's released network ends in 1,600 channels
    table = (
        _CROSS_DOMAIN.get(tested) if is_across else _CLASSIFICATION.get((tested, flags["backbone"]))
    )
    percent = _column((table or {}).get(flags["method"]), (1, 5), flags["shots"])
    return percent and percent / 100


def figure(results: Mapping[str, Any]) -> float | None:
    """Returns the published figure for the same data, split, network, test and method, if any."""
    flags, kind = results["flags"], results["kind"]
    method = flags["method"]
    if any(flags.get(name, usual) != usual for name, usual in _WHOLE_METHOD.items()):
        return None
    if kind == "classify":
        return _classification(results)
    if flags.get("backbone", "mlp") != "mlp":
        return None
    if kind == "sinusoid":
        sizes = flags["width"], flags["depth"], flags["inner_steps"], flags["eval_inner_steps"]
        protocol = *sizes, flags.get("fixed_frequency", False)
        return _column(_SINUSOID.get(protocol, {}).get(method), (5, 10, 20), flags["shots"])
    if kind == "complete" and results.get("examples") == _IMAGES["celeb_a"]:
        columns = (10, False), (100, False), (10, True), (100, True)
        if (flags["image_size"], flags["width"], flags["depth"]) == (32, 128, 5):
            return _column(_COMPLETION.get(method), columns, (flags["shots"], flags["ordered"]))
    if kind == "rl" and (flags["eval_inner_steps"], flags["rollouts"]) == (3, 20):
        return _NAVIGATION.get((flags["env"], flags["horizon"], method))
    return None
