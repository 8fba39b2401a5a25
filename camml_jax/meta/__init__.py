"""Meta-learning over pytrees: a learner is initialisers plus a chain of inner rules."""

from camml_jax.meta.batches import task_mesh
from camml_jax.meta.flax_models import FlaxModel
from camml_jax.meta.initialisers import Initialiser, curvature_generator
from camml_jax.meta.inner_loop import InnerLoop, InnerStep, MetaParams, Trajectory, fixed, replay
from camml_jax.meta.learner import Learner, Task
from camml_jax.meta.preconditioning import GAP_SCALES, approximate_gap, gap
from camml_jax.meta.rules import (
    Rule,
    adam,
    adapt_only,
    chain,
    clip,
    from_optax,
    meta_curvature,
    named_chain,
    only,
    scale_after,
    scale_per_parameter,
    scale_per_step,
    sgd,
    stateless,
)
from camml_jax.meta.state import State
from camml_jax.meta.trees import CURVATURES
from camml_jax.meta.updater import caml_rule, curvature_updater

__all__ = [
    "CURVATURES",
    "GAP_SCALES",
    "FlaxModel",
    "Initialiser",
    "InnerLoop",
    "InnerStep",
    "Learner",
    "MetaParams",
    "Rule",
    "State",
    "Task",
    "Trajectory",
    "adam",
    "adapt_only",
    "approximate_gap",
    "caml_rule",
    "chain",
    "clip",
    "curvature_generator",
    "curvature_updater",
    "fixed",
    "from_optax",
    "gap",
    "meta_curvature",
    "named_chain",
    "only",
    "replay",
    "scale_after",
    "scale_per_parameter",
    "scale_per_step",
    "sgd",
    "stateless",
    "task_mesh",
]
