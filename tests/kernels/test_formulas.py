"""Whatever formula the compiler accepts must give plain JAX's own value and derivatives."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import camml_kernels
from camml_kernels import tpu, xla
from camml_kernels.call import Call

# For a longer search: FORMULAS=300 pytest tests/kernels/test_formulas.py
FORMULAS = int(os.environ.get("FORMULAS", "10"))


@jax.custom_jvp
def steep(a):
    return jnp.sin(a)


steep.defjvp(lambda primals, tangents: (steep(*primals), 3 * tangents[0]))


@jax.custom_vjp
def reversed_gradient(a):
    return a


reversed_gradient.defvjp(lambda a: (a, None), lambda _, cotangent: (-cotangent,))

# Each takes two earlier values, scalars or vectors, and one of the formula's input vectors.
STEPS = {
    "add": lambda a, b, x: a + b,
    "subtract": lambda a, b, x: a - b,
    "multiply": lambda a, b, x: a * b,
    "divide": lambda a, b, x: a / (1 + b * b),
    "shift": lambda a, b, x: 0.5 - a,
    "sum": lambda a, b, x: jnp.sum(a) / 4,
    "mean": lambda a, b, x: jnp.mean(a + b),
    "inner product": lambda a, b, x: jnp.sum(a * x) / 4,
    "spread": lambda a, b, x: jnp.broadcast_to(a, x.shape),
    "ones": lambda a, b, x: a * jnp.ones_like(x),
    "constant": lambda a, b, x: jnp.full_like(a, 0.25),
    "exp": lambda a, b, x: jnp.exp(-a * a),
    "cos": lambda a, b, x: jnp.cos(a),
    "tanh": lambda a, b, x: jnp.tanh(a),
    "root": lambda a, b, x: jnp.sqrt(1 + a * a),
    "power": lambda a, b, x: (2 + jnp.sin(a)) ** -2,
    "softplus": lambda a, b, x: jax.nn.softplus(a),
    "infinite at zero": lambda a, b, x: a * jnp.log(x * x) / 4,
    "where": lambda a, b, x: jnp.where(a > 0.1, b, a * b),
    "clamp": lambda a, b, x: lax.clamp(-0.7, a + b, jnp.full_like(a + b, jnp.sum(x * x))),
    "count": lambda a, b, x: a * jnp.sum(2 * (x >= 0) - (b > 0.1).astype(int)) / 8,
    "stop": lambda a, b, x: a * lax.stop_gradient(b),
    "custom derivative": lambda a, b, x: steep(a),
}
MISFITS = {
    "max": lambda x: jnp.max(x),
    "index": lambda x: x[0],
    "shift": lambda x: lax.pad(x, 0.0, [(1, -1, 0)]),
    "window": lambda x: lax.reduce_window(x, 0.0, lax.add, (3,), (1,), "SAME"),
    "overwrite": lambda x: lax.dynamic_update_slice(x, 2 * x, (0,)),
    "outer product": lambda x: jnp.sum(x[:, None] * x),
    "another width": lambda x: jnp.sum(jnp.sum(x) * jnp.ones(11)),
    "positions": lambda x: x * jnp.arange(len(x)),
    "closure": lambda x: x * np.linspace(1, 2, len(x), dtype="float32"),
    "branch": lambda x: lax.cond(jnp.sum(x) > 0, jnp.sin, jnp.cos, x),
    "custom_vjp": reversed_gradient,
}


def random_formula(rng, inputs):
    """Returns a formula whose first argument is a vector, and whether it must be accepted."""
    names = rng.choice(list(STEPS), 9)
    # Operands are mostly recent values, so that the steps build on each other.
    picks = [np.minimum(rng.geometric(0.35, 2), inputs + i) for i in range(len(names))]
    misfit = rng.choice(list(MISFITS)) if rng.random() < 0.15 else None

    def formula(x, *others):
        values = [*others, MISFITS[misfit](x) if misfit else x]
        for name, (a, b) in zip(names, picks, strict=True):
            values.append(STEPS[name](values[-a], values[-b], x))
        return values[-1], jnp.sum(values[-2] + values[-5]), values[-3] * values[-4]

    return formula, misfit is None


def plain(formula, rows):
    """The formula under JAX's own vmap and autodiff."""

    def mapped(*args):
        pairs = list(zip(args, rows, strict=True))
        batch = jnp.broadcast_shapes(*(a.shape[: a.ndim - len(row)] for a, row in pairs))
        function = formula
        for _ in batch:
            function = jax.vmap(function)
        return jax.tree.leaves(function(*(jnp.broadcast_to(a, batch + row) for a, row in pairs)))

    return mapped


def fused(formula, rows, implementation="auto"):
    program = camml_kernels.trace(formula, rows, "float32")
    return functools.partial(camml_kernels.map_rows, program, implementation=implementation)


def two_derivatives(f, args):
    def gradient(args):
        return jax.grad(lambda a: sum(jnp.arcsinh(result).sum() for result in f(*a)))(args)

    return jax.jit(lambda a: (f(*a), gradient(a), jax.vjp(gradient, a)[1](a)))(args)


def assert_agree(results, expected):
    for result, truth in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        assert result.shape == truth.shape
        assert np.isfinite(truth).all()
        np.testing.assert_allclose(result, truth, rtol=0, atol=1e-4 * (1 + np.abs(truth).max()))


