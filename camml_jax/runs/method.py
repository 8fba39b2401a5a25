"""A meta-learning method, parsed once from its name into the parts that it is composed of."""

from __future__ import annotations

import dataclasses
import enum
import functools
import re
from collections.abc import Callable

from etils import epy

from camml_jax.runs import options
from camml_jax.runs.options import DEFAULT, Needs

with epy.lazy_imports():  # so that `--help` and bad flags are answered at once
    import jax.numpy as jnp

    from camml_jax import meta, nn


class Base(enum.Enum):
    """What a method does with curvature.

    Attributes:
        CAML: Generates each task's curvatures, and adapts them in the inner loop.
        CONDITIONED: Stays flat, with CAML's generator and updater driving plain gains.
        FIXED: Meta-learns one set of curvatures for all tasks.
        CONTROL: Holds the curved network's curvatures at zero.
        MAML: Uses the flat network.
    """

    CAML = "caml"
    CONDITIONED = "conditioned"
    FIXED = "fixed"
    CONTROL = "control"
    MAML = "maml"


RULES: dict[str, Callable[[Method], meta.Rule]] = {
    "gap": lambda method: meta.gap(method.gap_layers, through_basis=method.gap_through_basis),
    "approx_gap": lambda method: meta.approximate_gap(method.gap_layers),
    "meta_curvature": lambda method: meta.meta_curvature(),
    "meta_sgd": lambda method: meta.scale_per_parameter(),
    "per_step": lambda method: meta.scale_per_step(max(method.inner_steps, 1)),
    "anil": lambda method: meta.adapt_only("(^|/)head/"),
}
"""The rules that a method's name may hold, in the order in which they act on a gradient."""

_PROTOTYPES = "prototypes"

ADAPTS = Needs("a method that takes inner steps", lambda plan: not plan.method.prototypes)
HAS_FACTORS = Needs("a method with factors, as caml", lambda p: p.method.base is not Base.MAML)
CURVED = Needs("a curved method, as caml", lambda plan: plan.method.is_curved)
CURVED_LAYERS = Needs(
    "a method with curved layers, as caml", lambda p: p.method.is_curved and not p.method.prototypes
)
_CAML = Needs("the method caml", lambda plan: plan.method.base is Base.CAML)
_GAINS = Needs("the method conditioned", lambda plan: plan.method.base is Base.CONDITIONED)
_LEARNS = Needs("curvatures that are learned", lambda plan: plan.method.learns_curvature)
_UPDATES = Needs("curvatures that adapt to a task", lambda plan: plan.method.adapts_curvature)
_GENERATES = Needs(  # a problem's generator may set more than curvatures, for every method
    _UPDATES.what, lambda plan: _UPDATES.holds(plan) or plan.problem.generates_start
)
_GAP = Needs("the rule gap", lambda plan: "gap" in plan.method.rules)
_ANY_GAP = Needs("gap or approx_gap", lambda plan: {"gap", "approx_gap"} & {*plan.method.rules})

_inner = functools.partial(options.option, tuned=True, group="Method", needs=ADAPTS)
_tested = functools.partial(_inner, may_change="in a test")
_curved = functools.partial(_inner, group="Curvature", needs=CURVED_LAYERS)
_gap = functools.partial(_inner, group="GAP", needs=_ANY_GAP)
_speed = functools.partial(_inner, group="Speed and memory", needs=None)


