"""Small generated data sets."""

import json

import numpy as np
from PIL import Image
from safetensors.numpy import save_file


def picture(label, variant=0):
    """16x16 blocks that are the same within a class, under a little noise."""
    blocks = np.random.default_rng(label).integers(30, 226, (4, 4, 3)).repeat(4, 0).repeat(4, 1)
    return np.uint8(blocks + np.random.default_rng([label, variant]).integers(-9, 9, blocks.shape))


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def class_folders(root, each=4):
    for label in range(9):
        for i in range(each):
            split = ("train", "val", "test")[label // 3]
            save(root / split / f"class {label}" / f"{i}.png", picture(label, i))
    return root


def graph_tables(folder, classes=6, each=8):
    """A ring of nodes for each class, whose features say which."""
    folder.mkdir(parents=True, exist_ok=True)
    nodes, edges = [f"id,label,{','.join(f'f{c}' for c in range(classes))}"], ["source,target"]
    for c in range(classes):
        for i in range(each):
            features = [
                "1.5" if j == c else "0.25" if j == i % classes else "0" for j in range(classes)
            ]
            nodes.append(f"né {c}-{i},class {c},{','.join(features)}")
            edges.append(f"né {c}-{i},né {c}-{(i + 1) % each}")
    nodes.append(f"007,,{','.join('0' * classes)}")
    for name, lines in ("nodes", nodes), ("edges", edges):
        (folder / f"{name}.csv").write_text("\n".join(lines) + "\n", "utf-8")
    return folder


def tiny_model(folder, seed=0):
    """A random DINOv2 of one block for 16x16 images, as `transformers` saves one."""
    folder.mkdir(parents=True, exist_ok=True)
    width, rng = 32, np.random.default_rng(seed)
    layers = {f"attention.attention.{part}": (width, width) for part in ("query", "key", "value")}
    layers |= {"attention.output.dense": (width, width), "norm1": (width,), "norm2": (width,)}
    layers |= {"mlp.fc1": (4 * width, width), "mlp.fc2": (width, 4 * width)}
    layers = {f"encoder.layer.0.{name}": shape for name, shape in layers.items()}
    layers |= {"embeddings.patch_embeddings.projection": (width, 3, 8, 8), "layernorm": (width,)}
    tensors = {
        "embeddings.cls_token": 0.1 * rng.normal(size=(1, 1, width)),
        "embeddings.position_embeddings": 0.1 * rng.normal(size=(1, 5, width)),
    }
    for i in 1, 2:
        tensors[f"encoder.layer.0.layer_scale{i}.lambda1"] = rng.uniform(0.5, 1, width)
    for name, shape in layers.items():
        tensors[f"{name}.weight"] = rng.normal(size=shape) / np.prod(shape[1:]) ** 0.5
        tensors[f"{name}.bias"] = 0.1 * rng.normal(size=shape[0])
    save_file({name: np.float32(x) for name, x in tensors.items()}, folder / "model.safetensors")
    config = {"model_type": "dinov2", "hidden_size": width, "patch_size": 8}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    sizes = {"size": {"shortest_edge": 16}, "crop_size": 16, "image_mean": 0.5, "image_std": 0.25}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes))
    return folder
