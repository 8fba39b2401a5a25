"""What a formula may contain. Back ends move the rows' axes about, which only these survive."""

from typing import Any

import jax
import numpy as np

from camml_kernels.program import Program

_ELEMENTWISE = {
    "abs", "acos", "acosh", "add", "add_any", "and", "asin", "asinh", "atan", "atan2", "atanh",
    "bessel_i0e", "bessel_i1e", "bitcast_convert_type", "cbrt", "ceil", "clamp",
    "convert_element_type", "cos", "cosh", "digamma", "div", "eq", "erf", "erf_inv", "erfc",
    "exp", "exp2", "expm1", "floor", "ge", "gt", "integer_pow", "is_finite", "le", "lgamma", "log",
    "log1p", "log2", "logistic", "lt", "max", "min", "mul", "ne", "neg", "nextafter", "not",
    "one_minus_square", "or", "polygamma", "pow", "reduce_precision", "rem", "round", "rsqrt",
    "select_n", "shift_left", "shift_right_arithmetic", "shift_right_logical", "sign", "sin",
    "sinh", "sqrt", "square", "sub", "tan", "tanh", "xor",
}  # fmt: skip
_IDENTITIES = {
    "convert_element_type",
    "copy",
    "pvary",
    "reduce_sum",
    "reshape",
    "reshard",
    "stop_gradient",
}


def is_identity(eqn: Any) -> bool:
    """Whether an equation changes no number. Autodiff emits some just to name another mesh."""
    name, types = (
        eqn.primitive.name,
        {(v.aval.shape, v.aval.dtype) for v in (*eqn.invars, *eqn.outvars)},
    )
    return name in _IDENTITIES and len(types) == 1


def check(program: Program, eqn: Any) -> None:
    """Refuses an equation unless it is elementwise, spreads a scalar or sums a whole vector."""
    name = eqn.primitive.name
    if (
        name not in _ELEMENTWISE
        and not is_identity(eqn)
        and name not in ("broadcast_in_dim", "reduce_sum")
    ):
        raise _refusal(program, f"`{name}`")
    for var in *eqn.invars, *eqn.outvars:
        if var.aval.shape not in ((), (program.width,)):
            raise _refusal(program, f"an array of shape {var.aval.shape}")


def nested(program: Program, eqn: Any) -> Program:
    """Returns the program that a formula applies to its own row, so that it can be inlined."""
    call = eqn.params["call"]
    if call.batch:
        raise _refusal(program, f"`{call.program.name}` on a batch of shape {call.batch}")
    if any(var.aval.dtype != call.program.dtype for var in (*eqn.invars, *eqn.outvars)):
        raise ValueError(
            f"`{program.name}` calls `{call.program.name}` with mixed dtypes: "
            f"keep its arguments and results in {call.program.dtype}"
        )
    return call.program


def constant(program: Program, value: Any) -> np.generic:
    """Returns the number that a formula has closed over."""
    if isinstance(value, jax.core.Tracer) or np.ndim(value):
        raise ValueError(f"`{program.name}` closes over an array: pass it as an argument instead")
    return np.asarray(value).flat[0]


def _refusal(program: Program, culprit: str) -> ValueError:
    return ValueError(
        f"`{program.name}` uses {culprit}, but a formula may use only elementwise arithmetic and "
        "sums of whole vectors: write an inner product as sum(x * y), without keepdims"
    )
