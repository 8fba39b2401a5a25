"""Meta-reinforcement learning on Brax. Needs the `rl` extra."""

from camml_jax.rl.estimators import ESTIMATORS
from camml_jax.rl.families import FAMILIES, Family, family
from camml_jax.rl.learner import PolicyLearner, PolicyTask, PolicyTasks, policy_objective
from camml_jax.rl.policy import Gaussian, GaussianPolicy
from camml_jax.rl.rollouts import Rollouts, simulate

__all__ = [
    "ESTIMATORS",
    "FAMILIES",
    "Family",
    "Gaussian",
    "GaussianPolicy",
    "PolicyLearner",
    "PolicyTask",
    "PolicyTasks",
    "Rollouts",
    "family",
    "policy_objective",
    "simulate",
]
