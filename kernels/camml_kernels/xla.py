"""Runs a call as ordinary array operations, for XLA to fuse."""

from jax import Array

from camml_kernels import tape
from camml_kernels.call import Call


def run(call: Call, *args: Array) -> list[Array]:
    return call.finish(tape.replay(call.program, [a.astype(call.program.dtype) for a in args]))
