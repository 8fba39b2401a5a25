import numpy as np
import pytest
from scipy import stats

from camml_experiments import curvature_figures, presets, published, report
from camml_jax.data.benchmarks import BENCHMARKS
from camml_jax.problems import Classify, Reinforcement, Sinusoid
from camml_jax.runs import records, scores
from tests import plans


def results(own_scores, problem=Sinusoid, test_tasks="abc", **settings):
    mean, ci95 = scores.interval(np.array(own_scores))
    return {
        "kind": problem.kind,
        "metric": problem.metric.name,
        "mean": mean,
        "ci95": ci95,
        "by_step": [mean],
        "ci95_by_step": [ci95],
        "steps_taken": 1,
        "flags": plans.plan(problem, **settings).settings,
        "test_tasks": test_tasks,
        "scores": own_scores,
    }


def test_a_paired_difference_is_students():
    first, second = [1.0, 5.0, 9.0, 2.0], [1.5, 5.7, 9.4, 2.8]
    low, high = stats.ttest_rel(second, first).confidence_interval()
    text = report.table({"a": results(first), "b": results(second, method="maml")})
    assert f"+0.6 ± {(high - low) / 2:.2g} from a (one seed)" in text


def test_runs_on_other_tasks_are_not_paired():
    runs = {"a": results([1.0, 2.0]), "b": results([1.0, 3.0], test_tasks="other", seed=1)}
    assert len(report.table(runs).splitlines()) == 4 and "from" not in report.table(runs)


def test_seeds_share_a_row_and_widen_its_interval():
    runs = {
        f"maml-{seed}": results([1.0 + seed] * 50, method="maml", seed=seed) for seed in range(3)
    }
    (row,) = report.table(runs).splitlines()[2:]
    assert row.startswith("| maml ") and f"2 ± {stats.t.ppf(0.975, 2) / 3**0.5:.2g}" in row


def test_intervals_cover_the_truth_when_seeds_and_tasks_both_vary():
    rng = np.random.default_rng(0)

    def covers():
        tasks = rng.normal(size=100)
        first, second = tasks + rng.normal(0, 0.2, (2, 3, 1)) + rng.normal(0, 0.5, (2, 3, 100))
        found = scores.interval(first), scores.difference(first, second)
        return [abs(mean) < half for mean, half in found]

    assert np.mean([covers() for _ in range(1000)], axis=0) == pytest.approx(0.95, abs=0.025)


def benchmark_run(name="mini_imagenet", tested=None, examples=(38_400, 12_000), **settings):
    paper = presets.CLASSIFY["caml_mini_imagenet_conv4_1shot"] | {"data": tested or name}
    return results([0.5, 0.6], Classify, **paper | settings) | {
        "trained_on": name,
        "split_is_certain": True,
        "classes": BENCHMARKS[name].splits | {"test": BENCHMARKS[tested or name].splits["test"]},
        "examples": dict(zip(("train", "test"), examples, strict=True)),
    }


def test_a_published_figure_needs_the_real_split_and_protocol():
    assert published.figure(benchmark_run()) == pytest.approx(0.5466)
    across = benchmark_run(tested="cub_gap", examples=(38_400, 2953), method="gap", width=128)
    assert published.figure(across) == pytest.approx(0.4474)
    reshuffled = benchmark_run()
    reshuffled["classes"]["test"][0] = reshuffled["classes"]["train"][0]
    for run in (
        reshuffled,
        benchmark_run(examples=(3200, 1000)),
        benchmark_run(transductive=False),
        benchmark_run(width=8),
        benchmark_run(generator=False),
    ):
        assert published.figure(run) is None


def test_navigations_figures_go_with_their_own_reward_and_horizon():
    def figure(**settings):
        return published.figure(results([1.0, 2.0], Reinforcement, **settings))

    plain = {"step_decay": 1.0, "noise_gain": 1.0}
    assert figure(method="maml", **plain) == -3.23
    assert figure(**plain) is None and figure(method="maml") is None
    assert figure(**presets.RL["paper"], method="maml") is None
    assert figure(**presets.RL["paper_navigation"]) == -7.91


def test_a_report_keeps_the_users_own_table(tmp_path):
    (tmp_path / "table.md").write_text("mine")
    records.write_results(tmp_path, results([1.0, 2.0]) | {"format": 1})
    for _ in range(2):
        report.main(["", str(tmp_path), f"--out={tmp_path}", "--tasks=0", "--figures=pdf"])
    assert (tmp_path / "table.md").read_text() == "mine"
    assert {p.name for p in tmp_path.glob("[ta]*")} == {"table.md", "table.1.md", "adaptation.pdf"}


def test_features_before_and_after_share_one_projection():
    before = np.random.default_rng(0).normal(size=(20, 1)) * [1.0, 0, 0]
    points = curvature_figures.project_together(np.stack([before, before + np.array([0, 5, 0])]))
    np.testing.assert_allclose(np.linalg.norm(points[1] - points[0], axis=1), 5)
