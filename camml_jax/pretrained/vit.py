"""The vision transformer, in the form that DINOv2 and the plain ViT share."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


def _product(subscripts: str, left: Array, right: Array, dtype: DTypeLike) -> Array:
    """Multiplies in `dtype` and sums in float32, which is also a CPU's fastest way."""
    operands = left.astype(dtype), right.astype(dtype)
    precision = "highest" if dtype == jnp.float32 else None  # a GPU would round to 10 bits
    return jnp.einsum(subscripts, *operands, precision=precision, preferred_element_type="float32")


class _Dense(nn.Module):
    features: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = x.shape[-1], self.features
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape, self.dtype)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        rows = _product("ti,io->to", x.reshape(-1, x.shape[-1]), kernel, self.dtype)
        return rows.reshape(*x.shape[:-1], -1) + bias


class _Block(nn.Module):
    heads: int
    hidden: int
    gated: bool
    epsilon: float
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        dense = functools.partial(_Dense, dtype=self.dtype)
        norm = functools.partial(nn.LayerNorm, self.epsilon, use_fast_variance=False)

        mixed = self._attend(dense(3 * width, name="qkv")(norm(name="norm1")(x)))
        gain = self.param("gain1", nn.initializers.ones, (width,))
        x += gain * dense(width, name="merge")(mixed)

        hidden = dense(2 * self.hidden if self.gated else self.hidden, name="expand")(
            norm(name="norm2")(x)
        )
        if self.gated:
            hidden = nn.silu(hidden[..., : self.hidden]) * hidden[..., self.hidden :]
        else:
            hidden *= (1 + jax.lax.erf(hidden * 0.5**0.5)) / 2  # GELU; Flax's uses the slower erfc
        gain = self.param("gain2", nn.initializers.ones, (width,))
        return x + gain * dense(width, name="contract")(hidden)

    def _attend(self, qkv: Array) -> Array:
        batch, tokens, _ = qkv.shape
        split = qkv.astype(self.dtype).reshape(batch, tokens, 3, self.heads, -1)
        query, key, value = split.transpose(2, 0, 3, 1, 4)
        scores = _product("bhqd,bhkd->bhqk", query, key, self.dtype)
        weights = jnp.exp((scores - scores.max(-1, keepdims=True)) * query.shape[-1] ** -0.5)
        # The softmax's division comes after the product, where there is less to divide.
        mixed = _product("bhqk,bhkd->bhqd", weights, value, self.dtype)
        mixed /= weights.sum(-1, keepdims=True)
        return mixed.transpose(0, 2, 1, 3).reshape(batch, tokens, -1)


class ViT(nn.Module):
    """Maps normalised images `[n, height, width, 3]` to tokens `[n, 1 + registers + patches, d]`.

    The class token comes first. The parameters hold one position for each patch, so they suit one
    size of image.

    Attributes:
        width: The size `d` of a token.
        depth: The number of blocks.
        heads: The number of attention heads.
        hidden: The size of each block's hidden layer.
        patch: A patch's side, in pixels.
        registers: The number of register tokens.
        gated: Whether the hidden layer is a SwiGLU, and not a GELU.
        epsilon: Added to the variance in layer normalisation.
        dtype: The type in which matrices are multiplied. All else is float32.
    """

    width: int
    depth: int
    heads: int
    hidden: int
    patch: int
    registers: int = 0
    gated: bool = False
    epsilon: float = 1e-6
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, images: Array) -> Array:
        chex.assert_shape(images, (None, None, None, 3))
        count, rows, columns = len(images), *(side // self.patch for side in images.shape[1:3])
        patches = images.reshape(count, rows, self.patch, columns, -1).swapaxes(2, 3)
        x = _Dense(self.width, self.dtype, name="patches")(
            patches.reshape(count, rows * columns, -1)
        )
        small = nn.initializers.normal(0.02)
        x += self.param("positions", small, x.shape[1:])
        leading = self.param("leading", small, (1 + self.registers, self.width))
        x = jnp.concatenate([jnp.broadcast_to(leading, (count, *leading.shape)), x], axis=1)
        for i in range(self.depth):
            options = self.heads, self.hidden, self.gated, self.epsilon, self.dtype
            x = _Block(*options, name=f"block{i}")(x)
        return nn.LayerNorm(self.epsilon, use_fast_variance=False, name="norm")(x)
