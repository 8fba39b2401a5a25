"""Checks one kernel at one width against float64, and times it beside XLA."""

import contextlib
import functools
import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from camml_jax import geometry

ORDERS = "value", "gradient", "second"
TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2}  # on the norm of the error, relative
_MOST_CHECKED = 2**23  # elements: enough that every thread block goes round its loop several times
_TIMED_ELEMENTS = 2**28  # that one timing goes through, so that it outlasts its launch
_MOST_REPEATS = 50
_ROUNDS = 5


class Trial(NamedTuple):
    """A kernel to measure.

    Attributes:
        operation: Its name in `camml_jax.geometry`.
        dtype: The name of the vectors' dtype.
        width: The length of a vector.
        sizes: The numbers of elements to time it at.
        implementation: `"pallas"`, or `"interpret"` for a rehearsal.
        factors: How many curvatures and base points the rows share.
    """

    operation: str
    dtype: str
    width: int
    sizes: Sequence[int]
    implementation: str = "pallas"
    factors: int = 8


def arguments(trial: Trial, elements: int) -> tuple[np.ndarray, ...]:
    """Returns a layer's arguments: the last vector has many rows, and the others are shared.

    Hyperbolic vectors are long enough to take every branch of the formulas. Spherical ones stay
    clear of the antipode, where the map jumps and no float32 arithmetic meets the tolerance.
    """
    rng, factors = np.random.default_rng(0), trial.factors
    *shared, last, _, _ = inspect.signature(getattr(geometry, trial.operation)).parameters
    k = np.linspace(-1, 1, factors, dtype=np.float32)

    def vectors(rows: int, longest: np.ndarray | float) -> np.ndarray:
        values = rng.standard_normal((rows, factors, trial.width), np.float32)
        lengths = rng.uniform(0.4, 1, (rows, factors)) * longest / np.linalg.norm(values, axis=-1)
        return (values * lengths[..., None]).astype(jnp.dtype(trial.dtype))

    # An odd count leaves the last block short. Rows repeat with a prime period, unlike any block's.
    rows = elements // (factors * trial.width) | 1
    many = vectors(min(rows, 10_007), np.where(k > 0, 0.75, 2.0 if last == "v" else 0.9))
    return *(vectors(1, 0.25)[0] for _ in shared), np.resize(many, (rows, *many.shape[1:])), k


@functools.cache
def orders(operation: str, implementation: str) -> dict[str, Callable]:
    """Returns the value and two derivatives, each a function of `(args, cotangent, directions)`."""
    function = functools.partial(getattr(geometry, operation), implementation=implementation)

    def value(args: tuple, *_: Any) -> Any:
        return function(*args)

    def gradient(args: tuple, cotangent: Any, *_: Any) -> Any:
        return jax.vjp(function, *args)[1](cotangent)

    def second(args: tuple, cotangent: Any, directions: tuple) -> Any:
        return jax.vjp(gradient, args, cotangent)[1](directions)

    return dict(zip(ORDERS, (value, gradient, second), strict=True))


def inputs(trial: Trial, elements: int) -> tuple:
    """Returns what the functions of `orders` take."""
    args = arguments(trial, elements)
    result = jax.eval_shape(getattr(geometry, trial.operation), *args)
    noise = np.random.default_rng(1).uniform(-1, 1, 100_003).astype(result.dtype)
    directions = tuple(np.resize(noise[::-1].astype(a.dtype), a.shape) for a in args)
    return args, np.resize(noise, result.shape), directions