@dataclasses.dataclass(frozen=True)
class Method:
    """How a learner adapts to a task. Whatever is left out takes the problem's default.

    Attributes:
        method: A `Base`, any of `RULES` and `prototypes`, joined by `_` in any order, as in
            `caml_gap`. It is put in one standard order.
        rule: A function of no arguments that returns a `meta.Rule`, or its `MODULE:FUNCTION`. It
            acts on the weights after the named rules. If its updates point against the gradient,
            they are the step. Otherwise gradient descent at `inner_rate` follows.
        inner_steps: Adaptation steps in training.
        eval_inner_steps: Adaptation steps in validation and testing.
        inner_rate: The inner learning rate.
        inner_clip: The limit on the inner gradient's norm, or 0 for none.
        extra_step_scale: Scales test steps beyond the number used in training.
        extra_step_decay: Each further such step shrinks by this.
        first_order: Ignore second derivatives.
        factors: Constant-curvature factors in each layer.
        feature_scale: Features enter a factor multiplied by this over `√dim`.
        point_spread: The tangent points' initial distance from the origin.
        gain_spread: How far from 1 the conditioned control's gains start.
        curvature_rate: The curvatures' inner learning rate, before the updater learns its own.
        generator: Generate each task's starting curvatures.
        updater: What the curvature updater learns: `both`, `rates`, `directions` or `none`.
        fixed_curvature: Hold every curvature at this value.
        shared_curvature: Use one product manifold for all layers.
        literal_projection: Project features by the CAML paper's equation 8.
        gap_layers: A regular expression for the paths of the kernels that GAP scales.
        gap_rate: The outer learning rate of GAP's scales.
        gap_through_basis: Differentiate through GAP's singular vectors.
        bfloat16: Run layers in bfloat16. The geometry stays in float32.
        implementation: How the fused maps run: `auto`, `xla` or `pallas`.
        base: What the method does with curvature, as parsed from `method`.
        rules: The keys of `RULES` that `method` names.
        prototypes: Whether it classifies by the nearest class mean, and takes no inner steps.
    """

    method: str = options.option(
        "caml",
        "caml adapts curvature to each task. Its controls are conditioned (flat, with plain gains "
        "in place of curvatures), fixed (one learned curvature for all tasks), control (curvature "
        f"held at zero) and maml (a flat network). Join any of {', '.join(RULES)} or {_PROTOTYPES} "
        "to one by _, as in caml_gap.",
        group="Method",
    )
    _: dataclasses.KW_ONLY
    rule: str | Callable[[], meta.Rule] = _inner(
        "", "MODULE:FUNCTION, where the function returns an inner rule of your own.", is_code=True
    )
    inner_steps: int = _inner(5, "Adaptation steps in training.", high=1000)
    eval_inner_steps: int = _tested(10, "Adaptation steps in validation and testing.", high=10_000)
    inner_rate: float = _inner(0.01, "Inner learning rate.")
    inner_clip: float = _inner(0.0, "Limit on the inner gradient's norm; 0 for none.")
    extra_step_scale: float = _tested(1.0, "Scales test steps beyond the number used in training.")
    extra_step_decay: float = _tested(1.0, "Each further such step shrinks by this.", high=1)
    first_order: bool = _inner(False, "Ignore second derivatives.")

    factors: int = _curved(8, "Constant-curvature factors in a layer.", 1, 4096, needs=HAS_FACTORS)
    feature_scale: float = _curved(0.5, "Features enter a factor multiplied by this / √dim.", 1e-6)
    point_spread: float = _curved(0.2, "The tangent points' initial distance from the origin.")
    gain_spread: float = _curved(0.0, "How far from 1 the plain gains start.", 0, 1, needs=_GAINS)
    curvature_rate: float = _curved(
        0.01, "Inner learning rate of the curvatures, before learning.", needs=_UPDATES
    )
    generator: bool = _curved(True, "Generate each task's starting curvature.", needs=_GENERATES)
    updater: str = _curved(
        "both",
        "What the curvature updater learns.",
        of=("both", "rates", "directions", "none"),
        needs=_UPDATES,
    )
    fixed_curvature: float | None = _curved(
        None, "Hold every curvature at this value.", -100, 100, needs=_CAML
    )
    shared_curvature: bool = _curved(False, "Use one manifold for all layers.", needs=_LEARNS)
    literal_projection: bool = _curved(False, "Project features by the paper's equation 8.")

    gap_layers: str = _gap("kernel$", "Regular expression for the kernels that GAP scales.")
    gap_rate: float = _gap(1e-3, "Outer learning rate of GAP's scales.")
    gap_through_basis: bool = _gap(True, "Differentiate through the singular vectors.", needs=_GAP)

    bfloat16: bool = _speed(False, "Run layers in bfloat16. The geometry stays in float32.")
    implementation: str = _speed(
        "auto", "How the fused maps run.", of=("auto", "xla", "pallas"), may_change="always"
    )

    base: Base = dataclasses.field(init=False, repr=False)
    rules: tuple[str, ...] = dataclasses.field(init=False, repr=False)
    prototypes: bool = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        options.check(self)
        base, rules, prototypes = _parse(self.method)
        words = [*rules, _PROTOTYPES] if prototypes else [*rules]
        if base is not Base.MAML or not words:
            words.insert(0, base.value)
        parsed = {"method": "_".join(words), "base": base, "rules": rules, "prototypes": prototypes}
        for name, value in parsed.items():
            object.__setattr__(self, name, value)
        if self.gap_layers is not DEFAULT:
            try:
                re.compile(self.gap_layers)
            except re.error as error:
                raise ValueError(f"gap_layers is not a regular expression: {error}") from None

    @property
    def is_curved(self) -> bool:
        """Whether features pass through the maps of a manifold, even one held flat."""
        return self.base in (Base.CAML, Base.FIXED, Base.CONTROL)

    @property
    def learns_curvature(self) -> bool:
        """Whether the model has `curvature` variables."""
        if self.base is Base.CAML:
            return self.fixed_curvature in (None, DEFAULT)
        return self.base in (Base.CONDITIONED, Base.FIXED)

    @property
    def adapts_curvature(self) -> bool:
        """Whether the generator and the updater change those variables for each task."""
        return self.learns_curvature and self.base is not Base.FIXED and not self.prototypes

    @property
    def eval_steps(self) -> int:
        """The inner steps that validation and testing really take."""
        return 0 if self.prototypes else self.eval_inner_steps

    @property
    def manifold(self) -> nn.Manifold | None:
        """How a model should curve its layers, as by `nn.Curved`, or `None` if it should not."""
        if self.base is Base.MAML:
            return None
        return nn.Manifold(
            self.factors,
            scale=self.feature_scale,
            spread=self.point_spread,
            fixed=0.0 if self.base is Base.CONTROL else self.fixed_curvature,
            shared=self.shared_curvature,
            literal=self.literal_projection,
            implementation=self.implementation,  # type: ignore[arg-type]
            gains=self.base is Base.CONDITIONED,
            gain_spread=self.gain_spread,
        )

    @property
    def dtype(self) -> type | None:
        """The `dtype` for a model's layers."""
        return jnp.bfloat16 if self.bfloat16 else None


def _parse(name: str) -> tuple[Base, tuple[str, ...], bool]:
    bases = [base.value for base in Base]
    # Longest first, because one name may begin another.
    word = "|".join(sorted([*bases, *RULES, _PROTOTYPES], key=len, reverse=True))
    words = set(re.findall(word, name))
    named = [Base(base) for base in bases if base in words]
    if not re.fullmatch(f"({word})(_({word}))*", name) or len(named) > 1:
        raise ValueError(
            f"unknown method {name!r}: join one of {', '.join(bases)} "
            f"and any of {', '.join(RULES)}, {_PROTOTYPES} by _"
        )
    rules = tuple(rule for rule in RULES if rule in words)
    return named[0] if named else Base.MAML, rules, _PROTOTYPES in words
