"""Runs a call on a CPU, as XLA operations.

`lanes` lines the rows up with the vector registers, `chunks` bounds the temporaries, and `stages`
computes a chunk from the tape that `like_terms` has shortened.
"""

import jax
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata

from camml_kernels.call import Call
from camml_kernels.cpu import chunks, lanes

_FEW_ROWS = 1024


def run(call: Call, *args: Array) -> list[Array]:
    if call.rows < _FEW_ROWS:
        return chunks.run(call, args)
    results = jax.jit(lambda *args: lanes.run(call, args))(*args)
    # Fused with the caller's loops, these would repeat a shared operand's arithmetic for every
    # row. An optimisation barrier is no help: the compiler drops those before it fuses.
    return set_xla_metadata(results, inlineable="false")
