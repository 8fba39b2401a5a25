"""One suite for every back end. On a GPU, run it with JAX_PLATFORMS=cuda to include the kernels."""

import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import camml_kernels
from camml_jax import geometry
from camml_kernels import cpu, tpu, xla
from camml_kernels.call import Call
from tests.kernels.lowering import lowered

KERNELS = ["expmap", "logmap", "expmap0", "logmap0", "rebase", "dist"]
IMPLEMENTATIONS = ["xla", "pallas" if jax.default_backend() == "gpu" else "interpret"]


def arguments(name, rows, factors, dim, dtype="float32", tasks=()):
    """The last vector has a value for every row. The others and `k` are shared, as in a layer."""
    rng = np.random.default_rng(0)
    count = len(inspect.signature(getattr(geometry, name)).parameters) - 2
    shapes = [(factors, dim)] * (count - 1) + [(rows, factors, dim)]
    vectors = [jnp.asarray(rng.uniform(-0.5, 0.5, tasks + s) / dim**0.5, dtype) for s in shapes]
    return *vectors, jnp.asarray(rng.uniform(-2, 2, (*tasks, factors)), "float32")


def reference(name):
    """The bare formula under JAX's own vmap and autodiff, with no primitive of ours."""
    formula = inspect.unwrap(getattr(geometry, name))
    return lambda *args: jax.vmap(jax.vmap(formula), [None] * (len(args) - 2) + [0, None])(*args)


def derivatives(f, order):
    """Returns the value and gradients in all arguments, of first to `order`th order."""

    def next_order(f):
        return lambda *args: jax.grad(
            lambda a: sum(jnp.sin(x).mean() for x in jax.tree.leaves(f(*a)))
        )(args)

    ladder = [f]
    for _ in range(order):
        ladder.append(next_order(ladder[-1]))
    return jax.jit(lambda *args: [g(*args) for g in ladder])


def assert_close(results, expected, tolerance=2e-5):
    for result, truth in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        result, truth = np.asarray(result, float), np.asarray(truth, float)
        assert result.shape == truth.shape
        assert np.linalg.norm(result - truth) <= tolerance * np.linalg.norm(truth)


@pytest.mark.parametrize("name", KERNELS)
def test_derivatives_to_third_order(name):
    args = arguments(name, rows=27, factors=10, dim=7)
    cotangent = jax.random.normal(
        jax.random.key(0), jax.eval_shape(getattr(geometry, name), *args).shape
    )

    def ladder(f):
        # Each order pulls the arguments back through the one before, so it runs one new kernel.
        def first(args):
            return jax.vjp(f, *args)[1](cotangent)

        def second(args):
            return jax.vjp(first, args)[1](directions)[0]

        directions = args
        return jax.jit(lambda a: (f(*a), first(a), second(a), jax.vjp(second, a)[1](directions)))(
            args
        )

    expected = ladder(reference(name))
    for implementation in IMPLEMENTATIONS:
        assert_close(
            ladder(functools.partial(getattr(geometry, name), implementation=implementation)),
            expected,
            1e-4,
        )


@pytest.mark.parametrize("name", KERNELS)
def test_forward_mode_under_nested_vmap(name):
    args = arguments(name, rows=45, factors=4, dim=4, tasks=(2, 3))

    def transformed(f):
        def slope(*args):
            return jax.jvp(
                lambda *a: (f(*a), jax.grad(lambda k: f(*a[:-1], k).sum())(a[-1])), args, args
            )

        # The outer map shares the last vector, and the inner one finds it on another axis.
        axes = [0] * (len(args) - 2)
        mapped = jax.vmap(jax.vmap(slope, [*axes, 1, 0]), [*axes, None, 0])
        return jax.jit(mapped)(*args[:-2], args[-2][0].swapaxes(0, 1), args[-1])

    expected = transformed(reference(name))
    for implementation in IMPLEMENTATIONS:
        assert_close(
            transformed(functools.partial(getattr(geometry, name), implementation=implementation)),
            expected,
        )


@pytest.mark.parametrize(
    "size",
    [
        (1, 1, 3),
        (5, 3, 42),
        (75, 1, 1600),
        (75, 8, 5),
        (33, 8, 10),
        (75, 16, 4),
        (5, 16, 40),
        (9, 4, 32),
        (75, 10, 10),
    ],
)
def test_awkward_sizes(size):
    args = arguments("rebase", *size)
    expected = derivatives(reference("rebase"), 1)(*args)
    for implementation in IMPLEMENTATIONS:
        assert_close(
            derivatives(functools.partial(geometry.rebase, implementation=implementation), 1)(
                *args
            ),
            expected,
        )


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_bfloat16_and_scan(implementation):
    args = arguments("rebase", 40, 8, 4, jnp.bfloat16)

    def twice(f):
        return lambda x, y, v, k: jax.lax.scan(lambda v, _: (f(x, y, v, k), None), v, length=2)[0]

    results = derivatives(
        twice(functools.partial(geometry.rebase, implementation=implementation)), 1
    )(*args)
    assert [x.dtype for x in jax.tree.leaves(results)] == [jnp.bfloat16] * 4 + [jnp.float32]
    assert_close(
        results,
        derivatives(twice(reference("rebase")), 1)(*(a.astype("float32") for a in args)),
        3e-2,
    )


def test_any_broadcast_pattern():
    rng = np.random.default_rng(0)
    x, y, k = (
        jnp.asarray(rng.uniform(-0.3, 0.3, s), "float32")
        for s in [(9, 1, 5, 3), (1, 31, 1, 3), (31, 5)]
    )
    results = [
        derivatives(functools.partial(geometry.dist, implementation=i), 1)(x, y, k)
        for i in IMPLEMENTATIONS
    ]
    assert_close(*results)


