"""Runs a call as one Pallas kernel for TPU, with rows along the lanes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from camml_kernels import tape
from camml_kernels.call import Call

_BLOCK = 512


def run(call: Call, *args: Array, interpret: bool = False) -> list[Array]:
    program, blocks = call.program, -(-call.rows // _BLOCK)

    def to_columns(array: Array) -> Array:
        array = jnp.broadcast_to(array, call.batch + array.shape[len(call.batch) :])
        columns = array.astype(program.dtype).reshape(call.rows, -1).T
        return jnp.pad(columns, [(0, 0), (0, blocks * _BLOCK - call.rows)])

    def kernel(*refs: Any) -> None:
        results = tape.replay(
            program,
            [ref[...] for ref in refs[: len(args)]],
            spread=lambda scalars: scalars,
            reduce_sum=lambda terms: terms.sum(0, keepdims=True),
        )
        for ref, result in zip(refs[len(args) :], results, strict=True):
            ref[...] = jnp.broadcast_to(result, ref.shape)

    def specs(rows: tuple) -> list[pl.BlockSpec]:
        return [pl.BlockSpec((sum(row) or 1, _BLOCK), lambda i: (0, i)) for row in rows]

    results = pl.pallas_call(
        kernel,
        out_shape=[
            jax.ShapeDtypeStruct((sum(row) or 1, blocks * _BLOCK), program.dtype)
            for row in program.outputs
        ],
        grid=(blocks,),
        in_specs=specs(program.inputs),
        out_specs=specs(program.outputs),
        interpret=interpret,
    )(*map(to_columns, args))
    return call.finish(
        [
            result[:, : call.rows].T.reshape(call.batch + row)
            for result, row in zip(results, program.outputs, strict=True)
        ]
    )
