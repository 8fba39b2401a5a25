import io
import os
import pickle
import shutil

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from camml_jax.data import cache, class_key, files, images, pictures
from tests.samples import class_folders, picture, save

SHAPE = 16, 16, 3


def encoded(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def test_images_as_people_save_them():
    colour = Image.fromarray(picture(0).repeat(2, 1))
    grey, bits, palette = colour.convert("L"), colour.convert("1"), colour.quantize(16)
    turned = Image.Exif()
    turned[0x0112] = 6
    clear = Image.new("RGBA", colour.size, (9, 9, 9, 0))
    for name, saved, clean, tolerance in [
        ("WebP", encoded(colour, "WEBP", lossless=True), colour, 0),
        ("JPEG", encoded(colour, "JPEG", quality=100, subsampling=0), colour, 3),
        ("CMYK", encoded(colour.convert("CMYK"), "JPEG", quality=100), colour, 3),
        ("RGBA", encoded(colour.convert("RGBA")), colour, 0),
        ("transparent", encoded(clear), Image.new("RGB", colour.size, "white"), 0),
        ("grey", encoded(grey), grey, 0),
        ("16-bit", encoded(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey, 0),
        ("1-bit", encoded(bits), bits, 0),
        ("palette", encoded(palette), palette, 0),
        ("EXIF", encoded(colour.rotate(90, expand=True), exif=turned), colour, 0),
    ]:
        expected = pictures.decode(encoded(clean.convert("RGB")), name, SHAPE)
        assert (
            np.abs(pictures.decode(saved, name, SHAPE).astype(int) - expected).max() <= tolerance
        ), name


@pytest.mark.parametrize("box", [None, (100, 200, 500, 600)])
@pytest.mark.parametrize("size", [(1024, 768), (722, 546), (705, 513)])
def test_a_large_jpeg_matches_its_lossless_copy(box, size):
    blots = np.random.default_rng(0).integers(40, 216, (12, 16, 3), np.uint8)
    tags = Image.Exif()
    tags[0x0112] = 6
    saved = encoded(Image.fromarray(blots).resize(size), "JPEG", quality=90, exif=tags)
    copy = encoded(Image.open(io.BytesIO(saved)), exif=tags)
    found, expected = (pictures.decode(file, "photo", SHAPE, box) for file in (saved, copy))
    np.testing.assert_allclose(found.astype(int), expected, atol=3)


def test_deep_pixels_are_scaled_from_the_range_that_holds_them():
    grey = picture(0)[..., 0]
    for values in np.float32(grey / 255), np.float32(grey), np.int32(grey), np.int32(grey) * 257:
        found = pictures.decode(encoded(Image.fromarray(values), "TIFF"), "x", (16, 16, 1))
        np.testing.assert_array_equal(found[..., 0], grey)
    for values in (
        np.int32(grey) * 10**6,
        np.float32(grey) - 128,
        np.float32(grey) / 99,
        np.float32(grey) * np.nan,
    ):
        with pytest.raises(ValueError, match=r"x.tif .* its values run from"):
            pictures.decode(encoded(Image.fromarray(values), "TIFF"), "x.tif", SHAPE)


def test_a_phone_photograph():
    photo = Image.fromarray(picture(0).repeat(4, 0).repeat(4, 1))
    pillow_heif.from_pillow(photo).save(saved := io.BytesIO(), quality=-1, chroma=444)
    found = pictures.decode(saved.getvalue(), "IMG_1.HEIC", (64, 64, 3))
    np.testing.assert_allclose(found.astype(int), photo, atol=2)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_survives_a_mistyped_tag(orientation):
    tags = Image.Exif()
    tags.update({0x0112: orientation, 0x010F: "maker"})
    image = Image.fromarray(picture(0))
    sound = encoded(image, "JPEG", exif=tags)
    mistyped = sound.replace(b"\x01\x0f\x00\x02", b"\x01\x00\x00\x02")  # text for a width
    assert mistyped != sound
    for saved, clean in (mistyped, sound), [encoded(image, "TIFF", exif=tags)] * 2:
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(clean)))
        np.testing.assert_array_equal(pictures.decode(saved, "photo", SHAPE), expected)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for split in expected:
        assert found[split].names == expected[split].names
        np.testing.assert_array_equal(found[split].images, expected[split].images)
        np.testing.assert_array_equal(found[split].labels, expected[split].labels)
        np.testing.assert_array_equal(found[split].digests, expected[split].digests)


def test_digests_follow_the_pixels(tmp_path):
    save(class_folders(tmp_path) / "test/class 6/3.png", picture(0, 1))
    train, _, test = images.load_classes(str(tmp_path)).values()
    assert train.digests.dtype == np.uint64 and len({*train.digests}) == 12
    assert np.argwhere(train.digests[:, None] == test.digests).tolist() == [[1, 3]]


def test_class_keys():
    assert class_key(" Cafe\u0301\xa0 NOIR / B_1") == class_key("café noir/b 1") == "café noir/b 1"
    assert class_key("1 11") != class_key("11 1")