@pytest.mark.parametrize(
    ("rows", "factors", "dim", "dtype"),
    [(520, 3, 5, "float32"), (257, 5, 4, "float32"), (520, 2, 4, "bfloat16")],
    ids=["repeats fill the lanes", "prime rows", "partial sums"],
)
def test_the_cpu_arrangement_of_many_rows(rows, factors, dim, dtype, monkeypatch):
    monkeypatch.setattr(cpu.chunks, "_CHUNK_ROWS", 200)
    args = arguments("rebase", rows, factors, dim, dtype, tasks=(2,))
    exact = (a.astype("float32") for a in args)
    assert_close(
        derivatives(jax.vmap(geometry.rebase), 1)(*args),
        derivatives(jax.vmap(reference("rebase")), 1)(*exact),
        2e-5 if dtype == "float32" else 3e-2,
    )


def test_collecting_terms_keeps_small_differences_exact():
    def formula(x, y, c):
        apart, back = c * (x - y), c * x - c * y
        return jnp.sum(apart * x), jnp.sum(back * back)

    x = jnp.array([1000.0, -999.0])
    program = camml_kernels.trace(formula, ((2,), (2,), ()), np.dtype("float32"))
    results = camml_kernels.map_rows(program, x, x - 2.0**-10, jnp.array(4.0))
    np.testing.assert_array_equal(results, [2.0**-8, 2.0**-15])


@pytest.mark.parametrize("misfit", [jnp.max, jnp.cumsum, jnp.flip, lambda x: x[0], lambda x: x @ x])
def test_a_formula_that_mixes_coordinates_is_refused(misfit):
    def formula(x):
        return x * misfit(x)

    program = camml_kernels.trace(formula, ((3,),), np.dtype("float32"))
    with pytest.raises(ValueError, match=r"`formula` uses .* only elementwise"):
        camml_kernels.map_rows(program, jnp.ones((3, 3)))


def test_the_backward_pass_stores_only_the_inputs():
    args = arguments("rebase", 50, 4, 8)
    stored = jax.tree.leaves(jax.vjp(geometry.rebase, *args)[1])
    assert sum(x.size for x in stored) <= sum(x.size for x in args)


def summing_call():
    """A call of someone else's formula, with a summed result, and its arguments."""

    def formula(x, y, c):
        return x * jnp.exp(-c * jnp.sum(x * y)), jnp.sum(y * y) * c, jnp.zeros_like(x)

    program = camml_kernels.trace(formula, ((3,), (3,), ()), np.dtype("float32"))
    rng = np.random.default_rng(0)
    x, y, c = (jnp.asarray(rng.normal(size=s), "float32") for s in [(1, 2, 3), (301, 2, 3), (1, 2)])
    expected = jax.vmap(jax.vmap(formula), (None, 0, None))(x[0], y, c[0])
    call = Call(program, (301, 2), ((301, 2), (1, 2), (301, 2)), (program.dtype,) * 3)
    return call, (x, y, c), [expected[0], expected[1].sum(0, keepdims=True), expected[2]]


def test_the_other_back_ends(monkeypatch):
    call, args, expected = summing_call()
    monkeypatch.setattr(cpu.chunks, "_CHUNK_ROWS", 16)
    monkeypatch.setattr(cpu.chunks, "_has_temporaries", lambda call: True)
    assert "scan" in str(jax.make_jaxpr(functools.partial(cpu.run, call))(*args))
    for run in xla.run, cpu.run, functools.partial(tpu.run, interpret=True):
        assert_close(jax.jit(functools.partial(run, call))(*args), expected)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(("factors", "dim", "dtype"), [(10, 10, "float32"), (16, 4, "bfloat16")])
def test_every_kernel_lowers_for_cuda(name, factors, dim, dtype):
    f = jax.vmap(functools.partial(getattr(geometry, name), implementation="pallas"))
    text = lowered(derivatives(f, 2), *arguments(name, 75, factors, dim, dtype, tasks=(2,)))
    assert text.count("mosaic_gpu") >= 3


@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_lowers_for_tpu(name):
    f = jax.vmap(functools.partial(getattr(geometry, name), implementation="pallas"))
    text = lowered(
        derivatives(f, 1),
        *arguments(name, 75, 8, 5, tasks=(2,)),
        kind="TPU v5 lite",
        platform="tpu",
    )
    assert text.count("tpu_custom_call") >= 2


def test_a_padded_row_lowers_for_cuda():
    f = functools.partial(geometry.rebase, implementation="pallas")
    assert "mosaic_gpu" in lowered(derivatives(f, 1), *arguments("rebase", 75, 3, 42))


def test_wide_rows_keep_within_a_tpus_vector_memory():
    def scoped_mib(name, dim, kind="TPU v6 lite"):
        f = functools.partial(getattr(geometry, name), implementation="pallas")
        text = lowered(f, *arguments(name, 2, 1, dim), kind=kind, platform="tpu")
        asked = re.search(r"scoped_memory_configs.*?size\\22: ?(\d+)", text)
        return asked and int(asked[1]) / 2**20

    # Two buffers each for 128 rows in and out take 8 MiB, where 512 rows would take 32.
    assert tpu._fit(camml_kernels.trace(jnp.negative, [(4096,)], "float32"), False) == (128, None)
    assert scoped_mib("rebase", 40) is None
    assert 16 < scoped_mib("rebase", 4096) < 128
    with pytest.raises(ValueError, match=r"rows of 4096 elements need \d+ MiB .* Use"):
        scoped_mib("rebase", 4096, "TPU v4")
