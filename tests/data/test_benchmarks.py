import shutil
import tarfile

import numpy as np
import pytest
from scipy import io

from camml_jax.data import images
from camml_jax.data.benchmarks import BENCHMARKS
from tests.samples import class_folders, picture, save

FRAMED = np.pad(picture(0), [(3, 9), (5, 1), (0, 0)])


def pack(folder, format="zip"):
    archive = shutil.make_archive(folder, format, folder.parent, folder.name)
    shutil.rmtree(folder)
    return archive


@pytest.mark.parametrize(
    ("name", "sizes"),
    {
        "mini_imagenet": [64, 16, 20],
        "tiered_imagenet": [351, 97, 160],
        "cifar_fs": [64, 16, 20],
        "cub": [100, 50, 50],
        "cub_gap": [100, 50, 50],
        "cars": [98, 49, 49],
        "omniglot": [1028, 172, 423],
    }.items(),
)
def test_standard_splits_are_disjoint(name, sizes):
    splits = BENCHMARKS[name].splits
    assert [len(names) for names in splits.values()] == sizes
    assert len({BENCHMARKS[name].class_of(c) for names in splits.values() for c in names}) == sum(
        sizes
    )


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("mini_imagenet", "images/{}00000005.jpg"),
        ("tiered_imagenet", "tiered/test/{}/0.jpg"),
        ("cars", "car_data/train/{}/0.jpg"),
        ("omniglot", "images_evaluation/{}/0.png"),
    ],
)
def test_benchmarks_from_their_usual_folders(tmp_path, name, layout):
    classes = BENCHMARKS[name].splits["test"]
    for c in classes:
        save(tmp_path / layout.format(c.replace("/", "-") if name == "cars" else c), picture(0))
    (test,) = images.load_classes(f"{name}:{tmp_path}", 16).values()
    assert test.names == classes and sorted(test.labels) == [*range(len(classes))]
    next(tmp_path.rglob("*.*g")).unlink()
    with pytest.raises(ValueError, match="has no images"):
        images.load_classes(f"{name}:{tmp_path}", 16)


def test_cub_is_cropped_to_its_boxes(tmp_path):
    root, classes = tmp_path / "CUB_200_2011", BENCHMARKS["cub"].splits["test"]
    for c in classes:
        save(root / "images" / c / "0.png", FRAMED)
        save(tmp_path / "segmentations" / c / "0.png", picture(1))
    (root / "images.txt").write_text("".join(f"{i} {c}/0.png\n" for i, c in enumerate(classes)))
    (root / "bounding_boxes.txt").write_text("".join(f"{i} 5.0 3.0 16.0 16.0\n" for i in range(50)))
    with tarfile.open(tmp_path / "cub.tgz", "w:gz") as tar:
        tar.add(root, root.name)

    def check(path):
        found = images.load_classes(f"cub:{path}", 16)["test"].images
        np.testing.assert_array_equal(found, [picture(0)] * 50)

    check(tmp_path / "cub.tgz")
    check(tmp_path)
    shutil.rmtree(root)
    pack(tmp_path / "segmentations", "gztar")
    check(tmp_path)


def test_omniglot_is_read_once_however_it_is_unpacked(tmp_path):
    splits = BENCHMARKS["omniglot"].splits
    for part, split in ("evaluation", "test"), ("background", "val"), ("background_small1", "val"):
        for i, c in enumerate(splits[split]):
            save(tmp_path / "python" / f"images_{part}" / c / f"{i:04}_01.png", picture(0)[:2, :2])
    for folder in sorted((tmp_path / "python").iterdir()):
        shutil.make_archive(folder, "zip", folder.parent, folder.name)
        found = images.load_classes(f"omniglot:{tmp_path}", 2)
        assert {s: len(part.images) for s, part in found.items()} == {"val": 172, "test": 423}
        shutil.rmtree(folder)


