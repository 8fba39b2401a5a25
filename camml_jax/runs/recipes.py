"""Composes a learner from a plan: its inner rule, its initialisers and its outer optimiser."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array

from camml_jax import meta, references
from camml_jax.meta import trees
from camml_jax.meta.inner_loop import Objective
from camml_jax.meta.trees import PyTree
from camml_jax.runs.method import RULES, Base
from camml_jax.runs.plan import Plan


class MetaLearner(Protocol):
    """What the run driver needs of a learner. `meta.Learner` and `rl.PolicyLearner` have it."""

    def meta_step(
        self, state: meta.State, tasks: Any, key: Array | None = None
    ) -> tuple[meta.State, dict[str, Array]]:
        """Takes one outer update. Returns the next state, and a dict with the `loss`."""

    def evaluate(
        self,
        meta: meta.MetaParams,
        tasks: Any,
        steps: int | None = None,
        *,
        every_step: bool = True,
        key: Array | None = None,
    ) -> dict[str, Array]:
        """Returns the `loss` and other scores, as `[tasks, steps + 1]` or `[tasks, 1]`."""


class Recipe(NamedTuple):
    """A learner for one plan and one shape of data.

    Attributes:
        model: The Flax module.
        learner: Trains and scores it.
        init: `key -> meta.State`, the state before the first update.
        predict: `(adapted variables, support, inputs) -> outputs`, which `Trained.adapt` calls.
    """

    model: Any
    learner: MetaLearner
    init: Callable[[Array], meta.State]
    predict: Callable[[PyTree, PyTree, PyTree], Array] | None = None


def own_code(setting: str | Callable) -> Callable:
    """Returns the user's function that a setting holds or names."""
    return setting if callable(setting) else references.resolve(setting)


def chunk(plan: Plan, on_accelerator: int | None = None) -> int | None:
    """For tasks large enough that a CPU is fastest with only one of them in its cache."""
    return plan.schedule.chunk or (1 if jax.default_backend() == "cpu" else on_accelerator)


def _follows_gradient(rule: meta.Rule, params: PyTree) -> bool:
    """Whether a fresh rule's updates grow with the gradient, so that a step must still follow.

    A few steps get past any delay or warm-up, and trying both signs cancels any weight decay.
    """
    with jax.ensure_compile_time_eval():
        ones = jax.tree.map(lambda x: jnp.ones(x.shape), params)
        learned, slope = rule.init(jax.random.key(0), ones), 0.0
        for sign in 1, -1:
            grads, state = optax.tree.scale(sign, ones), rule.start(learned, ones)
            for step in range(3):
                updates, state = rule.update(learned, grads, state, ones, jnp.array(step))
                slope += float(optax.tree.vdot(grads, updates))
    return slope > 0


def _own_rule(plan: Plan) -> meta.Rule:
    """The user's rule, followed by gradient descent unless it takes the step itself."""
    rule, name = own_code(plan.method.rule)(), plan.settings["rule"]
    if not isinstance(rule, meta.Rule):
        raise ValueError(f"{name} must return a meta.Rule, not a {type(rule).__name__}")
    descent = meta.sgd(plan.method.inner_rate)

    def update(learned: PyTree, grads: PyTree, state: PyTree, params: PyTree, step: Array) -> tuple:
        updates, state = rule.update(learned, grads, state, params, step)
        if _follows_gradient(rule, params):
            return descent.update((), updates, (), params, step)[0], state
        if "inner_rate" in plan.chosen:
            raise ValueError(f"--inner_rate cannot act, because {name} takes the step: remove it")
        return updates, state

    return rule._replace(update=update)


def inner_rule(plan: Plan, **last: meta.Rule) -> meta.Rule:
    """Chains the method's rules, then `last`, by name: stored arrays do not depend on the order."""
    method = plan.method
    rules = {name: RULES[name](method) for name in method.rules}
    rules["step"] = _own_rule(plan) if method.rule else meta.sgd(method.inner_rate)
    if method.adapts_curvature:
        weights = trees.excluding(meta.CURVATURES)
        rules = {name: meta.only(weights, rule) for name, rule in rules.items()}
        updater = meta.curvature_updater(
            method.curvature_rate,
            learn_rates=method.updater in ("both", "rates"),
            learn_directions=method.updater in ("both", "directions"),
        )
        rules["updater"] = meta.only(meta.CURVATURES, updater)
    elif method.base is Base.FIXED:
        rules["hold"] = meta.adapt_only(trees.excluding(meta.CURVATURES))
    if method.inner_clip:
        rules = {"clip": meta.clip(method.inner_clip)} | rules
    later = meta.scale_after(method.inner_steps, method.extra_step_scale, method.extra_step_decay)
    return meta.named_chain(**rules, extra_steps=later, **last)


def inner_loop(plan: Plan, **initialisers: meta.Initialiser) -> dict[str, Any]:
    """Returns the fields that every learner takes. `initialisers` follow the generator."""
    method = plan.method
    if method.adapts_curvature and method.generator:
        initialisers = {"generator": meta.curvature_generator()} | initialisers
    return {
        "rule": inner_rule(plan),
        "initialisers": initialisers,
        "inner_steps": 0 if method.prototypes else method.inner_steps,
        "first_order": method.first_order,
        "remat": plan.schedule.remat,
        "chunk": plan.schedule.chunk or None,
        "mesh": meta.task_mesh(),
    }


def optimizer(plan: Plan) -> optax.GradientTransformation:
    """Adam, with GAP's scales at their own rate. The schedule spans the plan's `steps`."""

    def where(pattern: str) -> Callable:
        return lambda tree: jax.tree.map_with_path(
            lambda path, _: trees.matches(pattern, trees.name(path)), tree
        )

    schedule = plan.schedule
    floor = 0.01 if schedule.cosine else 1.0
    cosine, length = optax.cosine_decay_schedule(1.0, 1, floor), jnp.maximum(schedule.steps, 1)
    scales, others = where(meta.GAP_SCALES), where(f"^(?!.*{meta.GAP_SCALES})")
    return optax.named_chain(
        ("clip", optax.clip_by_global_norm(schedule.outer_clip or jnp.inf)),
        ("adam", optax.scale_by_adam()),
        ("decay", optax.add_decayed_weights(schedule.weight_decay, where("^model/.*kernel$"))),
        ("gap_rate", optax.masked(optax.scale(-plan.method.gap_rate), scales)),
        ("rate", optax.masked(optax.scale(-schedule.outer_rate), others)),
        ("annealing", optax.scale_by_schedule(lambda count: cosine(count / length))),
    )


def learner(
    plan: Plan,
    objective: Objective,
    initialisers: Mapping[str, meta.Initialiser] | None = None,
    **fields: Any,
) -> meta.Learner:
    """Composes the supervised learner that a plan describes, for a problem's `recipe`.

    Args:
        plan: Gives the inner rule, the curvature generator and the outer optimiser.
        objective: As in `meta.InnerLoop`. Its `aux` must hold the problem's metric.
        initialisers: More of them by name, which act after the generator.
        **fields: Replace fields of the `meta.Learner`, such as its `query_objective`.

    Returns:
        The learner.
    """
    schedule = plan.schedule
    composed = meta.Learner(
        objective,
        optimizer=optimizer(plan),
        multi_step_loss=jnp.maximum(schedule.steps // 2, 1) if schedule.multi_step_loss else None,
        **inner_loop(plan, **initialisers or {}),
    )
    return dataclasses.replace(composed, **fields)
