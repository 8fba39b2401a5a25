"""A run owns its split: whatever changes between launches, it never tests on what it has seen."""

import dataclasses
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import camml_jax
from camml_jax import Method, Schedule
from camml_jax.problems import Classify, Complete, Graph
from camml_jax.runs import driver, splits
from tests import plans
from tests.samples import graph_tables, save


@dataclasses.dataclass(frozen=True, kw_only=True)
class Quick(Classify):
    """The real reader and driver, around a learner that compiles in no time."""

    ways: int = camml_jax.option(2, "Ways.", may_change="in a test")
    queries: int = 1

    def recipe(self, plan, shape):
        learner = camml_jax.learner(plan, lambda p, data: (p**2, {"accuracy": p}))
        return camml_jax.Recipe(None, learner, lambda key: learner.init(key, jnp.ones(()), None))


def add_class(folder, identity, variants=range(3)):
    """Every pixel holds the class's true identity, which no renaming or moving can change."""
    for variant in variants:
        save(folder / f"{variant}.png", np.full((2, 2, 3), (identity, variant, 0), np.uint8))


def identities(data, split):
    episodes = data.episodes[split]
    first = np.asarray(episodes.sampler.members)[np.asarray(episodes.sampler.starts)]
    return {*np.asarray(episodes.resident)[first, 0, 0, 0].tolist()}


def pooled(root, count=10):
    for identity in range(count):
        add_class(root / f"class {identity}", identity)
    return root


def fit(workdir, eval_only=False, **settings):
    schedule = Schedule(steps=1, eval_tasks=2, val_tasks=2)
    method = Method("maml", inner_steps=1, eval_inner_steps=1)
    return camml_jax.fit(Quick(**settings), method, schedule, workdir=workdir, eval_only=eval_only)


def meddle(root, rng):
    """Changes the data as a user might, and returns what `--data` then is."""
    classes = sorted(root.iterdir())
    chosen, fresh = classes[rng.integers(len(classes))], int(rng.integers(100, 256))
    match rng.integers(10):
        case 0:
            add_class(root / f"{rng.choice(['a', 'z'])} {fresh}", fresh)
        case 1:
            shutil.rmtree(chosen)
        case 2:
            for number, folder in enumerate(rng.permutation(classes)):
                folder.rename(root / f"renamed {fresh} {number}")
        case 3:
            shutil.copytree(chosen, root / f"a copy {fresh}")
        case 4:
            return shutil.make_archive(root.with_name("zipped"), "zip", root)
        case 5:
            laid_out = root.with_name(f"laid out {fresh}")
            for number, folder in enumerate(rng.permutation(classes)):
                split = ("test", "val", "train")[min(number // 2, 2)]
                shutil.copytree(folder, laid_out / split / f"new name {number}")
            return laid_out
        case 6:
            add_class(chosen, np.asarray(Image.open(chosen / "0.png"))[0, 0, 0], [fresh])
    return root


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    run = fit(folder / "run", data=pooled(folder / "data"))
    return folder, run


def test_no_launch_tests_on_a_class_that_the_run_has_seen(trained, tmp_path, monkeypatch):
    folder, first = trained
    seen = identities(first.data, "train") | identities(first.data, "val")
    monkeypatch.setattr(
        driver.results, "test", lambda *args: {"flags": {}}
    )  # only the split counts
    rng, outcomes = np.random.default_rng(0), []
    for trial in range(30):
        home = shutil.copytree(folder, tmp_path / str(trial))
        for _ in range(2):
            flags = {"split_seed": rng.choice([0, 0, 0, 1]), "ways": rng.choice([2, 2, 3])}
            flags |= {"eval_only": rng.random() < 0.7, "data": meddle(home / "data", rng)}
            try:
                tested = identities(fit(home / "run", **flags).data, "test")
            except ValueError:
                outcomes.append("refused")
            else:
                outcomes.append("tested")
                assert not tested & seen, (trial, flags)
    assert min(outcomes.count("refused"), outcomes.count("tested")) >= 5


def test_results_list_the_classes_and_a_change_is_refused_by_name(trained, tmp_path):
    home = shutil.copytree(trained[0], tmp_path / "home")
    run, data, classes = home / "run", home / "data", trained[1].results["classes"]
    assert [len(classes[split]) for split in ("train", "val", "test")] == [6, 2, 2]
    assert fit(run, data=data).results["test_tasks"] == trained[1].results["test_tasks"]
    with pytest.raises(ValueError, match=r"was (trained|validated) on the test class 'class \d'"):
        fit(run, True, data=data, split_seed=1)

    add_class(data / classes["test"][0], int(classes["test"][0][-1]), [7])
    with pytest.raises(ValueError, match=f"examples of the class '{classes['test'][0]}' have"):
        fit(run, data=data)
    assert fit(run, True, data=data).results["test_tasks"] != trained[1].results["test_tasks"]
    add_class(data / "zebra", 99)
    with pytest.raises(ValueError, match="the class 'zebra' is new"):
        fit(run, data=data)


def test_a_pretraining_is_shared_only_on_its_own_split(tmp_path, monkeypatch):
    def start(name, **more):
        settings = {
            "data": tmp_path / "data",
            "ways": 2,
            "queries": 1,
            "image_size": 16,
            "width": 2,
        }
        problem = Classify(**settings, pretrain_steps=1, pretrain_dir=str(tmp_path / "shared"))
        plan = camml_jax.Plan.of(problem, Method("maml"), Schedule())
        return problem.warm_start(plan, camml_jax.meta.State.create({}, ()), tmp_path / name)

    pooled(tmp_path / "data")
    start("first")
    with monkeypatch.context() as patch:
        patch.setattr("jax.device_count", lambda: 4)
        start("on four devices")
    (tmp_path / "data/class 0").rename(tmp_path / "data/zebra")
    with pytest.raises(ValueError, match="the class 'zebra' is new"):
        start("second")


def test_a_class_copied_into_the_test_split_is_refused_at_the_first_launch(tmp_path):
    for identity, split in enumerate(["train", "train", "val", "val", "test"]):
        add_class(tmp_path / "data" / split / f"class {identity}", identity)
    add_class(tmp_path / "data/test/impostor", 1, range(1, 6))
    with pytest.raises(ValueError, match="'impostor' has the examples of 'class 1' in the train"):
        fit(tmp_path / "run", data=tmp_path / "data")


def test_a_few_duplicates_and_repeated_numbers_are_no_overlap():
    digests = np.random.PCG64(0).random_raw((3, 600))
    seen = splits.record(camml_jax.Data({}, classes={"train": {"0": digests[0]}}, source="a"))

    def overlap(name, own, source="b"):
        return splits.overlap(
            seen, camml_jax.Data({}, classes={"test": {name: own}}, source=source)
        )

    assert overlap("0", np.concatenate([digests[1], digests[0, :10]])) is None
    assert overlap("0", digests[1], source="a") and overlap("part", digests[0, :200])


def test_graphs_and_pictures_are_guarded_too(tmp_path):
    graph = plans.plan(Graph, data=graph_tables(tmp_path / "graph"), backbone="gcn").problem
    reseeded = dataclasses.replace(graph, split_seed=1).read()
    assert "the test class" in splits.overlap(splits.record(graph.read()), reseeded)

    pictures = Complete(data=pooled(tmp_path / "pictures", 20), image_size=2, shots=1)
    before = splits.record(pictures.read())
    assert splits.overlap(before, pictures.read()) is None
    add_class(tmp_path / "pictures/a", 99)
    assert "many of the test examples" in splits.overlap(before, pictures.read())
