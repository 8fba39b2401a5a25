"""Lines rows up with the vector lanes.

Loops vectorise along their last axis, which holds the factors. A few factors, or an odd number,
would leave lanes idle, so that axis takes several repeats of them.
"""

from collections.abc import Sequence

from jax import Array, lax

from camml_kernels import folding
from camml_kernels.call import Call, sum_to
from camml_kernels.cpu import chunks, stages
from camml_kernels.cpu.stages import LANES


def run(call: Call, args: Sequence[Array]) -> list[Array]:
    plan = _plan(call, [arg.shape for arg in args] + call.shapes)
    if plan is None:
        return chunks.run(call, args)
    batch, shared = (plan.groups, plan.periods, plan.period), list(map(plan.shares, call.shapes))
    leading = tuple((plan.groups, 1, plan.period) if once else batch for once in shared)
    dtypes = (call.program.dtype,) * len(shared)  # sums must not be rounded yet
    folded = [a.reshape(plan.groups, -1, plan.period, *a.shape[2:]) for a in map(plan.fold, args)]
    results = chunks.run(Call(call.program, batch, leading, dtypes), folded)
    unfolded = map(plan.unfold, (lax.collapse(result, 1, 3) for result in results), shared)
    rows = zip(unfolded, call.shapes, call.dtypes, strict=True)
    return [sum_to(result, shape).astype(dtype) for result, shape, dtype in rows]


def _plan(call: Call, shapes: Sequence[tuple[int, ...]]) -> folding.Folding | None:
    """Returns a folding if there is one that pays, and that broadcasts nothing in memory."""
    plan = folding.plan(call.batch, shapes, block=1)
    if plan.expands(shapes) or stages.temporaries(call.program) < call.program.width / 4:
        return None
    periods = (plan.factors * n for n in range(1, LANES + 1) if plan.periods % n == 0)
    period = min(periods, key=_turns)
    return plan._replace(period=period) if _turns(period) < 0.9 * _turns(call.batch[-1]) else None


def _turns(length: int) -> float:
    """The turns that a loop takes for each element: whole vectors, then the rest one by one."""
    return sum(divmod(length, LANES)) / length
