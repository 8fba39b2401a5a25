"""The stock TFDS builders, on small archives in the real formats. Only the download is replaced."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import io

from camml_jax.data import images
from camml_jax.data.benchmarks import BENCHMARKS
from tests.samples import picture, save

pytest.importorskip("tensorflow", reason="run by make test-tfds")
tfds = pytest.importorskip("tensorflow_datasets")


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Answers each download with the file whose key is part of its URL."""
    # TFDS reads TFDS_DATA_DIR when it is imported, which has already happened.
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    manager, answers = tfds.download.DownloadManager, {}

    def download(self, urls):
        return tfds.core.utils.map_nested(
            lambda url: next(Path(p) for key, p in answers.items() if key in url), urls
        )

    def download_and_extract(self, urls):
        return tfds.core.utils.map_nested(
            lambda p: p if p.suffix == ".mat" else self.extract(p), download(self, urls)
        )

    monkeypatch.setattr(manager, "download", download)
    monkeypatch.setattr(manager, "download_and_extract", download_and_extract)
    return answers.update


def pack(folder, format="gztar"):
    return shutil.make_archive(folder, format, folder.parent, folder.name)


def shade(number, side):
    return np.full((side, side, 3), number % 250, np.uint8)


def assert_classes_have_their_shades(name, data=None):
    names, splits = all_classes(name), images.load_classes(data or name)
    assert {split: found.names for split, found in splits.items()} == BENCHMARKS[name].splits
    for found in splits.values():
        expected = np.array([names.index(c) % 250 for c in found.names])[found.labels]
        np.testing.assert_allclose(found.images.mean((1, 2, 3)), expected, atol=0.6)


def all_classes(name):
    return sorted(c for names in BENCHMARKS[name].splits.values() for c in names)


def test_cifar_fs(tmp_path, serve):
    (root := tmp_path / "cifar-100-binary").mkdir()
    (root / "fine_label_names.txt").write_text("\n".join(all_classes("cifar_fs")))
    (root / "coarse_label_names.txt").write_text("\n".join(f"c{i}" for i in range(20)))
    for split in "train", "test":
        (root / f"{split}.bin").write_bytes(
            b"".join(bytes([0, i]) + shade(i, 32).tobytes() for i in range(100))
        )
    serve({"cifar": pack(root)})
    assert_classes_have_their_shades("cifar_fs", "tfds:cifar100")


def test_omniglot(tmp_path, serve):
    for i, name in enumerate(all_classes("omniglot")):
        part = "evaluation" if name in BENCHMARKS["omniglot"].splits["test"] else "background"
        for folder in [part] + ["small1", "small2"] * (i == 0):
            save(tmp_path / folder / name / f"{i + 1:04}_01.png", shade(i, 105))
    serve(
        {
            part: pack(tmp_path / part, "zip")
            for part in ("small1", "small2", "evaluation", "background")
        }
    )
    assert_classes_have_their_shades("omniglot")


def test_cub(tmp_path, serve):
    root, names = tmp_path / "CUB_200_2011", all_classes("cub")
    files = [f"{name}/{name[4:]}_0001_{i}" for i, name in enumerate(names)]
    for i, file in enumerate(files):
        save(root / "images" / f"{file}.jpg", np.pad(shade(i, 16), [(16, 0), (32, 0), (0, 0)]))
        save(tmp_path / "segmentations" / f"{file}.png", np.zeros((32, 48), np.uint8))
    for table, cell in {
        "images": lambda i: f"{files[i]}.jpg",
        "train_test_split": lambda i: i % 2,
        "bounding_boxes": lambda i: "32.0 16.0 16.0 16.0",
    }.items():
        (root / f"{table}.txt").write_text("".join(f"{i + 1} {cell(i)}\n" for i in range(200)))
    serve({"CUB_200": pack(root), "segmentations": pack(tmp_path / "segmentations")})
    assert_classes_have_their_shades("cub")


def test_cars(tmp_path, serve):
    order = tfds.builder("cars196").info.features["label"].names
    shades = [all_classes("cars").index(BENCHMARKS["cars"].class_of(name)) for name in order]
    for split in "train", "test":
        for i, number in enumerate(shades):
            save(tmp_path / f"cars_{split}" / f"{i:05}.jpg", shade(number, 16))
    fields = [
        (name, object) for name in ("bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2", "class", "fname")
    ]
    rows = np.array([[(1, 1, 9, 9, i + 1, f"{i:05}.jpg") for i in range(196)]], fields)
    (tmp_path / "devkit").mkdir()
    io.savemat(table := tmp_path / "devkit" / "cars_train_annos.mat", {"annotations": rows})
    serve(
        {"annos": table}
        | {name: pack(tmp_path / name) for name in ("cars_train", "cars_test", "devkit")}
    )
    assert_classes_have_their_shades("cars")


def test_unlabelled_images_and_another_file_format(tmp_path, serve):
    (root := tmp_path / "stl10_binary").mkdir()
    (root / "class_names.txt").write_text("\n".join("abcdefghij"))
    for split in "train", "test", "unlabeled":
        (root / f"{split}_X.bin").write_bytes(b"".join(shade(i, 96).tobytes() for i in range(10)))
        (root / f"{split}_y.bin").write_bytes(bytes(range(1, 11)))
    serve({"stl10": pack(root)})
    splits = images.load_classes("tfds:stl10", 16, ways=2).values()
    assert [n for found in splits for n in np.bincount(found.labels)] == [2] * 10

    shutil.rmtree(tmp_path / "tfds" / "stl10")
    tfds.builder("stl10", file_format="tfrecord").download_and_prepare()
    with pytest.raises(ValueError, match="set TFDS_DATA_DIR to a new folder"):
        images.load_classes("tfds:stl10", 16, ways=2)


def test_celeb_a(tmp_path, serve):
    from tensorflow_datasets.datasets.celeb_a import celeb_a_dataset_builder as source

    files = [f"{i:06}.jpg" for i in range(7)]
    for i, file in enumerate(files):
        save(tmp_path / "img_align_celeba" / file, np.resize(picture(i), (218, 178, 3)))
    serve({source.IMG_ALIGNED_DATA: pack(tmp_path / "img_align_celeba", "zip")})
    for n, (url, headings, cell) in enumerate(
        [
            (source.EVAL_LIST, [], lambda i: i % 3),
            (source.IDENTITY_DATA, [], lambda i: i),
            (source.LANDMARKS_DATA, source.LANDMARK_HEADINGS, lambda i: "1 " * 10),
            (source.ATTR_DATA, source.ATTR_HEADINGS, lambda i: "1 " * 40),
        ]
    ):
        header = f"7\n{' '.join(headings)}\n" * bool(headings)
        (tmp_path / f"{n}.txt").write_text(
            header + "".join(f"{f} {cell(i)}\n" for i, f in enumerate(files))
        )
        serve({url: tmp_path / f"{n}.txt"})
    shapes = {split: found.shape for split, found in images.load_pictures("celeb_a", 32).items()}
    assert shapes == {"train": (3, 32, 32, 3), "val": (2, 32, 32, 3), "test": (2, 32, 32, 3)}
