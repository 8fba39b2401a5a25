"""A user's problem, rule or backbone gets a whole run."""

import dataclasses
import shutil
import sys

import jax
import numpy as np
import pytest

import camml_jax
from camml_experiments import binaries, report
from camml_jax import Method, Schedule, meta, problems, tasks
from camml_jax.meta import trees
from camml_jax.runs import checkpoints, method
from tests import plans
from tests.experiments import own_parts
from tests.experiments.running import assert_same_arrays, sinusoid
from tests.meta.test_real_models import DATA, InLinen, InNNX
from tests.samples import class_folders

OWN = "tests.experiments.own_parts"
KEY = jax.random.key(0)


def test_an_nnx_model_with_dropout_resumes_exactly_and_is_reported_beside_linen(tmp_path):
    def fit(problem, name):
        schedule = Schedule(steps=60, eval_every=30, outer_rate=0.03, save_seconds=0)
        how = Method("maml", inner_steps=1, eval_inner_steps=1)
        return camml_jax.fit(problem, how, schedule, workdir=tmp_path / name)

    whole = fit(InNNX(), "nnx")
    assert len(whole.results["scores"]) == 12 and whole.results["mean"] < 0.5  # from over 4
    shutil.copytree(tmp_path / "nnx", tmp_path / "resumed")
    shutil.rmtree(tmp_path / "resumed/checkpoints/60")
    assert fit(InNNX(), "resumed").results["scores"] == whole.results["scores"]
    assert_same_arrays(tmp_path / "nnx", tmp_path / "resumed")
    assert "from nnx" in report.table({"nnx": whole.results, "linen": fit(InLinen(), "l").results})

    with pytest.raises(ValueError, match=r"needs the code .*InNNX.*trust_code"):
        camml_jax.load(tmp_path / "nnx")
    loaded = camml_jax.load(tmp_path / "nnx", problem=InNNX())
    np.testing.assert_array_equal(*(run.adapt(*DATA)(DATA.inputs) for run in (loaded, whole)))


@dataclasses.dataclass(frozen=True)
class Offsets(camml_jax.Problem):
    """A whole problem with no Flax in it: to find a number near 3, from one noisy look."""

    metric = camml_jax.Metric("closeness", higher_is_better=True)
    spread: float = camml_jax.option(0.1, "How far tasks lie from 3.")

    def read(self):
        spread = self.spread

        class Numbers(tasks.Episodes):
            def plan(self, key):
                return meta.Task(*[3 + spread * jax.random.normal(key)] * 2)

        episodes = dict.fromkeys(("train", "val", "test"), Numbers())
        return camml_jax.Data(episodes, baselines={"zero": lambda task: -abs(task.query)})

    def recipe(self, plan, shape):
        learner = camml_jax.learner(plan, lambda p, y: ((p - y) ** 2, {"closeness": -abs(p - y)}))
        return camml_jax.Recipe(None, learner, lambda key: learner.init(key, np.float32(0), 0.0))

    def defaults(self, method):
        return {"steps": 200, "outer_rate": 0.1, "eval_every": 10}


def test_a_new_problem_gets_flags_seeds_a_baseline_and_a_report(tmp_path, capsys):
    flags = "--method=maml", "--spread=0.01", "--seeds=0,1", f"--workdir={tmp_path / 'run'}"
    results = binaries.main("tests.experiments.test_own_parts:Offsets", *flags)
    assert -0.02 < results["mean"] < 0 and results["seeds"] == [0, 1]
    assert results["baseline"]["mean"] == pytest.approx(-3, abs=0.01)
    capsys.readouterr()
    report.main(["", str(tmp_path / "run"), f"--out={tmp_path}"])
    header, _, row, _ = capsys.readouterr().out.splitlines()
    cells = dict(
        zip(*([c.strip() for c in line.split("|")] for line in (header, row)), strict=True)
    )
    assert (cells["run"], cells["seeds"], cells["metric"]) == ("run", "2", "closeness")


def adapted(**settings):
    built = plans.recipe(problems.Sinusoid, plans.ONE_TO_ONE, method="maml", width=4, **settings)
    return jax.tree.leaves(jax.jit(lambda: built.learner.adapt(built.init(KEY).params, DATA))())


def test_a_rule_may_precondition_the_step_or_take_it():
    plain = adapted(inner_rate=0.02)
    for settings in {"rule": f"{OWN}:doubling"}, {"rule": own_parts.whole_step}:
        for own, wanted in zip(adapted(**settings), plain, strict=True):
            np.testing.assert_allclose(own, wanted, atol=1e-7)
    with pytest.raises(ValueError, match="--inner_rate cannot act"):
        adapted(rule=own_parts.whole_step, inner_rate=0.5)


def test_a_new_rule_for_the_method_flag_is_one_entry(monkeypatch):
    monkeypatch.setitem(method.RULES, "twice", lambda method: own_parts.doubling())
    built = plans.recipe(problems.Sinusoid, plans.ONE_TO_ONE, method="twice", width=4)
    own = jax.jit(lambda: built.learner.adapt(built.init(KEY).params, DATA))()
    np.testing.assert_allclose(jax.tree.leaves(own)[0], adapted(inner_rate=0.02)[0], atol=1e-7)


def test_a_workdir_imports_its_code_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(own_parts.__file__, "strangers.py")
    results = sinusoid("run", "--steps=20", "--rule=strangers:learned_rate")
    assert checkpoints.restore(tmp_path / "run").arrays["best/rule/step"] != 0
    del sys.modules["strangers"]
    for attempt in (
        lambda: camml_jax.load("run"),
        lambda: binaries.main("sinusoid", "--eval_only", "--workdir=run"),
    ):
        with pytest.raises(ValueError, match="importing it would run it"):
            attempt()
    run = camml_jax.load("run", rule=own_parts.learned_rate)
    assert "strangers" not in sys.modules and run.results["mean"] == results["mean"]
    assert camml_jax.load("run", trust_code=True).params.rule["step"] == run.params.rule["step"]


def test_a_backbone_with_batch_norm_is_pretrained_and_classifies(tmp_path):
    flags = "--method=maml --ways=3 --queries=2 --steps=2 --pretrain_steps=3 --eval_tasks=4"
    results = binaries.main(
        "classify",
        *flags.split(),
        f"--backbone={OWN}:backbone",
        f"--data={class_folders(tmp_path / 'data')}",
        f"--workdir={tmp_path / 'run'}",
    )
    stored = checkpoints.restore(tmp_path / "run/pretraining").arrays
    (mean,) = trees.pick(stored, "^best/model/batch_stats/backbone/.*mean$").values()
    assert results["mean"] > 0.8 and mean.any()


@pytest.mark.parametrize(
    ("problem", "shape", "backbone"),
    [
        (problems.Sinusoid, plans.ONE_TO_ONE, own_parts.curved_backbone),
        (problems.Classify, (8, 8, 3), own_parts.backbone),
        (problems.Graph, (3,), lambda manifold: camml_jax.nn.GCN((4,), manifold)),
        (problems.Reinforcement, (), own_parts.dense),
    ],
)
def test_caml_curves_any_problems_own_backbone_once(problem, shape, backbone):
    built = plans.recipe(problem, shape, backbone=backbone, factors=2)
    model = jax.eval_shape(built.init, KEY).params.model
    assert [x.shape for x in trees.pick(model, meta.CURVATURES).values()] == [(2,)]
