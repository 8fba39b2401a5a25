"""Brings what earlier formats stored up to the present one, in memory."""

import re
from typing import Any

import numpy as np

FORMAT_1_PICTURES = (
    "learning_curve.png",
    "adaptation.png",
    "fits.png",
    "completions.png",
    "paths.png",
    "robot.html",
)
# Format 1 stored rules, initialisers and optimisers by their places in these chains.
_RULES = "gap", "approx_gap", "meta_curvature", "meta_sgd", "per_step", "anil"
_OPTIMISERS = {"1": "adam", "5": "annealing"}
_OWNER = r"^(best|state/params|state/optimizer/adam/(?:mu|nu))"


def from_format_1(
    arrays: dict[str, np.ndarray], notes: dict[str, Any]
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Names each array by what owns it. Format 1 has no record of its split, and gains none."""
    settings = notes["settings"]
    words = re.findall("|".join(sorted(_RULES, key=len, reverse=True)), settings["method"])
    rules = [rule for rule in _RULES if rule in words]
    adapts_curvature = (
        "caml" in settings["method"]
        and "prototypes" not in settings["method"]
        and settings["fixed_curvature"] is None
    )
    weights = "rule/1/0" if adapts_curvature else "rule/1"
    places = {f"{weights}/{place}": f"rule/{rule}" for place, rule in enumerate(rules)}
    if adapts_curvature:
        places |= {"rule/1/1": "rule/updater", "initialisers/0": "initialisers/generator"}

    def renamed(path: str) -> str:
        for place, name in _OPTIMISERS.items():
            path = re.sub(f"^state/optimizer/{place}/", f"state/optimizer/{name}/", path)
        for place, name in places.items():
            path = re.sub(f"{_OWNER}/{place}(/|$)", rf"\1/{name}\2", path)
        return path

    notes = dict(notes)
    if notes["kind"] in ("sinusoid", "complete"):
        inputs, targets = (f"float32[{size}]" for size in notes["shape"])
        notes["shape"] = {"inputs": inputs, "targets": targets}
    if (bias := arrays.get("best/model/linear/params/bias")) is not None:
        notes |= {"kind": "pretraining", "shape": [*notes["shape"], len(bias)]}
        notes["settings"] = settings | {"pretrain_steps": settings["steps"]}
    return {renamed(path): array for path, array in arrays.items()}, notes
