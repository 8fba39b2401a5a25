import csv
import io
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import camml_jax
from camml_experiments import binaries, cli, predict, presets, report
from camml_jax.meta import trees
from camml_jax.problems import Classify, labelling
from camml_jax.runs import checkpoints, records
from camml_jax.tasks import ClassSampler, Examples, ImageEpisodes
from tests import plans
from tests.experiments.running import assert_same_arrays, child, finish
from tests.samples import class_folders, picture, save

BRIEF = [
    "--steps=3",
    "--inner_steps=1",
    "--eval_inner_steps=1",
    "--eval_tasks=4",
    "--val_tasks=2",
]
KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--shotz=1", "Unknown command line flag 'shotz'"),
        ("--shots=0", "shots must be from 1"),
        ("--inner_rate=nan", "inner_rate must be"),
        ("--method=camel", "unknown method 'camel'"),
        ("--preset=worst", "--preset=worst"),
        ("--data=no/such/folder", "no/such/folder does not exist"),
        ("--data=mini_imagenet", "give --data=mini_imagenet:PATH"),
        ("--data={}", "need 5 classes, but the train split has 3"),
        ("--data={} --ways=2", "need 16 examples a class"),
        ("--data={} --ways=2 --queries=1 --factors=7", "cannot be split into 7"),
        ("--eval_only", "holds no run"),
        ("--method=maml --fixed_curvature=-1", "--fixed_curvature=-1.0 cannot act"),
        ("--pretrain_dir=shared", "it needs --pretrain_steps"),
        ("--method=prototypes_gap", "takes no inner steps"),
        ("--data={} --ways=2 --queries=1 --split_seed=3", "--split_seed=3 cannot act"),
        ("--seeds=0,x", "different whole numbers"),
        ("--data={} --ways=2 --queries=1 --rule=no_such:rule", "cannot load no_such:rule"),
        ("--data={} --ways=2 --queries=1 --pretrain_steps=1 --pretrain_dir={run}", "own --workdir"),
    ],
)
def test_bad_input_gets_one_line(flags, cause, tmp_path, monkeypatch):
    flags = flags.format(class_folders(tmp_path / "data"), run=tmp_path / "run").split()
    monkeypatch.setattr(sys, "argv", ["camml-classify", f"--workdir={tmp_path / 'run'}", *flags])
    monkeypatch.setattr(cli, "_log_to_terminal", lambda: None)
    with pytest.raises(SystemExit) as stop:
        binaries.classify()
    assert cause in stop.value.code and "\n" not in stop.value.code
    assert not (tmp_path / "run" / "settings.json").exists()


def test_help_lists_flags_and_presets_without_jax():
    text = finish(child("graph", "--help"))
    assert text.startswith("Example: camml-graph") and "\nCurvature:\n" in text
    assert "--fanout" in text and "5way_1shot" in text and "--env" not in text
    code = "from camml_experiments import binaries, predict, report\n"
    code += "try: binaries.main('rl', '--help')\nexcept SystemExit: pass\n"
    code += "import sys; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    flags = (
        f"--data={class_folders(folder / 'data')}",
        f"--workdir={folder}",
        "--ways=3",
        "--queries=2",
        "--width=8",
    )
    return folder, binaries.main(
        "classify", *BRIEF, *flags, "--factors=2", "--pretrain_steps=2", "--flip", "--crop"
    )


def test_classification_learns_from_its_pretraining(classifier):
    folder, results = classifier
    assert results["mean"] > 0.9 and results["normalisation"] == "inductive"
    kernels = [
        checkpoints.restore(run).arrays["best/model/params/backbone/conv_1/kernel"]
        for run in (folder, folder / "pretraining")
    ]
    assert 0 < np.abs(kernels[0] - kernels[1]).max() < 0.01


