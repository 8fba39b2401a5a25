"""Chooses the back end for a call, once its platform and its size after `vmap` are known."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import jax
import numpy as np

from camml_kernels import cards, cpu, folding, table, xla
from camml_kernels.call import Call

Implementation = Literal["auto", "xla", "pallas", "interpret"]
"""How a call runs: see `map_rows`."""
IMPLEMENTATIONS = get_args(Implementation)
"""The values of `Implementation`, as a tuple."""

_WIDEST_ROW = 4096
_MOST_ELEMENTS = 2**31 - 1  # kernels index with 32 bits
_KERNEL_CALL = re.compile(r'(custom_call @|custom_call_target=")(mosaic_gpu|tpu_custom_call)')


def choose(
    call: Call, args: Sequence[Any], implementation: Implementation, platform: str, split: bool
) -> Callable:
    """Returns `run(call, *args)`, given the arguments' types.

    `split` says that XLA will divide the call among devices, which it cannot do to a kernel.
    """
    if call.rows * call.program.width == 0:
        return xla.run
    if implementation == "auto" and platform == "cuda" and not split and _is_faster(call, args):
        implementation = "pallas"
    if implementation in ("auto", "xla"):
        return cpu.run if platform == "cpu" and not split else xla.run
    if implementation == "pallas" and (obstacle := _obstacle(call, platform)):
        raise ValueError(
            f'implementation="pallas" cannot run {call.program.name}: {obstacle}. '
            'Use "auto" or "xla", or "interpret" to emulate the kernel.'
        )
    # Importing Pallas takes over a second.
    from camml_kernels import mosaic_gpu, tpu

    backend = tpu if platform == "tpu" else mosaic_gpu
    return functools.partial(backend.run, interpret=implementation == "interpret")


def implementation_of(program: jax.stages.Compiled | jax.stages.Lowered) -> Implementation:
    """Says what a compiled program really runs, whichever implementation was asked for.

    Args:
        program: The result of `jax.jit(f).lower(...)`, or of compiling that.

    Returns:
        `"pallas"` if it holds at least one GPU or TPU kernel, and otherwise `"xla"`.
    """
    return "pallas" if _KERNEL_CALL.search(program.as_text() or "") else "xla"


def _is_faster(call: Call, args: Sequence[Any]) -> bool:
    program = call.program
    dtype = min((*(arg.dtype for arg in args), *call.dtypes), key=lambda dtype: dtype.itemsize)
    card = cards.target().device_kind
    key = table.Key(card, jax.__version__, program.operation, dtype.name, program.width)
    if not table.favours_kernel(key, call.rows * program.width) or _obstacle(call, "cuda"):
        return False
    # Measurements say nothing of a pattern, such as all pairs, that a kernel must first expand.
    shapes = [*(arg.shape for arg in args), *call.shapes]
    return not folding.plan(call.batch, shapes, block=1).expands(shapes)


def _obstacle(call: Call, platform: str) -> str | None:
    if platform not in ("cuda", "tpu"):
        return f"it needs an NVIDIA GPU or a TPU, and the platform is {platform}"
    if platform == "cuda" and (obstacle := cards.obstacle(cards.target())):
        return obstacle
    if call.program.dtype != np.float32:
        return f"kernels compute in float32, not {call.program.dtype}"
    if call.program.width > _WIDEST_ROW:
        return f"rows hold at most {_WIDEST_ROW} elements, not {call.program.width}"
    if call.rows * call.program.width > _MOST_ELEMENTS:
        return f"arrays hold at most {_MOST_ELEMENTS} elements"
    return None
