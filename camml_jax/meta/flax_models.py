"""Calls a linen or an NNX model in one way, with dropout, running statistics and padding."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen
import jax
import jax.numpy as jnp
from jax import Array

from camml_jax.meta import trees
from camml_jax.meta.trees import PyTree
from camml_jax.nn.curved import CURVED_FEATURES, DIAGNOSTICS
from camml_jax.nn.own import mode_arguments


@dataclasses.dataclass(frozen=True)
class FlaxModel:
    """A user's Flax model as a pair of pure functions, for writing an objective.

    Attributes:
        module: A linen module, a function from `nnx.Rngs` to an NNX module, or an NNX module
            whose present weights are the start. If its `__call__` has a parameter called `train`,
            `training`, `is_training` or `deterministic`, that is set.
    """

    module: Any

    def init(self, key: Array, *inputs: PyTree) -> PyTree:
        """Returns fresh linen variables, or an NNX state, for inputs `[examples, ...]`."""
        if isinstance(self.module, flax.linen.Module):
            return self.module.init(key, *inputs, **mode_arguments(self.module, train=False))
        from flax import nnx

        return nnx.state(self._nnx_module(key))

    def apply(
        self,
        variables: PyTree,
        *inputs: PyTree,
        key: Array | None = None,
        train: bool = False,
        mask: Array | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Runs the model.

        Args:
            variables: From `init`, or adapted.
            *inputs: The model's arguments, `[examples, ...]`.
            key: Seeds dropout, and any other stream of random numbers.
            train: Drop units, and normalise by the batch while updating the running statistics.
            mask: `[examples]`, 0 for padding, which every `BatchNorm` then leaves out.

        Returns:
            The outputs, and entries for an objective's `aux`: the new `state`, the `features`
            `[examples, width]` of any `nn.Curved` layers, and the share of them `past_antipode`.
        """
        key = jax.random.key(0) if key is None else key
        run = self._linen if isinstance(self.module, flax.linen.Module) else self._nnx
        outputs, state, sown = run(variables, inputs, key, train, mask)
        aux = {"state": state}
        if features := [*trees.pick(sown, CURVED_FEATURES).values()]:
            aux["features"] = jnp.hstack([pooled(layer) for layer in features])
        if shares := [*trees.pick(sown, "past_antipode").values()]:
            aux["past_antipode"] = jnp.stack(shares).mean()
        return outputs, aux

    def _linen(
        self, variables: PyTree, inputs: tuple, key: Array, train: bool, mask: Array | None
    ) -> tuple[Any, PyTree, PyTree]:
        def masking(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
            if isinstance(context.module, flax.linen.BatchNorm) and args and mask is not None:
                kwargs = {"mask": _along_examples(mask, args[0])} | kwargs
            return call(*args, **kwargs)

        state = [name for name in variables if name not in trees.TRAINED_COLLECTIONS]
        sown = [CURVED_FEATURES] if train else [CURVED_FEATURES, DIAGNOSTICS]
        # Streams that are not named fall back on `params`. `nn.OwnBackbone` reads the mode here.
        rngs = {"params": key, "dropout": key} if train else {"params": key}
        with flax.linen.intercept_methods(masking):
            outputs, changed = self.module.apply(
                variables,
                *inputs,
                rngs=rngs,
                mutable=state + sown,
                **mode_arguments(self.module, train),
            )
        new_state = {name: changed.get(name) for name in state}
        return outputs, new_state, {name: changed.get(name) for name in sown}

    def _nnx_module(self, key: Array) -> Any:
        from flax import nnx

        return self.module if isinstance(self.module, nnx.Module) else self.module(nnx.Rngs(key))

    @functools.cached_property
    def _graph(self) -> Any:
        from flax import nnx

        if isinstance(self.module, nnx.Module):
            return nnx.graphdef(self.module)
        return nnx.graphdef(nnx.eval_shape(lambda: self._nnx_module(jax.random.key(0))))

    def _nnx(
        self, variables: PyTree, inputs: tuple, key: Array, train: bool, mask: Array | None
    ) -> tuple[Any, PyTree, PyTree]:
        from flax import nnx

        from camml_jax.nn.nnx import Curved

        streams = trees.pick(nnx.filter_state(variables, nnx.RngKey))
        fresh = {
            path: jax.random.split(jax.random.fold_in(key, i), stream.shape)
            for i, (path, stream) in enumerate(streams.items())
        }
        model = nnx.merge(self._graph, trees.put(variables, fresh), copy=True)
        if train:
            model.train()
        else:
            model.eval()
        sown: list[PyTree] = []
        for _, layer in nnx.iter_modules(model):
            if isinstance(layer, Curved):
                layer.listener = sown.append
            if isinstance(layer, nnx.BatchNorm) and mask is not None:
                layer.__class__ = _masked(type(layer), mask)  # NNX has no interceptors
        outputs = model(*inputs, **mode_arguments(model, train))
        return outputs, nnx.state(model, nnx.Not(nnx.RngState)), sown


def pooled(features: Array) -> Array:
    """Averages `[examples, ..., width]` to `[examples, width]`."""
    return features.reshape(len(features), -1, features.shape[-1]).mean(1)


def _masked(norm: Any, mask: Array) -> type:
    def call(self: Any, x: Array, *args: Any, **kwargs: Any) -> Array:
        return norm.__call__(self, x, *args, **{"mask": _along_examples(mask, x)} | kwargs)

    return type(norm.__name__, (norm,), {"__call__": call})


def _along_examples(mask: Array, x: Array) -> Array:
    if len(x) != len(mask):
        raise ValueError(
            f"a BatchNorm's input {x.shape} does not start with the {len(mask)} examples, so "
            "padding cannot be left out of it: keep the examples on the first axis"
        )
    return jnp.broadcast_to(jnp.expand_dims(mask > 0, range(1, x.ndim)), x.shape)
