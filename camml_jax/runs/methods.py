"""Composes a method, named by settings, from its parts."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from camml_jax import meta
from camml_jax.meta import trees
from camml_jax.nn import Manifold
from camml_jax.nn.curved import DIAGNOSTICS
from camml_jax.runs.settings import BASES, Settings


class Recipe(NamedTuple):
    """A learner for one shape of input."""

    model: Any  # a Flax module
    learner: Any  # a `meta.Learner` or an `rl.PolicyLearner`
    init: Callable[[Array], meta.State]
    predict: Callable | None = None  # (adapted params, support, inputs) -> outputs


def manifold(settings: Settings) -> Manifold | None:
    if not settings.parts & {"caml", "control"}:
        return None
    return Manifold(
        settings.factors,
        scale=settings.feature_scale,
        spread=settings.point_spread,
        fixed=0.0 if "control" in settings.parts else settings.fixed_curvature,
        shared=settings.shared_curvature,
        literal=settings.literal_projection,
        implementation=settings.implementation,  # type: ignore[arg-type]
    )


def layer_dtype(settings: Settings) -> Any:
    return jnp.bfloat16 if settings.bfloat16 else None


def chunk(settings: Settings, on_accelerator: int | None = None) -> int | None:
    """For tasks large enough that a CPU is fastest with only one of them in its cache."""
    return settings.chunk or (1 if jax.default_backend() == "cpu" else on_accelerator)


def adapts_curvature(settings: Settings) -> bool:
    space = manifold(settings)
    return space is not None and space.fixed is None and "prototypes" not in settings.parts


def rule(settings: Settings) -> meta.Rule:
    builders: dict[str, Callable[[], meta.Rule]] = {
        "gap": lambda: meta.gap(settings.gap_layers, through_basis=settings.gap_through_basis),
        "approx_gap": lambda: meta.approximate_gap(settings.gap_layers),
        "meta_curvature": meta.meta_curvature,
        "meta_sgd": meta.scale_per_parameter,
        "per_step": lambda: meta.scale_per_step(max(settings.inner_steps, 1)),
        "anil": lambda: meta.adapt_only("(^|/)head/"),
    }
    if missing := settings.parts - {*builders, *BASES, "prototypes"}:
        raise NotImplementedError(f"{missing.pop()} is in `RULES`, but has no builder in `rule`")
    extras = [build() for name, build in builders.items() if name in settings.parts]
    descent = meta.chain(*extras, meta.sgd(settings.inner_rate))
    if adapts_curvature(settings):
        updater = meta.curvature_updater(
            settings.curvature_rate,
            learn_rates=settings.updater in ("both", "rates"),
            learn_directions=settings.updater in ("both", "directions"),
        )
        descent = meta.caml_rule(descent, updater)
    clipping = meta.clip(settings.inner_clip) if settings.inner_clip else meta.chain()
    extra = settings.inner_steps, settings.extra_step_scale, settings.extra_step_decay
    return meta.chain(clipping, descent, meta.scale_after(*extra))


def inner_loop(settings: Settings, *later: meta.Initialiser) -> dict[str, Any]:
    """Returns the fields that every learner takes. `later` follow the curvature generator."""
    generator = [meta.curvature_generator()] * (adapts_curvature(settings) and settings.generator)
    return {
        "rule": rule(settings),
        "initialisers": (*generator, *later),
        "inner_steps": settings.inner_steps,
        "first_order": settings.first_order,
        "remat": settings.remat,
        "chunk": settings.chunk or None,
        "mesh": meta.task_mesh(),
    }


def optimizer(settings: Settings) -> optax.GradientTransformation:
    """Adam, with GAP's scales at their own rate. The schedule spans `settings.steps`."""

    def where(pattern: str) -> Callable:
        return lambda tree: jax.tree.map_with_path(
            lambda p, _: trees.matches(pattern, trees.name(p)), tree
        )

    floor = 0.01 if settings.cosine else 1.0
    schedule = optax.cosine_decay_schedule(1.0, max(settings.steps, 1), floor)
    return optax.chain(
        optax.clip_by_global_norm(settings.outer_clip or jnp.inf),
        optax.scale_by_adam(),
        optax.add_decayed_weights(settings.weight_decay, where("^model/.*kernel$")),
        optax.masked(optax.scale(-settings.gap_rate), where(meta.GAP_SCALES)),
        optax.masked(optax.scale(-settings.outer_rate), where(f"^(?!.*{meta.GAP_SCALES})")),
        optax.scale_by_schedule(schedule),
    )


def supervised(
    settings: Settings, objective: Callable, later: Sequence[meta.Initialiser] = (), **fields: Any
) -> meta.Learner:
    learner = meta.Learner(
        objective,
        optimizer=optimizer(settings),
        multi_step_loss=max(settings.steps // 2, 1) if settings.multi_step_loss else None,
        **inner_loop(settings, *later),
    )
    return dataclasses.replace(learner, **fields)


def apply(model: nn.Module, params: Any, *args: Any) -> tuple[Any, dict[str, Array]]:
    """Applies a model. Also returns the share of its features that pass a sphere's antipode."""
    outputs, sown = model.apply(params, *args, mutable=DIAGNOSTICS)
    shares = jax.tree.leaves(sown)
    return outputs, {"past_antipode": jnp.stack(shares).mean()} if shares else {}