def prepare_check(trial: Trial) -> Callable[[], dict[str, float]]:
    """Compiles, and returns a function that gives each order's worst relative error."""
    given = inputs(trial, min(max(trial.sizes), _MOST_CHECKED))
    exact = jax.tree.map(lambda array: array.astype(np.float64), given)
    kernels = _compile(orders(trial.operation, trial.implementation), given)
    with jax.enable_x64():
        references = _compile(orders(trial.operation, "xla"), exact)

    def error(order: str) -> float:
        results = jax.device_get(kernels[order](*given))
        with jax.enable_x64():
            truths = jax.device_get(references[order](*exact))
        errors = jax.tree.map(
            lambda result, truth: np.linalg.norm(result - truth) / np.linalg.norm(truth),
            results,
            truths,
        )
        return float(np.max(jax.tree.leaves(errors)))  # NumPy's maximum keeps a NaN

    return lambda: {order: error(order) for order in ORDERS}


def prepare_timing(trial: Trial, elements: int) -> Callable[[], list[dict[str, Any]]]:
    """Compiles, and returns a function that gives each order's seconds, and the bytes it moves."""
    given, repeats = inputs(trial, elements), min(_TIMED_ELEMENTS // elements, _MOST_REPEATS) or 1
    forms = {
        "kernel": orders(trial.operation, trial.implementation),
        "xla": orders(trial.operation, "xla"),
    }
    # A large array is timed by calls in a row, since a loop's carry could cost it an extra copy.
    looped = repeats if repeats == _MOST_REPEATS else 1
    programs = {
        form: _compile({order: _looped(f, looped) for order, f in functions.items()}, given)
        for form, functions in forms.items()
    }

    def measure() -> list[dict[str, Any]]:
        on_device, rows = jax.device_put(given), []
        for count, order in enumerate(ORDERS, 1):
            runs = {form: functools.partial(programs[form][order], *on_device) for form in forms}
            moved = jax.tree.leaves((on_device[:count], runs["kernel"]()))
            seconds = least_seconds(runs, repeats // looped)
            rows.append(
                {"elements": elements, "order": order, "bytes": sum(a.nbytes for a in moved)}
                | {form: seconds[form] / looped for form in forms}
            )
        return rows

    return measure


def least_seconds(runs: Mapping[str, Callable], calls: int) -> dict[str, float]:
    """Times one call of each run. They take turns, and other work can only slow them down."""
    least = dict.fromkeys(runs, np.inf)
    for _ in range(_ROUNDS):
        for name, run in runs.items():
            began = time.perf_counter()
            for _ in range(calls):
                result = run()
            jax.block_until_ready(result)
            least[name] = min(least[name], (time.perf_counter() - began) / calls)
    return least


def _compile(functions: dict[str, Callable], given: tuple) -> dict[str, Callable]:
    return {order: jax.jit(f).lower(*given).compile() for order, f in functions.items()}


def _looped(function: Callable, count: int) -> Callable:
    """Runs it many times in one call, since launching a small one takes longer than its work."""

    def run(args: tuple, *rest: Any) -> Any:
        def again(_: Any, scale: Any) -> tuple:
            # A new curvature each time keeps the work inside the loop.
            return function((*args[:-1], args[-1] * scale), *rest), None

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, args, *rest))
        return lax.scan(again, zeros, np.linspace(0.9, 1, count, dtype=np.float32))[0]

    return run if count > 1 else function


def run(trial: Trial, alone: contextlib.AbstractContextManager) -> dict[str, Any]:
    """Compiles, and then checks and times the kernel.

    Args:
        trial: What to measure.
        alone: Entered for all work on the device, so that trials can compile side by side.

    Returns:
        `errors` by order, `times` as rows for each size and order, and a `fault` if it is wrong.
    """
    check = prepare_check(trial)
    timings = [prepare_timing(trial, elements) for elements in sorted(trial.sizes)]
    with alone:
        errors = check()
        if not all(error <= TOLERANCES[trial.dtype] for error in errors.values()):
            fault = f"wrong: it differs from float64 by {np.max([*errors.values()]):.1e}"
            return {"errors": errors, "times": [], "fault": fault}
        times = []
        for measure in timings:
            try:
                times += measure()
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error) or not times:
                    raise
                break  # the smaller sizes still stand
    return {"errors": errors, "times": times}
