"""Named settings for each binary. A flag overrides its preset."""

from typing import Any

Presets = dict[str, dict[str, Any]]

_GAP_PROTOCOL = {
    "method": "gap", "meta_batch": 4, "inner_steps": 5, "eval_inner_steps": 10, "inner_rate": 0.01,
    "inner_clip": 0.0, "extra_step_scale": 1.0, "cosine": False, "multi_step_loss": False,
    "outer_clip": 0.0,
}  # fmt: skip
_BEST = _GAP_PROTOCOL | {
    "method": "meta_curvature_per_step", "steps": 70_000, "inner_steps": 10, "queries": 50,
    "inner_clip": 10.0, "outer_rate": 4e-3, "cosine": True, "eval_every": 5000,
    "outer_clip": 10.0,
}  # fmt: skip

_PROTOCOLS: Presets = {
    "caml_2x40": {},
    "caml_3x80": {"width": 80, "depth": 3},
    "gap": _GAP_PROTOCOL | {"steps": 70_000, "outer_rate": 1e-3, "eval_every": 5000},
}
SINUSOID: Presets = {
    f"{name}_{shots}shot": values | {"shots": shots}
    for name, values in _PROTOCOLS.items()
    for shots in (5, 10, 20)
} | {"best": _BEST, "leverage": {"feature_scale": 0.6, "point_spread": 0.6}}
SINUSOID["gap_20shot"]["gap_rate"] = 1e-4

COMPLETE: Presets = {
    f"{order}_{shots}": {
        "data": "celeb_a",
        "shots": shots,
        "ordered": order == "ordered",
        "smooth": False,
    }
    for order in ("random", "ordered")
    for shots in (10, 100)
} | {"cpu": {"steps": 1000, "meta_batch": 8, "queries": 256, "eval_tasks": 500}}

_PAPERS = {"head": "per_class", "transductive": True, "inner_steps": 5, "eval_inner_steps": 10}
_CAML = _PAPERS | {
    "steps": 20_000, "meta_batch": 1, "multi_step_loss": True, "eval_tasks": 10_000,
    "eval_every": 1000, "val_tasks": 500, "pretrain_steps": 18_000, "outer_rate": 1e-4,
    "flip": True, "crop": True,
}  # fmt: skip
_GAP = _PAPERS | _GAP_PROTOCOL | {
    "width": 128, "outer_rate": 1e-4, "flip": True, "eval_every": 2000, "val_tasks": 500,
}  # fmt: skip

_PRETRAINED = {
    "crop": True, "transductive": True, "bfloat16": True, "point_spread": 0.05, "val_tasks": 200,
    "validate_start": True,
}  # fmt: skip

_MM = {"generator": False, "updater": "none"}
# The rows of the CAML paper's Table 7, but for the last, which is the default.
ABLATIONS: Presets = {
    **{f"sm_fixed_{k:g}": {"factors": 1, "fixed_curvature": k} for k in (-1.0, -0.01, 0.01, 1.0)},
    "sm": _MM | {"shared_curvature": True},
    "mm": _MM,
    "mm_cgs": {"updater": "none"},
    "mm_cus_no_rates": {"generator": False, "updater": "directions"},
    "mm_cus_no_directions": {"generator": False, "updater": "rates"},
    "mm_cus": {"generator": False},
    "no_attention": {"attention": False},
}

CLASSIFY: Presets = {
    f"caml_{data}_{backbone}_{shots}shot": _CAML
    | {"data": data, "backbone": backbone, "shots": shots, "remat": backbone == "resnet12"}
    for data in ("mini_imagenet", "tiered_imagenet", "cub", "cifar_fs")
    for backbone in ("conv4", "resnet12")
    for shots in (1, 5)
} | {
    f"gap_{data}_{shots}shot": _GAP
    | {"data": data, "shots": shots, "steps": steps, "cosine": data == "tiered_imagenet"}
    | ({"gap_rate": 3e-3} if shots == 1 else {"gap_rate": 1e-4, "meta_batch": 2})
    for data, shots, steps in [
        ("mini_imagenet", 1, 80_000),
        ("mini_imagenet", 5, 80_000),
        ("tiered_imagenet", 1, 130_000),
        ("tiered_imagenet", 5, 200_000),
    ]
} | {
    "omniglot": _PRETRAINED | {
        "data": "omniglot", "last_width": 256, "pretrain_steps": 10_000, "rotations": True,
        "steps": 600, "outer_rate": 5e-4, "eval_every": 200,
    },
    "cifar_fs": {
        "data": "cifar_fs", "pretrain_steps": 6000, "flip": True, "crop": True, "steps": 300,
        "outer_rate": 1e-3, "point_spread": 0.05, "eval_every": 300, "val_tasks": 50,
        "transductive": True,
    },
    "cifar_fs_wide": _PRETRAINED | {
        "data": "cifar_fs", "last_width": 1600, "pretrain_steps": 9000, "flip": True,
        "steps": 300, "outer_rate": 3e-4, "eval_every": 150,
    },
}  # fmt: skip

CLASSIFY |= {
    f"ablation_{name}": CLASSIFY["caml_mini_imagenet_resnet12_1shot"] | changes
    for name, changes in ABLATIONS.items()
}

GRAPH: Presets = {
    f"{ways}way_{shots}shot": {"ways": ways, "shots": shots} for ways in (2, 5) for shots in (1, 5)
}

_RL_PAPER = {
    "objective": "trpo", "meta_batch": 40, "rollouts": 20, "horizon": 200, "steps": 500,
    "discount": 0.99, "inner_rate": 0.1, "extra_step_scale": 0.5, "extra_step_decay": 1.0,
    "inner_steps": 1, "inner_clip": 0.0, "step_decay": 1.0, "noise_gain": 1.0,
}  # fmt: skip

RL: Presets = {
    "paper": _RL_PAPER,
    "paper_navigation": _RL_PAPER | {"env": "navigation_squared"},
    "cpu": {},  # the defaults are sized for one
}

BY_KIND = {
    "sinusoid": SINUSOID,
    "complete": COMPLETE,
    "classify": CLASSIFY,
    "graph": GRAPH,
    "rl": RL,
}