def test_predict_takes_any_classes_and_ignores_their_names(classifier, tmp_path, capsys):
    names = ["=SUM(A1)", 'é, "quoted"', *(f"class {i}" for i in range(10))]
    for label, name in enumerate(names):
        for i in range(1 + label % 3):
            save(tmp_path / "support" / name / f"{i}.png", picture(100 + label, i))
        save(tmp_path / "query" / f"{label:02}.PNG", picture(100 + label))

    def labelled():
        predict.main(
            [
                "",
                f"--workdir={classifier[0]}",
                *(f"--{n}={tmp_path / n}" for n in ("support", "query")),
            ]
        )
        return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))

    before = labelled()
    assert [row["label"] for row in before] == ["'=SUM(A1)", *names[1:]]
    shutil.move(tmp_path / "support" / names[0], tmp_path / "support" / "zebra")
    after = labelled()
    assert [row["label"] for row in after] == ["zebra", *names[1:]]
    np.testing.assert_allclose(
        *([float(row["probability"]) for row in rows] for rows in (before, after)), atol=2e-4
    )


def test_a_query_is_the_same_alone_and_padding_is_ignored(classifier):
    run, images = (
        camml_jax.load(classifier[0]),
        jnp.stack([picture(i) / 127.5 - 1 for i in range(9)]),
    )
    together = run.adapt(images[:3], np.eye(3))(images[3:])
    padded = run.adapt(images[:4], np.eye(4, 3))
    np.testing.assert_allclose(padded(images[4:5])[0], together[1], atol=1e-4)


def test_queries_are_labelled_alike_in_parts(classifier, monkeypatch):
    run, images = camml_jax.load(classifier[0]), [picture(i % 3, i) for i in range(8)]
    whole = run.classify(images[:3], "abc", images[3:])
    monkeypatch.setattr(labelling, "_QUERIES_AT_ONCE", 3)
    parts = run.classify(images[:3], "abc", images[3:])
    assert parts[0] == whole[0] == [*"abcab"]
    np.testing.assert_allclose(parts[1], whole[1], atol=1e-4)


def test_report_draws_what_curvature_does(classifier, tmp_path):
    report.main(["", str(classifier[0]), f"--out={tmp_path}", "--tasks=2", "--figures=svg"])
    (figure,) = tmp_path.glob("curvature-*.svg")
    assert "mathdefault" not in figure.read_text()
    assert "component 1" in figure.read_text() and (tmp_path / "adaptation.svg").exists()


