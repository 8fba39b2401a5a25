"""Meta-reinforcement learning: the problem of `camml-rl`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from etils import epy

from camml_jax import references
from camml_jax.problems.common import BUILT_IN, WithBackbone
from camml_jax.runs.method import Method
from camml_jax.runs.options import Needs, option
from camml_jax.runs.plan import Plan
from camml_jax.runs.problem import Data, Metric

with epy.lazy_imports():  # so that `--help` and bad flags are answered at once
    import jax.numpy as jnp

    from camml_jax import meta, rl
    from camml_jax.meta import trees
    from camml_jax.runs import recipes

_NAVIGATION = "navigation", "navigation_squared"
_NOISE = "(^|/)log_std$"
_BIAS_SPREAD = 0.3  # navigation starts at the origin, where zero biases would leave no features
_ROBOT = Needs("a robot", lambda plan: plan.problem.env not in _NAVIGATION)
_PROMP = Needs("--objective=promp", lambda plan: plan.problem.objective == "promp")
_TRPO = Needs("--objective=trpo", lambda plan: plan.problem.objective == "trpo")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reinforcement(WithBackbone):
    """Adapts a policy to a new reward from a few batches of rollouts. It needs the `rl` extra.

    Attributes:
        backbone: `mlp`, or a function that returns a Flax module, as `nn.OwnBackbone` takes.
        env: A key of `rl.FAMILIES`, or a function from a back end's name to an `rl.Family`.
        backend: Brax's physics.
        rollouts: Episodes for each task and step.
        horizon: Steps in an episode.
        discount: The discount factor.
        gae_lambda: The mixing factor of generalised advantage estimation.
        step_decay: Each inner step of the policy's mean shrinks by this.
        noise_gain: Multiplies the inner steps of its log standard deviation.
        objective: The outer objective, `promp` or `trpo`.
        estimator: A key of `rl.ESTIMATORS`. `auto` takes `plain` for TRPO and `lvc` for ProMP.
        epochs: ProMP's Adam steps on each batch of rollouts.
        max_kl: TRPO's trust region.
        width: The width of the hidden layers.
        depth: Their number.
    """

    kind, metric = "rl", Metric("return", higher_is_better=True)
    curves_layers = False  # it does, but the figures need a fixed support set

    env: str | Callable = option(
        "navigation",
        "The family of tasks. navigation_squared has the CAML paper's reward.",
        of=(*_NAVIGATION, "cheetah_direction", "cheetah_velocity", "ant_direction"),
        is_code=True,
    )
    backend: str = option(
        "spring", "Brax's physics.", of=("spring", "positional", "generalized", "mjx"), needs=_ROBOT
    )
    rollouts: int = option(10, "Episodes for each task and step.", 2, 10_000, tuned=True)
    horizon: int = option(100, "Steps in an episode.", 2, 10_000)
    discount: float = option(0.95, "Discount factor.", high=1, tuned=True)
    gae_lambda: float = option(1.0, "Mixing factor of generalised advantage estimation.", high=1)
    step_decay: float = option(
        1.0, "Each inner step of the policy's mean shrinks by this.", high=1, tuned=True
    )
    noise_gain: float = option(1.0, "Multiplies the inner steps of the policy's noise.", tuned=True)
    objective: str = option("promp", "The outer objective.", of=("promp", "trpo"))
    estimator: str = option(
        "auto",
        "The inner surrogate: only dice is unbiased. auto takes plain for trpo, lvc for promp.",
        of=("auto", "plain", "lvc", "dice"),
    )
    epochs: int = option(5, "Adam steps on a batch of rollouts.", 1, 1000, tuned=True, needs=_PROMP)
    max_kl: float = option(0.01, "TRPO's trust region.", 1e-9, needs=_TRPO)
    width: int = option(100, "Width of the hidden layers.", 1, 8192, needs=BUILT_IN)
    depth: int = option(2, "Hidden layers.", 1, 64, needs=BUILT_IN)

    def defaults(self, method: Method) -> dict[str, Any]:
        chosen: dict[str, Any] = {
            "steps": 150,
            "meta_batch": 10,
            "inner_steps": 1,
            "eval_inner_steps": 3,
            "eval_tasks": 100,
            "val_tasks": 20,
            "eval_every": 50,
            "inner_rate": 0.1,
            "outer_rate": 2e-3,
            "factors": 10,
            "multi_step_loss": False,
            "point_spread": 0.03,
            "extra_step_scale": 0.35,
            "gap_layers": self.gap_layers("dense_[1-9].*kernel$"),
        }
        if self.env in _NAVIGATION:
            chosen |= {
                "steps": 300,
                "inner_steps": 3,
                "epochs": 1,  # its rollouts cost almost nothing, so each update takes fresh ones
                "meta_batch": 5,
                "rollouts": 20,
                "discount": 0.85,
                "inner_rate": 0.25,
                "inner_clip": 3.0,
                "step_decay": 0.33,
                "noise_gain": 12.0,
                "outer_rate": 3e-3,
                "extra_step_scale": 1.0,
                "val_tasks": 200,
                "eval_every": 100,
            }
        return chosen

    def idle(self, plan: Plan) -> dict[str, str]:
        idle = super().idle(plan) | {"multi_step_loss": "a supervised problem"}
        if self.objective == "trpo":
            of_adam = "outer_rate", "outer_clip", "weight_decay", "cosine", "gap_rate"
            idle |= dict.fromkeys(of_adam, _PROMP.what)
        return idle

    def _family(self) -> rl.Family:
        return self.env(self.backend) if callable(self.env) else rl.family(self.env, self.backend)

    def read(self) -> Data:
        family = self._family()
        env = references.name(self.env) if callable(self.env) else self.env

        def keeping_still(task: rl.PolicyTask) -> Any:
            actions = jnp.zeros((self.rollouts, family.env.action_size))
            policy = rl.Gaussian(actions, actions - 30)
            rollouts, _ = rl.simulate(
                family, lambda _: policy, task.task, task.key, self.rollouts, self.horizon
            )
            return rollouts.summary()["return"]

        return Data(
            dict.fromkeys(("train", "val", "test"), rl.PolicyTasks(family.sample)),
            source=f"{env} on {family.env.backend}, {self.rollouts} episodes of {self.horizon}",
            notes={"env": env, "backend": family.env.backend},
            baselines={"no action": keeping_still},
        )

    def recipe(self, plan: Plan, shape: Any) -> recipes.Recipe:
        family, is_trpo = self._family(), self.objective == "trpo"
        backbone = self.mlp(plan.method, self.width, self.depth, _BIAS_SPREAD)
        policy = rl.GaussianPolicy(backbone, family.env.action_size)
        estimator = self.estimator
        if estimator == "auto":
            estimator = "plain" if is_trpo else "lvc"
        every_epoch = plan.replace(steps=plan.schedule.steps * self.epochs)
        # Standardised advantages do not shrink near an optimum, so the steps themselves must.
        inner = recipes.inner_loop(plan.replace(chunk=recipes.chunk(plan) or 0))
        inner["rule"] = recipes.inner_rule(
            plan,
            decay=meta.only(trees.excluding(_NOISE), meta.scale_after(0, 1.0, self.step_decay)),
            noise=meta.only(_NOISE, meta.scale_after(0, self.noise_gain)),
        )
        learner = rl.PolicyLearner(
            rl.policy_objective(policy, rl.ESTIMATORS[estimator]),
            policy=policy,
            family=family,
            optimizer=None if is_trpo else recipes.optimizer(every_epoch),
            rollouts=self.rollouts,
            horizon=self.horizon,
            discount=self.discount,
            gae_lambda=self.gae_lambda,
            epochs=self.epochs,
            max_kl=self.max_kl,
            **inner,
        )
        return recipes.Recipe(policy, learner, learner.init)
