"""Features against the `transformers` library. It downloads models: run `make test-pretrained`."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from camml_jax import pretrained

MODELS = [
    "facebook/dinov2-small",
    "facebook/dinov2-with-registers-small",
    "google/vit-base-patch16-224",
]


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photographs"), np.random.default_rng(0)
    for name, size in {
        "wide.jpg": (1600, 1200),
        "tall.png": (301, 457),
        "small.png": (32, 32),
    }.items():
        blots = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8))
        blots.resize(size).save(folder / name)
    return sorted(folder.iterdir())


def expected_tokens(name, pixels):
    model = transformers.AutoModel.from_pretrained(name).eval()
    options = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
    with torch.inference_mode():
        return model(pixels, **options).last_hidden_state.numpy()


def assert_features_match(name, photographs, side=0, **sizes):
    kind = transformers.ViTImageProcessorPil if "vit" in name else transformers.BitImageProcessorPil
    images = [Image.open(path) for path in photographs]
    pixels = kind.from_pretrained(name, **sizes)(images, return_tensors="pt").pixel_values
    tokens = expected_tokens(name, pixels)
    model = pretrained.load(f"hf:{name}", side, exact=True)
    expected = np.hstack([tokens[:, 0], tokens[:, 1 + model.network.registers :].mean(1)])
    found = model.embed(photographs)
    print(f"{name} at {pixels.shape[-1]} pixels: {np.abs(found - expected).max():.1e}")
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
    return expected


@pytest.mark.parametrize("name", MODELS)
def test_features_of_files(name, photographs):
    expected = assert_features_match(name, photographs)
    fast = pretrained.load(f"hf:{name}").embed(photographs)
    errors = np.linalg.norm(fast - expected, axis=1) / np.linalg.norm(expected, axis=1)
    print(f"{name} by default, relative: {errors.max():.1e}")
    assert errors.max() < 0.05


@pytest.mark.parametrize("name", MODELS)
def test_another_size(name, photographs):
    sizes = {"size": 112} if "vit" in name else {"size": {"shortest_edge": 128}, "crop_size": 112}
    assert_features_match(name, photographs, 112, **sizes)


def test_a_saved_classifier_with_the_giant_models_gated_layers(tmp_path, photographs):
    torch.manual_seed(0)
    config = transformers.Dinov2Config(
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        use_swiglu_ffn=True,
        qkv_bias=False,
        initializer_range=0.2,
        image_size=56,
    )
    transformers.Dinov2ForImageClassification(config).save_pretrained(tmp_path)
    transformers.BitImageProcessorPil().save_pretrained(tmp_path)
    assert_features_match(str(tmp_path), photographs)
