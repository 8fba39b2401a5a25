import os
import shutil
import tarfile
import zipfile

import numpy as np
import pytest

from camml_jax.data import files, images, pictures
from tests.samples import class_folders, picture, save

SPLITS = "train", "val", "test"


def lay_out(root, folders):
    for i, folder in enumerate(folders):
        save(root / folder / "0.png", picture(i)[:4, :4])
    return root


def outcome(path):
    """Each split's classes and pixels, or None if the layout is refused."""
    try:
        splits = images.load_classes(str(path), ways=1)
    except ValueError:
        return None
    return {s: (f.names, f.labels.tolist(), f.digests.tolist()) for s, f in splits.items()}


def every_form(root):
    """The folder, and archives of its contents and of the folder itself."""
    yield root
    yield shutil.make_archive(root.parent / "inside", "zip", root)
    yield shutil.make_archive(root.parent / "inside", "gztar", root)
    yield shutil.make_archive(root, "zip", root.parent, root.name)
    yield shutil.make_archive(root.parent / "wrapped", "tar", root.parent, root.name)


@pytest.mark.parametrize("seed", range(40))
def test_folders_zips_and_tars_agree_and_never_share_a_class(tmp_path, seed):
    rng = np.random.default_rng(seed)
    tops = ["train", "Training", "val", "Validation", "test", "seg_test", "samples", "birds", ""]
    classes = ["bee", "Bee", "café", "train", "c00", "c01", "ant", "owl", "elk", "a/b", "a/c"]
    chosen = SPLITS if seed % 3 == 0 else [""] if seed % 3 == 1 else rng.choice(tops, 3)
    wrapper, inner = rng.choice(["", "", "my data", "v1/images"]), rng.choice(["", "", "images"])
    names = rng.choice(classes, 5, replace=seed % 4 == 0)
    folders = [os.path.join(wrapper, rng.choice(chosen), inner, name) for name in names]
    root = lay_out(tmp_path / "data", folders + ["samples"] * (seed % 6 == 0))

    first, *others = map(outcome, every_form(root))
    assert all(other == first for other in others), folders
    found = [name.lower().rpartition("/")[2] for s in (first or {}).values() for name in s[0]]
    assert len(found) == len({*found}), folders


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("train/a val/b test/c samples/a", "a b c"),
        ("Training/a Validation/b Testing/c", "a b c"),
        ("x/seg_train/seg_train/a x/metaval/b x/TestSet/c", "a b c"),
        ("train/a train_augmented/a val/b test/c", "a b c"),
        ("train/train val/test test/bus", "train test bus"),
        ("train bus car", "bus car train"),
        ("train test test_tube", "test test_tube train"),
        ("train/a train/b train/c", "a b c"),
        ("a/ripe a/bad b/ripe b/bad", "a/bad a/ripe b/bad b/ripe"),
    ],
)
def test_layouts_that_are_read(tmp_path, folders, expected):
    for path in every_form(lay_out(tmp_path / "data", folders.split())):
        splits = images.load_classes(str(path), ways=1)
        names = [name for split in SPLITS for name in splits[split].names]
        assert expected.split() in (names, sorted(names))


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("Training/bee Training/ant Testing/bee", "'bee' is in both the train and the test"),
        ("train/c00 val/c01 test/C00", "'C00' is in both"),
        ("train/x/a train/y/b test/x/a", "'x/a' is in both"),
        ("bee/train bee/test ant/train ant/test", "'ant/test' and 'ant/train', which may be one"),
        ("day1/a day1/b day1/c day2/a day2/b day2/c", "'day1/a' and 'day2/a', which may be one"),
        ("red_fox Red_Fox owl", "'Red_Fox' and 'red_fox'|'red_fox' and 'Red_Fox'"),
        ("cat cat/more dog owl", "holds both images and the folder 'cat/more'"),
        ("train/steam train/diesel car/old", "may be a split, or a group of classes beside car"),
        ("train/a val/b test", "0.png is not in a class's folder"),
    ],
)
def test_layouts_that_could_mean_two_things(tmp_path, folders, message):
    for path in every_form(lay_out(tmp_path / "data", folders.split())):
        with pytest.raises(ValueError, match=message):
            images.load_classes(str(path), ways=1)


def test_archives_inside_an_archive(tmp_path):
    expected = outcome(root := class_folders(tmp_path / "data"))
    for split, format in zip(SPLITS, ["zip", "gztar", "tar"], strict=True):
        shutil.make_archive(tmp_path / "packed" / split, format, root / split)
    assert [*map(outcome, every_form(tmp_path / "packed"))] == [expected] * 5


def test_a_zip_whose_names_are_utf8_without_saying_so(tmp_path):
    save(image := tmp_path / "0.png", picture(0))
    with zipfile.ZipFile(path := tmp_path / "data.zip", "w") as archive:
        archive.write(image, "test/cafe__/0.png")
    path.write_bytes(path.read_bytes().replace(b"cafe__", "cafe\u0301".encode()))
    assert images.load_classes(str(path))["test"].names == ["café"]


def test_links_in_a_tar_are_followed(tmp_path):
    root = class_folders(tmp_path / "data")
    os.link(root / "val/class 3/0.png", root / "val/class 3/hard.png")
    (root / "val/class 4/soft.png").symlink_to("../class 3/hard.png")
    shutil.move(root / "test/class 8", root / ".store")
    (root / "test/class 8").symlink_to("../.store")

    def packed():
        with tarfile.open(tmp_path / "data.tgz", "w:gz") as tar:
            tar.add(root, "data")
        return tmp_path / "data.tgz"

    assert [len(labels) for _, labels, _ in outcome(root).values()] == [12, 14, 12]
    assert outcome(packed()) == outcome(root)
    (root / "val/class 4/away.png").symlink_to(root / "val/class 3/0.png")
    with pytest.raises(ValueError, match=r"away.png links to something outside the archive"):
        images.load_classes(str(packed()))


def test_runs_inside_the_data_are_passed_over(tmp_path, monkeypatch):
    monkeypatch.chdir(lay_out(tmp_path, "abc"))
    monkeypatch.setenv("CAMML_CACHE", "cache")
    expected, before = outcome("."), files.fingerprint(tmp_path)
    assert [len(names) for names, _, _ in expected.values()] == [1, 1, 1]
    lay_out(tmp_path, ["runs/new", "runs/old", "runs/old/checkpoints/3", "checkpoints"])
    (tmp_path / "runs/new/.camml").write_text("{}")
    (tmp_path / "runs/old/settings.json").write_text("{}")
    (tmp_path / ".camml").write_text('{"checkpoints": null}')
    assert files.fingerprint(tmp_path) == before
    (tmp_path / "train.log").write_text("step 1")
    monkeypatch.setattr(pictures, "decode", None)
    assert outcome(".") == expected
