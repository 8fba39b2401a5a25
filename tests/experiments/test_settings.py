"""Flags, presets and defaults, which Python and the binaries share."""

import pytest

from camml_experiments import presets
from camml_experiments.request import from_flags
from camml_jax import Method, Plan, Schedule
from camml_jax.problems import Classify, Reinforcement, Sinusoid
from camml_jax.runs import records
from camml_jax.runs.trust import problem_class
from tests import plans


def launch(problem, *flags):
    return from_flags(problem, presets.BY_KIND[problem.kind], ["", *flags], "").launches[0]


def planned(problem, *flags):
    plan = plans.plan(problem, **launch(problem, *flags).settings)
    plan.refuse_idle({})
    return plan


def test_a_flag_overrides_its_preset_and_every_preset_acts():
    for kind, known in presets.BY_KIND.items():
        for name, preset in known.items():
            plan = planned(problem_class(kind, False), f"--preset={name}", "--steps=7")
            assert plan.settings.items() >= (preset | {"steps": 7}).items()


@pytest.mark.parametrize("kind", presets.BY_KIND)
@pytest.mark.parametrize("method", ["caml", "maml", "gap"])
def test_python_and_the_binaries_share_their_defaults(kind, method):
    problem = problem_class(kind, False)
    in_python = Plan.of(problem(), Method(method), Schedule(steps=7))
    assert in_python == planned(problem, f"--method={method}", "--steps=7")


def test_the_order_of_a_methods_words_changes_nothing():
    for first, second in ("gap_caml", "caml_gap"), ("maml_gap", "gap"):
        assert planned(Sinusoid, f"--method={first}") == planned(Sinusoid, f"--method={second}")
    assert planned(Sinusoid, "--method=gap_caml").method.inner_rate == 0.001


def test_defaults_follow_the_environment_and_yield_to_flags():
    epochs = [
        planned(Reinforcement, *flags).problem.epochs
        for flags in ([], ["--env=ant_direction"], ["--epochs=3"])
    ]
    assert epochs == [1, 5, 3]


@pytest.mark.parametrize(
    ("problem", "flags"),
    [
        (Sinusoid, "--method=maml --factors=2"),
        (Sinusoid, "--method=conditioned --point_spread=0.1"),
        (Sinusoid, "--method=control --nogenerator"),
        (Sinusoid, "--fixed_curvature=1 --updater=none"),
        (Sinusoid, "--method=approx_gap --nogap_through_basis"),
        (Sinusoid, "--backbone=mine:net --width=3"),
        (Classify, "--method=prototypes --inner_rate=1"),
        (Classify, "--method=maml --noattention"),
        (Reinforcement, "--backend=mjx"),
        (Reinforcement, "--objective=trpo --outer_rate=1"),
        (Reinforcement, "--multi_step_loss"),
    ],
)
def test_a_flag_that_cannot_act_is_refused_by_name(problem, flags):
    with pytest.raises(ValueError, match=f"^{flags.split()[-1].partition('=')[0]}.* cannot act"):
        planned(problem, *flags.split())


def test_a_preset_serves_a_method_that_ignores_part_of_it():
    assert planned(Classify, "--preset=cifar_fs", "--method=prototypes").problem.pretrain_steps


def test_gaps_presets_do_not_clip():
    for problem, name in (Sinusoid, "gap_5shot"), (Classify, "gap_mini_imagenet_1shot"):
        plan = planned(problem, f"--preset={name}")
        assert plan.schedule.outer_clip == plan.method.inner_clip == 0


def test_a_run_stored_before_a_flag_existed_keeps_its_behaviour_and_its_folder(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    old = plans.plan(Reinforcement).settings
    del old["point_spread"], old["validate_start"], old["rule"]
    (folder := tmp_path / "runs/rl-caml-00000000").mkdir(parents=True)
    records.write_settings(folder, "rl", old)
    assert planned(Reinforcement, "--eval_only", f"--workdir={folder}").method.point_spread == 0.2
    assert launch(Reinforcement, "--point_spread=0.2", "--steps=9").workdir.resolve() == folder
    assert launch(Reinforcement).workdir.resolve() != folder

    (seed := tmp_path / "runs/rl-maml-00000000-seeds/seed-1").mkdir(parents=True)
    records.write_settings(seed, "rl", old | {"method": "maml", "seed": 1})
    assert launch(Reinforcement, "--method=maml", "--seeds=1,2").workdir.resolve() == seed
    again = launch(Reinforcement, "--eval_only", f"--workdir={seed}").settings
    plans.plan(Reinforcement, **again).refuse_idle(records.read_settings(seed)["settings"])
