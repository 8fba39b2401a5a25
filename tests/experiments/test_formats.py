"""What released versions stored still opens, tests and resumes."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import camml_jax
from camml_experiments import binaries, report
from camml_jax import Plan
from camml_jax.meta import trees
from camml_jax.runs import checkpoints, migrations, training
from camml_jax.runs.trust import problem_class
from tests.experiments.running import noisy_classes

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.mark.parametrize("name", ["format1", "format2"])
def test_a_stored_run_opens_whole(name, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "run")
    run, stored = camml_jax.load(folder), checkpoints.restore(folder)
    assert len(jax.tree.leaves(training.restored(stored, run.recipe))) == len(stored.arrays)
    x = np.float32([[-2], [0.5], [3]])
    expected = json.loads((folder / "predictions.json").read_text())
    np.testing.assert_allclose(run.adapt(x, np.sin(x))(x + 1)[:, 0], expected, rtol=1e-4)
    assert "caml_gap" in report.table({"old": report.read(folder)})

    (notes,) = folder.glob("checkpoints/*/notes/metadata")
    notes.write_text(json.dumps(json.loads(notes.read_text()) | {"format": 3}))
    with pytest.raises(ValueError, match=r"has format 3.*upgrade"):
        camml_jax.load(folder)


@pytest.mark.parametrize("layout", json.loads((FIXTURES / "format1_layouts.json").read_text()))
def test_every_array_of_format_1_finds_its_place(layout):
    arrays = {path: np.empty(shape) for path, shape in layout["arrays"].items()}
    arrays, notes = migrations.from_format_1(arrays, layout)
    plan = Plan.stored(problem_class(notes["kind"], False), notes["settings"])
    state = training.template(plan.problem.recipe(plan, notes["shape"]))
    wanted = trees.pick({"state": state, "best": state.params})
    assert {path: x.shape for path, x in arrays.items()} == {p: x.shape for p, x in wanted.items()}


@pytest.fixture
def classifier(tmp_path):
    """A format 1 run and its pre-training, on nine classes that were split by a seed."""
    data = noisy_classes(tmp_path / "data", range(9))
    folder = shutil.copytree(FIXTURES / "format1_classify", tmp_path / "run")
    for path in folder / "settings.json", *folder.rglob("notes/metadata"):
        path.write_text(path.read_text().replace('"DATA"', json.dumps(str(data))))
    return folder, data


def test_a_format_1_classifier_tests_and_resumes_and_says_what_it_cannot_know(classifier, caplog):
    folder, data = classifier
    before = report.read(folder)
    tested = binaries.main("classify", "--eval_only", f"--workdir={folder}")
    assert tested["scores"] == pytest.approx(before["scores"]) and not tested["split_is_certain"]
    assert "cannot be recovered for certain" in caplog.text
    assert not [*folder.glob("*.1.png")]

    flags = "--method=maml --ways=3 --queries=3 --width=2 --inner_steps=1 --eval_inner_steps=1"
    flags += f" --eval_tasks=4 --val_tasks=30 --pretrain_steps=2 --data={data} --workdir={folder}"
    assert binaries.main("classify", *flags.split(), "--steps=3")["steps_taken"] == 3
    assert checkpoints.restore(folder).notes["split"]["recovered"]
    assert camml_jax.load(folder / "pretraining").plan.method.prototypes


def test_a_format_1_split_that_has_changed_is_refused(classifier):
    folder, data = classifier
    noisy_classes(data, [10])
    with pytest.raises(ValueError, match="did not store its split, and it cannot be recovered"):
        binaries.main("classify", "--eval_only", f"--workdir={folder}")