def test_a_checkpoint_is_tested_on_other_data(classifier, tmp_path):
    folder = shutil.copytree(classifier[0], tmp_path / "run")
    np.savez(
        tmp_path / "test.npz",
        images=np.stack([picture(50 + i // 4, i)[..., 0].repeat(2, 0) for i in range(8)]),
        labels=np.arange(8) // 4,
    )
    results = binaries.main(
        "classify", f"--workdir={folder}", "--eval_only", f"--data={tmp_path}", "--ways=2"
    )
    assert results["flags"]["width"] == 8 and results["trained_on"] != results["flags"]["data"]
    assert_same_arrays(folder, classifier[0])


@pytest.mark.parametrize(
    "flags",
    [
        {"method": "maml_gap", "head": "per_class", "transductive": True, "bfloat16": True},
        {"method": "control_approx_gap_anil", "head": "shared", "backbone": "resnet12"},
        {
            "method": "maml_meta_curvature_meta_sgd_per_step",
            "inner_steps": 2,
            "multi_step_loss": True,
        },
        {"method": "caml_prototypes"},
    ],
)
def test_other_methods_take_real_steps(flags):
    small = {"width": 4, "factors": 2, "ways": 2, "inner_steps": 1}
    recipe = plans.recipe(Classify, (16, 16, 3), **small | flags)
    sampler = ClassSampler.create(np.arange(8) // 4, "ab", "train", ways=2, shots=1, queries=2)
    tasks = ImageEpisodes.of(np.stack([picture(i) for i in range(8)]), sampler).sample(KEY[None])
    before = jax.jit(recipe.init)(KEY)
    after, metrics = jax.jit(recipe.learner.meta_step)(before, tasks)
    assert np.isfinite(metrics["loss"]) and after.skipped == 0
    assert any(
        (a != b).any()
        for a, b in zip(*(jax.tree.leaves(s.params) for s in (before, after)), strict=True)
    )


@pytest.mark.parametrize("name", presets.ABLATIONS)
def test_each_ablation_removes_what_it_names(name):
    recipe = plans.recipe(Classify, (16, 16, 3), **presets.ABLATIONS[name])
    params = jax.eval_shape(recipe.init, KEY).params
    paths = " ".join(trees.pick(params))
    assert ("mlp" in paths) == ("cgs" in name or name == "no_attention")
    assert ("lstm" in paths) == (name in ("mm_cus", "mm_cus_no_rates", "no_attention"))
    assert ("/rates/" in paths) == (name in ("mm_cus", "mm_cus_no_directions", "no_attention"))
    assert paths.count("/curvature") == (0 if "fixed" in name else 1 if name == "sm" else 4)
    assert ("attention" in paths) == (name != "no_attention")
    support = Examples(jnp.zeros((2, 16, 16, 3)), jnp.eye(2))
    assert jax.eval_shape(recipe.learner.adapt, params, support)["params"]["head"][
        "bias"
    ].shape == (2,)


def test_completion(tmp_path):
    data = f"--data={class_folders(tmp_path / 'data')}"
    flags = *BRIEF, data, "--image_size=8", "--method=maml", "--width=8", "--depth=1"
    plain = binaries.main("complete", *flags, f"--workdir={tmp_path / 'plain'}", "--nosmooth")
    assert plain["by_step"][1] < plain["by_step"][0]
    smooth = binaries.main("complete", *flags, f"--workdir={tmp_path}")
    assert smooth["mean"] < plain["mean"] and (tmp_path / "completions.png").exists()


def test_training_on_graphs_learns_which_features_matter(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(40 * 12) // 12
    # Three features tell the classes apart, and thirty are noise that swamps them.
    telling = rng.choice([-1, 1], (40, 3))[labels] * rng.uniform(0.8, 1, (40, 3))[labels]
    features = sparse.csr_array(np.hstack([telling, rng.choice([-1, 1], (len(labels), 30))]))
    parts = {f"features_{n}": getattr(features, n) for n in ("data", "indices", "indptr", "shape")}
    np.savez(tmp_path / "graph", senders=[0], receivers=[1], labels=labels, **parts)
    flags = "--method=maml --depth=1 --fanout=1 --eval_every=300 --outer_rate=0.1 --validate_start"
    results = binaries.main(
        "graph", *flags.split(), f"--data={tmp_path}/graph.npz", f"--workdir={tmp_path}/run"
    )
    untrained = records.read_metrics(tmp_path / "run")[0]["validation"]
    assert results["validation"] > untrained + 0.15 and results["mean"] > 0.8


def test_navigation_on_one_device_and_on_two(tmp_path):
    flags = [
        *BRIEF,
        "--method=maml",
        "--width=8",
        "--depth=1",
        "--horizon=10",
        "--meta_batch=2",
        "--epochs=1",
    ]
    results = binaries.main("rl", *flags, f"--workdir={tmp_path / 'one'}")
    assert (
        results["metric"] == "return"
        and results["backend"] == "point"
        and (tmp_path / "one/paths.png").exists()
    )
    finish(child("rl", *flags, f"--workdir={tmp_path / 'two'}", JAX_NUM_CPU_DEVICES="2"))
    assert_same_arrays(tmp_path / "one", tmp_path / "two", 1e-3)


@pytest.mark.parametrize(
    ("kind", "flag", "missing", "extra"),
    [
        ("rl", "--seed=0", "brax", "rl"),
        ("classify", "--data=tfds:mnist", "tensorflow_datasets", "tfds"),
    ],
)
def test_a_missing_extra_is_named(kind, flag, missing, extra):
    code = f"import sys; sys.modules['{missing}'] = None\n"
    code += f"from camml_experiments import binaries; binaries.{kind}()"
    stopped = subprocess.run([sys.executable, "-c", code, flag], capture_output=True, text=True)
    assert stopped.returncode == 1 and stopped.stderr.strip().endswith(
        f"install camml-jax[{extra}]"
    )