@pytest.mark.parametrize("seed", range(FORMULAS))
def test_a_random_formula_is_refused_or_right(seed):
    rng = np.random.default_rng(seed)
    width = int(rng.choice([1, 3, 4, 7, 9, 13, 42]))
    rows = [(width,), *[(width,) if rng.random() < 0.4 else () for _ in range(rng.integers(3))]]
    formula, fits = random_formula(rng, len(rows))
    leading = [(45, 3), *[[(45, 3), (3,), (45, 1), ()][rng.integers(4)] for _ in rows[1:]]]
    args = tuple(
        jnp.asarray(rng.uniform(0.2, 1, lead + row) * rng.choice([-1, 1], lead + row), "float32")
        for lead, row in zip(leading, rows, strict=True)
    )
    expected = None
    for implementation in "xla", "interpret":
        try:
            results = two_derivatives(fused(formula, rows, implementation), args)
        except ValueError as error:
            assert not fits and str(error).startswith("`formula`"), error
            continue
        expected = expected or two_derivatives(plain(formula, rows), args)
        assert_agree(results, expected)


@pytest.mark.parametrize("implementation", ["xla", "interpret"])
def test_sums_count_every_coordinate_and_no_padding(implementation):
    x = jnp.ones((2, 7))
    shifted = fused(lambda x, c: jnp.sum(x + c) * c, [(7,), ()], implementation)
    assert jax.grad(lambda c: shifted(x, c)[0].sum())(2.0) == 70

    def sums(x):
        return jnp.sum(jnp.exp(x - 1)), jnp.sum(1 / x), jnp.sum(jnp.full_like(x, jnp.sum(x))), 2.0

    results = fused(sums, [(7,)], implementation)(x)
    np.testing.assert_array_equal(results, [[7, 7], [7, 7], [49, 49], [2, 2]])


@pytest.mark.parametrize("run", [xla.run, functools.partial(tpu.run, interpret=True)])
def test_the_accelerators_back_ends_sum_a_spread_scalar(run):
    program = camml_kernels.trace(
        lambda x, c: jnp.sum(jnp.full_like(x, c) ** 2) + x, [(7,), ()], "float32"
    )
    call = Call(program, (2,), ((2,),), (program.dtype,))
    (result,) = jax.jit(functools.partial(run, call))(jnp.ones((2, 7)), jnp.array([1.0, 2.0]))
    np.testing.assert_array_equal(result, [[8] * 7, [29] * 7])


def test_a_kernels_square_root_at_the_ends_of_its_range():
    (roots,) = fused(lambda x: jnp.sqrt(x), [(4,)], "interpret")(jnp.array([-1, 0, 4, np.inf]))
    np.testing.assert_allclose(roots, [np.nan, 0, 2, np.inf], rtol=1e-6)


def test_the_sum_of_a_small_difference_is_exact():
    x = jnp.array([4096.0, 2.0**-12, 4096.0])
    (total,) = fused(lambda x, y: jnp.sum(x - y), [(3,), (3,)])(x, x.at[1].set(0))
    assert total == 2.0**-12


@pytest.mark.parametrize("name", MISFITS)
def test_a_misfit_is_refused_by_the_formulas_name(name):
    def formula(x):
        return MISFITS[name](x)

    with pytest.raises(ValueError, match=r"^`formula` (uses|closes over)"):
        fused(formula, [(7,)])(jnp.ones((7, 7)))


@pytest.mark.parametrize(
    ("formula", "rows", "args", "message"),
    [
        (lambda x, y: x * jnp.sum(y), [(3,), (5,)], [np.ones(3), np.ones(5)], "one width"),
        (lambda x: x, [(2, 2)], [np.ones((2, 2))], "one width"),
        (lambda x: x > 0, [(3,)], [np.ones(3)], "floats, not bool"),
        (lambda x: jnp.sum(x), [(3,)], [np.ones((4, 1))], r"traced for \[..., 3\]"),
        (lambda x: jnp.sum(x), [(3,)], [np.ones(3) * 1j], "must be real"),
        (lambda x: jnp.sum(x), [(3,)], [np.ones(3)] * 2, "takes 1 arguments"),
        (lambda x: fused(jnp.sin, [()])(x), [(3,)], [np.ones(3)], "on a batch"),
    ],
)
def test_shapes_and_dtypes_that_do_not_fit(formula, rows, args, message):
    with pytest.raises(ValueError, match=message):
        fused(formula, rows)(*args)


def test_a_formula_is_fixed_when_it_is_traced():
    def product(x):
        for c in 2, 3:
            (x,) = fused(lambda x: x * c, [(3,)])(x)  # noqa: B023
        return x.sum()

    value, gradient = jax.jit(jax.value_and_grad(product))(jnp.ones(3))
    assert (value, *gradient) == (18, 6, 6, 6)


def test_a_formula_may_close_over_a_number_but_not_a_traced_one():
    def scaled(c):
        return fused(lambda x: x * c, [(3,)])(jnp.ones(3))[0].sum()

    assert scaled(jnp.float32(2)) == 6
    with pytest.raises(ValueError, match="pass it as an argument"):
        jax.grad(scaled)(2.0)


def test_a_shared_arguments_gradient_is_summed_over_a_checked_shard_map():
    scaled, mesh = (
        fused(lambda x, c: x * x * c, [(3,), ()]),
        jax.sharding.Mesh(jax.devices(), "rows"),
    )
    rows = jax.P("rows")
    mapped = jax.shard_map(scaled, mesh=mesh, in_specs=(rows, jax.P()), out_specs=rows)
    slope = jax.grad(lambda c: mapped(jnp.full((mesh.size, 3), 2.0), c)[0].sum())
    assert "psum" in str(jax.make_jaxpr(slope)(1.0))
    assert jax.jit(slope)(1.0) == 12 * mesh.size