@pytest.mark.parametrize("devkit", [True, False])
def test_cars_are_the_training_photographs_in_their_boxes(tmp_path, devkit):
    names = BENCHMARKS["cars"].splits["test"][::-1]
    corners, rows = ["bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2"], []
    for i in range(49):
        train, test = (f"cars_{s}/{i:05}.png" for s in ("train", "test"))
        if not devkit:
            train, test = f"car_ims/{i:06}.png", f"car_ims/{100 + i:06}.png"
            rows.append((6, 4, 21, 19, i + 1, test, 1))
        rows.append((6, 4, 21, 19, i + 1, train.removeprefix("cars_train/"), 0))
        save(tmp_path / train, np.pad(picture(i), [(3, 9), (5, 1), (0, 0)]))
        save(tmp_path / test, picture(99))
    fields = [*corners, "class", "fname" if devkit else "relative_im_path", "test"]
    annotations = {"annotations": np.array([rows], [(field, object) for field in fields])}
    meta = {"class_names": np.array([names], object)}
    if devkit:
        (tmp_path / "devkit").mkdir()
        io.savemat(tmp_path / "devkit/cars_train_annos.mat", annotations)
        io.savemat(tmp_path / "devkit/cars_meta.mat", meta)
        pack(tmp_path / "devkit", "gztar")
    else:
        io.savemat(tmp_path / "cars_annos.mat", annotations | meta)
    (test,) = images.load_classes(f"cars:{tmp_path}", 16).values()
    expected = [picture(names.index(test.names[label])) for label in test.labels]
    np.testing.assert_array_equal(test.images, expected)
    assert len(expected) == 49


def test_a_folder_with_a_benchmarks_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    standard, root = BENCHMARKS["mini_imagenet"].splits, tmp_path / "mini_imagenet"
    classes = sorted(c for names in standard.values() for c in names)
    for c in classes:
        save(root / c / f"{c}_1.png", picture(0))
    assert {s: part.names for s, part in images.load_classes("mini_imagenet").items()} == standard

    shutil.copytree(root / classes[0], root / "copy")
    with pytest.raises(ValueError, match="are the same photograph"):
        images.load_classes("mini_imagenet")
    shutil.rmtree(root / "copy")

    for i, c in enumerate(classes):
        shutil.move(root / c, root / [*standard][i % 3] / c)
    with pytest.raises(ValueError, match="has other splits than the benchmark"):
        images.load_classes("mini_imagenet")
    assert images.load_classes("./mini_imagenet")["train"].names == classes[::3]

    class_folders(tmp_path / "cars")
    assert images.load_classes("cars")["val"].names == ["class 3", "class 4", "class 5"]


def test_a_class_with_more_images_than_the_benchmark_has(tmp_path):
    for i in range(21):
        save(tmp_path / "Gurmukhi/character42" / f"{i}.png", picture(0))
    with pytest.raises(ValueError, match="at most 20 images a class"):
        images.load_classes(f"omniglot:{tmp_path}")


def test_celeb_a_keeps_its_partition(tmp_path):
    for i in range(7):
        save(tmp_path / "Img/img_align_celeba" / f"{i:06}.png", picture(i))
        save(tmp_path / "Img/img_celeba" / f"{i:06}.png", picture(99))
    with pytest.raises(ValueError, match="need list_eval_partition"):
        images.load_pictures(f"celeb_a:{tmp_path}", 16)

    def check(data):
        for first, found in enumerate(images.load_pictures(data, 16).values()):
            np.testing.assert_array_equal(found, [*map(picture, range(first, 7, 3))])

    listed = "".join(f"{i:06}.jpg {i % 3}\r\n" for i in range(7))
    (tmp_path / "Img/list_eval_partition.txt").write_text(listed)
    check(f"celeb_a:{tmp_path}")
    check(str(tmp_path))
    check(str(tmp_path / "Img/img_align_celeba"))
    check(f"celeb_a:{pack(tmp_path / 'Img/img_align_celeba')}")
    check(str(tmp_path))
