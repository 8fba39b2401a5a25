"""Small generated data sets."""

import numpy as np
from PIL import Image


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
