import hashlib
import http.server
import os
import shutil
import threading
import time

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file
from scipy import special

from camml_jax import pretrained
from camml_jax.data import images
from tests.samples import class_folders, picture, save, tiny_model

COMMIT = "ab" * 20


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


def by_the_book(folder, pixels):
    """The tiny model's features for one image, in float64."""
    stored = load_file(folder / "model.safetensors")
    w = {name.removeprefix("encoder.layer.0."): np.float64(x) for name, x in stored.items()}

    def norm(x, name):
        scaled = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
        return scaled * w[f"{name}.weight"] + w[f"{name}.bias"]

    def dense(x, name):
        return np.tensordot(x, w[f"{name}.weight"].T, x.ndim - 1) + w[f"{name}.bias"]

    image = (pixels / 255 - 0.5) / 0.25
    patches = np.array([image[r : r + 8, c : c + 8].swapaxes(0, 1) for r in (0, 8) for c in (0, 8)])
    x = dense(patches, "embeddings.patch_embeddings.projection")
    x = np.vstack([w["embeddings.cls_token"][0], x]) + w["embeddings.position_embeddings"][0]
    parts = [dense(norm(x, "norm1"), f"attention.attention.{p}") for p in ("query", "key", "value")]
    heads = zip(*(np.hsplit(part, 2) for part in parts), strict=True)
    mixed = np.hstack([special.softmax(q @ k.T / 4, 1) @ v for q, k, v in heads])
    x += w["layer_scale1.lambda1"] * dense(mixed, "attention.output.dense")
    hidden = dense(norm(x, "norm2"), "mlp.fc1")
    x += w["layer_scale2.lambda1"] * dense(hidden * special.ndtr(hidden), "mlp.fc2")
    x = norm(x, "layernorm")
    return np.r_[x[0], x[1:].mean(0)]


def test_features_of_the_centre_of_each_image(model):
    given = [picture(0), np.pad(picture(1), [(0, 0), (4, 4), (0, 0)])]
    expected = [by_the_book(model, picture(i)) for i in range(2)]
    found = pretrained.load(str(model), exact=True).embed(given)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_allclose(pretrained.load(f"hf:{model}").embed(given), expected, atol=0.05)


def test_the_border_is_cropped_unless_it_is_asked_for(model):
    smaller = shutil.copytree(model, model.with_name("smaller"))
    sizes = smaller / "preprocessor_config.json"
    sizes.write_text(sizes.read_text().replace('"shortest_edge": 16', '"shortest_edge": 20'))
    framed = np.pad(picture(0), [(2, 2), (2, 2), (0, 0)])
    for border, image in (False, framed), (True, picture(0)):
        (found,) = pretrained.load(str(smaller), border=border).batches([image])
        np.testing.assert_array_equal(found[0], picture(0))


def test_each_image_is_embedded_once(model, tmp_path, monkeypatch):
    root = class_folders(tmp_path / "data")
    splits, revision = pretrained.embed_classes(str(root), str(model))
    for split, found in images.load_classes(str(root)).items():
        assert splits[split].names == found.names
        np.testing.assert_array_equal(splits[split].labels, found.labels)
        np.testing.assert_array_equal(splits[split].digests, found.digests)
        expected = [by_the_book(model, pixels) for pixels in found.images]
        np.testing.assert_allclose(splits[split].features, expected, atol=0.05)

    other = pretrained.embed_classes(str(root), str(tiny_model(tmp_path / "other", seed=1)))
    assert other.revision != revision
    assert not np.allclose(other.splits["val"].features, splits["val"].features, atol=0.5)

    counts = []

    def count(_, pixels):
        counts.append(len(pixels))
        return np.zeros((len(pixels), 64), np.float32)

    monkeypatch.setattr(pretrained.Backbone, "embed_pixels", count)
    save(root / "val/class 5/new.png", picture(50))
    again = pretrained.embed_classes(shutil.make_archive(root, "zip", root), str(model)).splits
    np.testing.assert_array_equal(again["val"].features[:-1], splits["val"].features)
    assert counts == [1]


def test_embeddings_of_ones_own(tmp_path):
    rows, labels = np.arange(24.0).reshape(12, 2), np.arange(12) % 6
    np.savez(path := tmp_path / "own.npz", embeddings=rows, labels=labels, class_names=[*"abcdef"])
    splits, revision = pretrained.embed_classes(str(path), None, ways=2)
    assert revision is None and sorted(n for s in splits.values() for n in s.names) == [*"abcdef"]
    for found in splits.values():
        numbers = (found.features[:, 0] / 2).astype(int) % 6
        assert [found.names[label] for label in found.labels] == ["abcdef"[i] for i in numbers]
    np.savez(path, features=np.where(rows == 7, 1e39, rows), labels=labels)
    with pytest.raises(ValueError, match="row 3 of `features` is not finite"):
        pretrained.embed_classes(str(path), None)
    with pytest.raises(ValueError, match="holds images, not embeddings"):
        pretrained.embed_classes(str(class_folders(tmp_path / "images")), None)


def test_models_that_cannot_be_used(model, tmp_path):
    with pytest.raises(ValueError, match="multiple of 8"):
        pretrained.load(str(model), 20)
    with pytest.raises(OSError, match="as hf:OWNER/MODEL"):
        pretrained.load("facebook/dinov2-small")
    copy = shutil.copytree(model, tmp_path / "copy")
    os.truncate(copy / "model.safetensors", 9000)
    with pytest.raises(ValueError, match="is cut short"):
        pretrained.load(str(copy)).embed([picture(0)])
    (copy / "config.json").write_text('{"model_type": "resnet"}')
    with pytest.raises(ValueError, match="is a resnet model"):
        pretrained.load(str(copy))
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    with pytest.raises(OSError, match=r"has no model\.safetensors"):
        pretrained.load(str(copy))


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    """Serves the tiny model as a/tiny. Set its `fault` to "cut" or "down"."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            if server.fault == "down":
                return b""
            known = self.path.startswith("/a/tiny/")
            data = (model / self.path.rpartition("/")[2]).read_bytes() if known else b""
            self.send_response(200 if known else 404)
            self.send_header(
                "X-Repo-Commit" if known else "X-Error-Code", COMMIT if known else "RepoNotFound"
            )
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.send_header("Content-Length", len(data))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD()[: 9000 if server.fault == "cut" else None])

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fault, address = None, f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(time, "sleep", lambda _: None)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_downloads(hub, model):
    with pytest.raises(OSError, match="check the model's name"):
        pretrained.load("hf:a/unknown")
    for hub.fault, file in ("down", "config.json"), ("cut", "model.safetensors"):
        with pytest.raises(OSError, match=f"{file} of a/tiny could not be downloaded"):
            pretrained.load("hf:a/tiny")
    for hub.fault, name in (
        (None, "hf:a/tiny"),
        ("down", "hf:a/tiny"),
        ("down", f"hf:a/tiny@{COMMIT}"),
    ):
        folder, revision = pretrained.load(name).snapshot
        assert revision == COMMIT
        assert (folder / "model.safetensors").read_bytes() == (
            model / "model.safetensors"
        ).read_bytes()