def test_folders_archives_and_npz_agree(tmp_path, caplog):
    root = class_folders(tmp_path / "clean")
    expected = images.load_classes(str(root))
    assert [len(found.names) for found in expected.values()] == [3, 3, 3]

    messy = shutil.copytree(root, tmp_path / "outer" / "my data")
    for path in [*messy.rglob("*.png")]:
        path.rename(path.with_suffix(".PNG"))
    for junk in ".DS_Store", "train/Thumbs.db", "__MACOSX/train/._x.png", "val/notes.txt":
        (messy / junk).parent.mkdir(parents=True, exist_ok=True)
        (messy / junk).write_text("junk")
    assert_same(images.load_classes(str(messy)), expected)
    assert "notes.txt" in caplog.text
    for format in "zip", "gztar":
        assert_same(
            images.load_classes(shutil.make_archive(tmp_path / "all", format, tmp_path / "outer")),
            expected,
        )

    (mixed := tmp_path / "mixed").mkdir()
    shutil.make_archive(mixed / "train", "zip", root, "train")
    shutil.copytree(root / "val", mixed / "Validation")
    test = expected["test"]
    np.savez(mixed / "test.npz", images=test.images, labels=test.labels, class_names=test.names)
    assert_same(images.load_classes(str(mixed)), expected)


def test_nested_classes_split_by_seed_and_mixed_sizes(tmp_path):
    for i in range(12):
        save(tmp_path / f"alphabet {i % 3}" / f"é {i // 3}" / "0.jpg", picture(i)[: 8 + i])
    splits = [images.load_classes(str(tmp_path), seed=seed, ways=2) for seed in (0, 0, 1)]
    names = [[found.names for found in split.values()] for split in splits]
    assert names[0] == names[1] != names[2]
    assert len({name for part in names[0] for name in part}) == 12
    assert splits[0]["train"].images.shape == (8, 84, 84, 3)
    with pytest.raises(ValueError, match="need 15 classes"):
        images.load_classes(str(tmp_path))


def test_the_cache_is_mapped_and_notices_changes(tmp_path, monkeypatch):
    root = class_folders(tmp_path)
    assert isinstance(images.load_classes(str(root))["train"].images, np.memmap)
    with monkeypatch.context() as patch:
        patch.setattr(pictures, "decode", None)
        patch.setattr(cache, "digests", None)
        images.load_classes(str(root))
    first = min((root / "train").rglob("*.png"))
    before = first.stat()
    save(first, np.full(SHAPE, 7, np.uint8))
    os.utime(first, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (images.load_classes(str(root))["train"].images[0] == 7).all()


def _pickled(root):
    shutil.rmtree(root / "val")
    np.savez(root / "val.npz", images=np.array([{}], object), labels=[0])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / "val/class 3/bad.jpg").write_text("no"), "bad.jpg is not an image"),
        (lambda root: os.truncate(root / "val/class 3/0.png", 80), "0.png is a broken image"),
        (
            lambda root: Image.new("1", (20_000, 20_000)).save(root / "val/class 3/big.png"),
            "big.png is too large",
        ),
        (lambda root: save(root / "val/loose.png", picture(0)), "loose.png is not in a class"),
        (
            lambda root: shutil.copytree(root / "val/class 3", root / "test/class 3"),
            "'class 3' is in both",
        ),
        (
            lambda root: (shutil.rmtree(root / "val"), (root / "val.zip").write_text("no")),
            "val.zip cannot be read",
        ),
        (lambda root: (root / "val.zip").write_text("no"), "are the same split"),
        (lambda root: (root / "val/class 3/up").symlink_to(root / "val"), "links back"),
        (_pickled, "val.npz is not an .npz file of plain"),
    ],
)
def test_faults_name_the_file(tmp_path, damage, message):
    damage(root := class_folders(tmp_path))
    with pytest.raises(ValueError, match=message):
        images.load_classes(str(root))


def test_a_pickle_is_refused(tmp_path):
    (tmp_path / "data.pkl").write_bytes(pickle.dumps([1]))
    with pytest.raises(ValueError, match="is not a folder"):
        files.opened(tmp_path / "data.pkl")


def test_unlabelled_pictures(tmp_path):
    for i in range(20):
        save(tmp_path / f"{i}.png", picture(i))
    splits = images.load_pictures(str(tmp_path), 8)
    assert [len(part) for part in splits.values()] == [16, 2, 2]
    assert len({image.tobytes() for part in splits.values() for image in part}) == 20


def test_an_npz_keeps_its_classes_after_being_read_without_them(tmp_path):
    np.savez(path := tmp_path / "a.npz", images=[*map(picture, range(15))], labels=range(15))
    images.load_pictures(str(path), 8)
    assert [len(s.names) for s in images.load_classes(str(path), 8, 3).values()] == [5, 5, 5]


@pytest.mark.parametrize("labels", [[0, -1, 1, 2], [0, np.nan, 1, 2], [b"a", b"", b"b", b"c"]])
def test_images_without_a_class_join_none(tmp_path, labels):
    np.savez(tmp_path / "test.npz", images=[*map(picture, range(4))], labels=labels)
    test = images.load_classes(str(tmp_path))["test"]
    assert test.labels.tolist() == [0, 1, 2] and "'" not in test.names[0]
    np.testing.assert_array_equal(test.images, [*map(picture, (0, 2, 3))])


def test_npz_files_that_are_refused(tmp_path):
    for split in "train", "test":
        np.savez(tmp_path / f"{split}.npz", images=[*map(picture, range(4))], labels=range(4))
    with pytest.raises(ValueError, match="have the same labels"):
        images.load_classes(str(tmp_path))
    with (tmp_path / "test.npz").open("wb") as file:
        np.save(file, picture(0))
    with pytest.raises(ValueError, match=r"test.npz is not an .npz file.*numpy.savez"):
        images.load_classes(str(tmp_path))
