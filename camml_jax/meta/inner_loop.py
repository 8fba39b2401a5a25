"""The one inner loop that every method shares."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from camml_jax.meta import padding, trees
from camml_jax.meta.initialisers import Initialiser
from camml_jax.meta.rules import Rule
from camml_jax.meta.trees import PyTree, Where

Objective = Callable[..., tuple[Array, Mapping]]  # (params, data[, key][, train]) -> (loss, aux)
Source = Callable[[PyTree, Array | None, Array], PyTree]  # (params, key, step) -> data

_NOISE = 2**31 - 1  # folded into a task's key, to keep the objective's draws from the source's


class MetaParams(NamedTuple):
    """Everything that the outer loop learns.

    Attributes:
        model: The model's variables, from which every task starts.
        initialisers: Each initialiser's own parameters, by position or by name.
        rule: The inner rule's own parameters.
    """

    model: PyTree
    initialisers: PyTree
    rule: PyTree


class InnerStep(NamedTuple):
    """What the `observe` function of `InnerLoop.run` sees of one step.

    Attributes:
        params: The model's variables after the step.
        state: The rule's state after the step.
        data: The data drawn after the step, for the next one.
        grads: The gradients before the step, with `None` for leaves that are not trained.
        loss: The scalar loss before the step.
    """

    params: PyTree
    state: PyTree
    data: PyTree
    grads: PyTree
    loss: Array


class Trajectory(NamedTuple):
    """One task's adaptation.

    Attributes:
        start: The model's variables after the initialisers.
        first_data: The data that the initialisers and the first step read.
        params: The model's variables after the last step.
        observed: What `observe` returned, stacked on a leading axis of steps.
    """

    start: PyTree
    first_data: PyTree
    params: PyTree
    observed: PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class _Fixed:
    data: PyTree

    def __call__(self, params: PyTree, key: Array | None, step: Array) -> PyTree:
        return self.data


def fixed(data: PyTree) -> Source:
    """Makes a source that gives the same support set at every step.

    Args:
        data: The support set, in whatever form the objective reads.

    Returns:
        A source `(params, key, step) -> data`, for `InnerLoop.run`.
    """
    return _Fixed(data)


def replay(recorded: PyTree) -> Source:
    """Makes a source that repeats recorded data, whatever the parameters have become.

    Args:
        recorded: Arrays `[steps + 1, ...]`, from `InnerLoop.record`.

    Returns:
        A source `(params, key, step) -> data`, for `InnerLoop.run`.
    """
    return lambda params, key, step: jax.tree.map(lambda x: x[step], recorded)


def call(
    objective: Objective, params: PyTree, data: PyTree, key: Array | None, train: bool
) -> tuple[Array, Mapping]:
    """Calls an objective, with `key` and `train` if it has parameters of those names."""
    offered = {"key": jax.random.key(0) if key is None else key, "train": train}
    wanted = inspect.signature(objective).parameters
    return objective(params, data, **{name: x for name, x in offered.items() if name in wanted})


@dataclasses.dataclass(frozen=True)
class InnerLoop:
    """Initialisers, then steps of a rule down the gradient of an objective: `θ ← θ + rule(∇L)`.

    Attributes:
        objective: `(params, data) -> (loss, aux)`, with a dict for `aux`. If it has a parameter
            called `key`, each step gets a fresh one. If it has one called `train`, that is true
            in the inner steps, and false for queries and for the initialisers. It may return new
            values for the untrained leaves, such as running statistics, as `aux["state"]`: a tree
            with the same paths as `params`.
        rule: How parameters adapt. `sgd(rate)` gives MAML.
        initialisers: What sets a task's starting parameters, such as `curvature_generator()`. They
            act in order, and may be a dict, which stores their parameters by name.
        first_order: Treat the inner gradients as constants.
        remat: Recompute each step in the backward pass, and store only the carry.
        untrained: The paths of the leaves that are carried along but never trained. By default
            they are the linen collections other than `params` and `geometry`, and the NNX
            variables other than `nnx.Param`. Integers, booleans and keys are never trained.
    """

    objective: Objective
    rule: Rule
    initialisers: Sequence[Initialiser] | Mapping[str, Initialiser] = ()
    first_order: bool = False
    remat: bool = False
    untrained: Where | None = None

    def weights(self, params: PyTree) -> PyTree:
        """Returns a model's variables with `None` in place of each leaf that is not trained."""
        return trees.put(params, dict.fromkeys(trees.untrained(params, self.untrained)))

    def trainable(self, meta: MetaParams) -> MetaParams:
        """Returns the part of `meta` that the outer optimiser sees."""
        return meta._replace(model=self.weights(meta.model))

    def with_state(self, params: PyTree, aux: Mapping) -> PyTree:
        """Returns a model's variables with the untrained leaves taken from `aux["state"]`."""
        before, after = trees.untrained(params, self.untrained), trees.pick(aux.get("state"))
        changed = {path: lax.stop_gradient(after[path]) for path in before if path in after}
        return trees.put(params, changed)

    def meta_params(self, key: Array, params: PyTree, data: PyTree) -> MetaParams:
        """Adds the initialisers' and the rule's own parameters to a model's variables.

        Args:
            key: Seeds the added parameters.
            params: The model's variables.
            data: One support set, of which only the shapes matter.
        """
        named = self._named_initialisers()
        rule_key, *keys = jax.random.split(key, len(named) + 1)
        aux = jax.eval_shape(lambda: call(self.objective, params, data, key, train=False)[1])
        learned = {
            name: initialiser.init(own_key, params, aux)
            for (name, initialiser), own_key in zip(named.items(), keys, strict=True)
        }
        stored = learned if isinstance(self.initialisers, Mapping) else list(learned.values())
        return MetaParams(params, stored, self.rule.init(rule_key, self.weights(params)))

    def _named_initialisers(self) -> Mapping:
        if isinstance(self.initialisers, Mapping):
            return self.initialisers
        return dict(enumerate(self.initialisers))

    def _start(self, meta: MetaParams, data: PyTree, key: Array) -> PyTree:
        params = meta.model
        for name, initialiser in self._named_initialisers().items():
            aux = call(self.objective, params, data, key, train=False)[1]
            if "features" in aux and "weights" not in aux:
                aux = {**aux, "weights": padding.example_weights(data, len(aux["features"]))}
            params = initialiser.apply(meta.initialisers[name], params, aux)
        return params

    def run(
        self,
        meta: MetaParams,
        source: Source,
        steps: int,
        *,
        key: Array | None = None,
        observe: Callable[[InnerStep], PyTree] = lambda step: None,
    ) -> Trajectory:
        """Adapts to one task.

        Args:
            meta: The meta-learned parameters.
            source: `(params, key, step) -> data`, such as `fixed(support)`. No gradient flows
                through it. The initialisers and the first step share its step 0.
            steps: How many steps to take.
            key: Seeds the source and the objective.
            observe: Chooses what to keep of each step.

        Returns:
            The first and last variables, and what was observed.
        """
        noise = jax.random.fold_in(jax.random.key(0) if key is None else key, _NOISE)

        def draw(params: PyTree, step: Array) -> PyTree:
            step_key = None if key is None else jax.random.fold_in(key, step)
            return lax.stop_gradient(source(lax.stop_gradient(params), step_key, step))

        def advance(carry: tuple, step: Array) -> tuple[tuple, PyTree]:
            params, state, data = carry

            def loss_at(weights: PyTree) -> tuple[Array, Mapping]:
                whole, step_key = trees.merge(weights, params), jax.random.fold_in(noise, step)
                return call(self.objective, whole, data, step_key, train=True)

            weights = self.weights(params)
            at = lax.stop_gradient(weights) if self.first_order else weights
            (loss, aux), grads = jax.value_and_grad(loss_at, has_aux=True)(at)
            updates, state = self.rule.update(meta.rule, grads, state, weights, step)
            moved = trees.merge(optax.apply_updates(weights, updates), params)
            moved = self.with_state(moved, aux)
            # A fixed support set stays out of the carry, or the backward pass stores a copy a step.
            following = data if isinstance(source, _Fixed) else draw(moved, step + 1)
            seen = observe(InnerStep(moved, state, following, grads, loss))
            return (moved, state, following), seen

        first = draw(meta.model, jnp.array(0))
        start = self._start(meta, first, noise)
        body = jax.checkpoint(advance, prevent_cse=False) if self.remat else advance
        carry = start, self.rule.start(meta.rule, self.weights(start)), first
        (params, _, _), observed = lax.scan(body, carry, jnp.arange(steps))
        return Trajectory(start, first, params, observed)

    def record(self, meta: MetaParams, source: Source, steps: int, key: Array) -> PyTree:
        """Adapts as `run` does, and returns the data as `[steps + 1, ...]`, for `replay`."""
        path = self.run(meta, source, steps, key=key, observe=lambda step: step.data)
        return prepend(path.first_data, path.observed)


def prepend(first: PyTree, rest: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first, rest)
