"""The learner for meta-reinforcement learning."""

import dataclasses

from camml_jax import nn, rl
from camml_jax.runs import methods
from camml_jax.runs.settings import PolicySettings


def build(settings: PolicySettings, shape: tuple[int, ...] = ()) -> methods.Recipe:
    family, trpo = rl.family(settings.env, settings.backend), settings.objective == "trpo"
    widths = (settings.width,) * settings.depth
    backbone = nn.MLP(widths, methods.manifold(settings), dtype=methods.layer_dtype(settings))
    policy = rl.GaussianPolicy(backbone, family.env.action_size)
    estimator = rl.ESTIMATORS.get(settings.estimator) or rl.ESTIMATORS["plain" if trpo else "lvc"]
    every_epoch = dataclasses.replace(settings, steps=settings.steps * settings.epochs)
    fields: dict = methods.inner_loop(settings) | {"chunk": methods.chunk(settings)}
    for name in "rollouts", "horizon", "discount", "gae_lambda", "epochs", "max_kl":
        fields[name] = getattr(settings, name)
    learner = rl.PolicyLearner(
        rl.policy_objective(policy, estimator),
        policy=policy,
        family=family,
        optimizer=None if trpo else methods.optimizer(every_epoch),
        **fields,
    )
    return methods.Recipe(policy, learner, learner.init)
