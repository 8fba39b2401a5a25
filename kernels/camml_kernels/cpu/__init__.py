"""Runs a call on a CPU, as XLA operations.

`lanes` lines the rows up with the vector registers, `chunks` bounds the temporaries, and `stages`
computes a chunk from the tape that `like_terms` has shortened.
"""

from jax import Array

from camml_kernels.call import Call
from camml_kernels.cpu import chunks, lanes, stages

_FEW_ROWS = 1024


def run(call: Call, *args: Array) -> list[Array]:
    if call.rows < _FEW_ROWS:
        return chunks.run(call, args)
    # Fused with the caller's loops, a shared operand's arithmetic would repeat for every row.
    return stages.apart(lambda: lanes.run(call, args))
