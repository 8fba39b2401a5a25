"""Meta-training on a pretrained model's features, or on a user's own embeddings."""

import numpy as np
import pytest

import camml_jax
from camml_experiments import binaries
from camml_jax.problems import Classify
from tests.samples import class_folders, picture, tiny_model


def embeddings(path):
    """Four coordinates tell classes apart, under noise in eight others and a common offset."""
    rng, labels = np.random.default_rng(0), np.arange(60 * 16) // 16
    telling = rng.normal(size=(60, 4))[labels] + rng.normal(0, 0.1, (len(labels), 4))
    noise = rng.normal(0, 1.5, (len(labels), 8))
    np.savez(path, embeddings=np.hstack([telling, noise]) + 3, labels=labels)
    return path


def test_a_learned_metric_beats_the_nearest_mean_that_it_starts_as(tmp_path):
    flags = f"--data={embeddings(tmp_path / 'own.npz')}", "--method=maml", "--eval_tasks=100"
    start = binaries.main("classify", *flags, "--steps=0", f"--workdir={tmp_path / 'start'}")
    (centred,) = (row for row in start["baselines"] if row["name"] == "centred nearest mean")
    assert start["by_step"][0] == pytest.approx(centred["mean"], abs=1e-3)
    trained = binaries.main(
        "classify", *flags, "--outer_rate=0.01", f"--workdir={tmp_path / 'run'}"
    )
    assert trained["mean"] > trained["baseline"]["mean"] + 0.3


def test_a_run_on_a_model_records_it_and_labels_images(tmp_path):
    model, data = tiny_model(tmp_path / "model"), class_folders(tmp_path / "data")
    flags = f"--backbone={model} --data={data} --workdir={tmp_path / 'run'} --method=prototypes"
    flags = [*flags.split(), "--ways=3", "--queries=2", "--steps=2", "--val_tasks=4"]
    assert binaries.main("classify", *flags, "--eval_tasks=4")["revision"]
    images = [picture(i % 3, i) for i in range(6)]
    assert camml_jax.load(tmp_path / "run").classify(images[:3], "abc", images[3:])[0] == [*"abc"]

    tiny_model(model, seed=1)
    with pytest.raises(ValueError, match="its revision was"):
        binaries.main("classify", *flags)
    with pytest.raises(ValueError, match="has changed since the run was trained"):
        binaries.main("classify", "--eval_only", f"--workdir={tmp_path / 'run'}")


def test_embeddings_take_no_backbone(tmp_path):
    with pytest.raises(ValueError, match="holds embeddings, not images"):
        Classify(data=embeddings(tmp_path / "own.npz"), backbone="hf:owner/model")
