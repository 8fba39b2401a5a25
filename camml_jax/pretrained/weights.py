"""Turns a checkpoint of the `transformers` library into a `ViT` and its parameters."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from jax.typing import DTypeLike

from camml_jax.pretrained import hub
from camml_jax.pretrained.vit import ViT

# Where each family keeps a block's norm1, norm2, expand and contract.
_VIT = "layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"
_DINO = "norm1", "norm2", "mlp.fc1", "mlp.fc2"
_GATED = "norm1", "norm2", "mlp.weights_in", "mlp.weights_out"


def model(config: Mapping, dtype: DTypeLike) -> ViT:
    """Returns the network that a `config.json` describes.

    Raises:
        ValueError: If it uses something that `ViT` lacks.
    """
    if config.get("hidden_act", "gelu") != "gelu" or config.get("num_channels", 3) != 3:
        raise ValueError("only models of RGB images with a GELU are read: choose another")
    plain, width = config["model_type"] == "vit", config.get("hidden_size", 768)
    hidden = config.get("intermediate_size", 3072) if plain else width * config.get("mlp_ratio", 4)
    gated = config.get("use_swiglu_ffn", False)
    return ViT(
        width,
        depth=config.get("num_hidden_layers", 12),
        heads=config.get("num_attention_heads", 12),
        hidden=8 * math.ceil(int(hidden * 2 / 3) / 8) if gated else int(hidden),
        patch=config.get("patch_size", 16 if plain else 14),
        registers=config.get(
            "num_register_tokens", 4 if "registers" in config["model_type"] else 0
        ),
        gated=gated,
        epsilon=config.get("layer_norm_eps", 1e-12 if plain else 1e-6),
        dtype=dtype,
    )


def load(snapshot: hub.Snapshot, network: ViT, size: tuple[int, int]) -> dict:
    """Returns the parameters of `network` for images of a `(height, width)`, on the device.

    Raises:
        ValueError: If the file is cut short, or does not hold this network.
    """
    path, family = snapshot.folder / hub.WEIGHTS, snapshot.settings(hub.CONFIG)["model_type"]
    try:
        with safetensors.safe_open(path, "numpy") as file:
            # A classifier keeps its backbone under the family's name.
            names = list(file.keys())
            stored = {name.removeprefix(f"{family}."): file.get_tensor(name) for name in names}
        return jax.device_put({"params": _renamed(stored, network, family, size)})
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise ValueError(
            f"{path.resolve()} is cut short, or is not the model in {hub.CONFIG}: "
            f"delete it and fetch it again ({error!r})"
        ) from None


def _renamed(stored: dict, network: ViT, family: str, size: tuple[int, int]) -> dict:
    def vector(name: str, default: float) -> np.ndarray:
        return stored.get(name, np.full(network.width, default)).astype(np.float32)

    def norm(name: str) -> dict:
        return {
            "scale": stored[f"{name}.weight"].astype(np.float32),
            "bias": vector(f"{name}.bias", 0),
        }

    def dense(*names: str) -> dict:
        kernel = np.concatenate([stored.pop(f"{name}.weight") for name in names])
        bias = np.concatenate([vector(f"{name}.bias", 0) for name in names])
        kernel = np.moveaxis(kernel.astype(network.dtype), 1, -1).reshape(len(kernel), -1)
        return {"kernel": jnp.asarray(np.ascontiguousarray(kernel.T)), "bias": bias}

    positions = stored["embeddings.position_embeddings"][0].astype(np.float32)
    leading = [stored["embeddings.cls_token"][0].astype(np.float32) + positions[:1]]
    if network.registers:
        leading.append(stored["embeddings.register_tokens"][0].astype(np.float32))
    old = math.isqrt(len(positions) - 1)
    smooth = family == "dinov2_with_registers"
    down, across = (_resampler(old, side // network.patch, smooth) for side in size)
    grid = np.einsum(
        "ri,cj,ijd->rcd", down, across, positions[1:].reshape(old, old, -1), optimize=True
    )
    params = {
        "patches": dense("embeddings.patch_embeddings.projection"),
        "positions": grid.reshape(-1, network.width).astype(np.float32),
        "leading": np.concatenate(leading),
        "norm": norm("layernorm"),
    }
    norm1, norm2, expand, contract = _VIT if family == "vit" else _GATED if network.gated else _DINO
    for i in range(network.depth):
        at = f"encoder.layer.{i}."
        params[f"block{i}"] = {
            "norm1": norm(at + norm1),
            "qkv": dense(*(f"{at}attention.attention.{p}" for p in ("query", "key", "value"))),
            "merge": dense(f"{at}attention.output.dense"),
            "gain1": vector(f"{at}layer_scale1.lambda1", 1),
            "norm2": norm(at + norm2),
            "expand": dense(at + expand),
            "contract": dense(at + contract),
            "gain2": vector(f"{at}layer_scale2.lambda1", 1),
        }
    return params


def _resampler(old: int, new: int, antialias: bool) -> np.ndarray:
    """Returns the matrix `[new, old]` of PyTorch's bicubic interpolation along one axis.

    With antialiasing, the kernel has the slope -0.5, widens to the step and is cut at the edges.
    Without, it has the slope -0.75 and repeats the edges, which `jax.image.resize` cannot do.
    """
    step, taps = old / new, np.arange(old) if antialias else np.arange(-2, old + 2)
    slope, reach = (-0.5, max(step, 1)) if antialias else (-0.75, 1)
    t = np.abs(taps + 0.5 - step * (np.arange(new)[:, None] + 0.5)) / reach
    near, far = (slope + 2) * t**3 - (slope + 3) * t**2 + 1, slope * (t - 1) * (t - 2) ** 2
    weights = np.select([t < 1, t < 2], [near, far]) @ np.eye(old)[taps.clip(0, old - 1)]
    return weights / weights.sum(1, keepdims=True)
