import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import test_util

from camml_jax import meta
from camml_jax.meta.linalg import solve_symmetric

KEY = jax.random.key(0)
SHAPES = [(7, 3), (3, 7), (1, 4), (3, 3, 2, 5), (3, 3, 1, 16)]  # wide, tall and convolutional
GAPS = {
    "held": meta.gap(through_basis=False),
    "through": meta.gap(),
    "approximate": meta.approximate_gap(),
}


def apply(rule, learned, grads, step=0):
    return rule.update(learned, grads, rule.start(learned, grads), grads, jnp.array(step))[0]


def kernel(shape):
    return {
        "kernel": jnp.asarray(np.random.default_rng(0).normal(size=shape)),
        "bias": jnp.ones(shape[-1]),
    }


def trained(rule, grads):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: x + rng.normal(size=x.shape), rule.init(KEY, grads))


@pytest.mark.parametrize(
    "rule",
    [*GAPS.values(), meta.meta_curvature(), meta.scale_per_parameter(), meta.scale_per_step(2)],
)
def test_learned_rules_start_as_maml(rule):
    grads = {str(shape): kernel(shape) for shape in SHAPES}
    chex.assert_trees_all_close(
        jax.jit(lambda g: apply(rule, rule.init(KEY, g), g))(grads), grads, atol=2e-6
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_gap_scales_singular_values_and_is_positive_definite(shape, float64):
    grads = kernel(shape)
    learned = trained(GAPS["held"], grads)
    scales = np.logaddexp(0, 2 * learned[meta.GAP_SCALES]["kernel"] + np.log(np.expm1(2))) / 2
    u, s, vt = np.linalg.svd(grads["kernel"].reshape(-1, shape[-1]).T, full_matrices=False)
    preconditioner = np.eye(len(u)) + u * (scales - 1) @ u.T
    assert np.linalg.eigvalsh(preconditioner).min() > 0
    for rule in GAPS["held"], GAPS["through"]:
        result = (
            jax.jit(apply, static_argnums=0)(rule, learned, grads)["kernel"]
            .reshape(-1, shape[-1])
            .T
        )
        np.testing.assert_allclose(result, u * (scales * s) @ vt, atol=1e-10)
    # With U held, the rule's Jacobian is the preconditioner of Theorem 1.
    direction = {"kernel": jnp.cos(grads["kernel"]), "bias": grads["bias"]}
    slope = jax.jit(lambda g, d: jax.jvp(lambda g: apply(GAPS["held"], learned, g), (g,), (d,))[1])(
        grads, direction
    )
    unfolded = [x["kernel"].reshape(-1, shape[-1]).T for x in (slope, direction)]
    np.testing.assert_allclose(unfolded[0], preconditioner @ unfolded[1], atol=1e-10)


@pytest.mark.parametrize("shape", SHAPES[:2])
def test_the_derivative_through_the_basis_is_exact(shape, float64):
    rule, grads = GAPS["through"], kernel(shape)
    test_util.check_grads(
        jax.jit(lambda *args: apply(rule, *args)), (trained(rule, grads), grads), 1, eps=1e-6
    )


@pytest.mark.parametrize("name", GAPS)
def test_gap_on_degenerate_gradients(name):
    cases = [
        jnp.ones((5, 5)),
        jnp.diag(jnp.array([1.0, 1, 2, 3])),
        jnp.ones((2, 5)),
        jnp.zeros((5, 5)),
        jnp.zeros((2, 5)),
    ]
    rule, grads = GAPS[name], [{"kernel": case} for case in cases]
    learned = trained(rule, grads)
    slopes = jax.jit(
        jax.grad(lambda *a: sum(jnp.sin(x).sum() for x in jax.tree.leaves(apply(rule, *a))), (0, 1))
    )
    chex.assert_tree_all_finite(slopes(learned, grads))
    assert not apply(rule, learned, grads)[-1]["kernel"].any()


@pytest.mark.parametrize("rule", [meta.adam(0.1), meta.chain(meta.clip(1.0), meta.sgd(0.1))])
@pytest.mark.parametrize("start", [[1.0, -1.0], [-1.0, -1.0]])
def test_dead_units_leave_meta_gradients_finite(rule, start):
    learner = meta.Learner(
        lambda p, y: ((jax.nn.relu(p).sum() - y) ** 2, {}),
        rule,
        optimizer=optax.sgd(1),
        inner_steps=2,
    )
    params = learner.init(KEY, jnp.array(start), 0.0).params
    chex.assert_tree_all_finite(jax.grad(learner.meta_loss)(params, meta.Task(3.0, 2.0)))


def test_simple_rules():
    grads = {"body": jnp.array([3.0, 0]), "head": jnp.array([4.0])}
    assert apply(meta.clip(1.0), (), grads)["head"] == pytest.approx(0.8)
    assert apply(meta.clip(9.0), (), grads)["head"] == 4
    chex.assert_trees_all_equal(
        apply(meta.adapt_only("head"), (), grads), grads | {"body": jnp.zeros(2)}
    )
    later = meta.scale_after(2, 0.5, decay=0.25)
    assert [apply(later, (), grads, step)["head"] for step in (1, 2, 3)] == [4, 2, 0.5]
    logs = jnp.log(jnp.array([[1.0, 2], [1, 3]]))
    assert [
        float(apply(meta.scale_per_step(2), logs, grads, step)["head"][0]) for step in (0, 1, 7)
    ] == pytest.approx([8, 12, 12])
    with pytest.raises(ValueError, match="no parameter matches 'haed'"):
        meta.only("haed", meta.sgd(1)).init(KEY, grads)


def test_meta_curvature_is_a_kronecker_product(float64):
    rule, grads = meta.meta_curvature(), kernel((2, 2, 3, 5))
    learned = trained(rule, grads)
    a, b, c = (np.eye(len(m)) + m for m in learned["kernel"])
    expected = np.kron(a, np.kron(b, c)) @ grads["kernel"].ravel()
    np.testing.assert_allclose(apply(rule, learned, grads)["kernel"].ravel(), expected, atol=1e-10)


def test_the_updater_matches_its_equations_written_out(float64):
    """Two steps of equations 28 to 30 in NumPy, with every learned weight far from its start."""
    rule, rng = meta.curvature_updater(0.1), np.random.default_rng(0)
    k, grads = rng.normal(size=3), rng.normal(size=(2, 3))
    learned = jax.tree.map(lambda x: rng.normal(size=x.shape), rule.init(jax.random.key(0), k))

    def affine(layer, x):
        return x @ layer["weights"] + layer["bias"]

    state, cells, outputs = rule.start(learned, k), np.zeros((2, 3, 4)), np.zeros((2, 3, 4))
    for step, g in enumerate(grads):
        x = np.stack([k, g / np.sqrt(1 + g**2)], -1)
        first, second, last = learned["rates"]
        logs = affine(last, np.maximum(affine(second, np.maximum(affine(first, x.ravel()), 0)), 0))
        for i, layer in enumerate(learned["lstm"]):
            *gates, candidate = np.hsplit(affine(layer, np.hstack([x, outputs[i]])), 4)
            write, forget, read = 1 / (1 + np.exp(-np.array(gates)))
            cells[i] = forget * cells[i] + write * np.tanh(candidate / 2)
            x = outputs[i] = read * np.tanh(cells[i])
        direction = g + affine(learned["readout"][0], x)[:, 0]
        update, state = rule.update(learned, g, state, k, step)
        np.testing.assert_allclose(update, -0.1 * np.exp(5 * np.tanh(logs / 5)) * direction)
        k = k + update


def test_tasks_share_no_lapack_call_on_a_cpu():
    """Batched calls can deadlock there. The solve's derivatives are checked as well."""
    rule, kernels = meta.gap(through_basis=False), {"kernel": jnp.ones((3, 7))}
    learned = rule.init(KEY, kernels)
    stacked = jax.jit(jax.vmap(lambda grads: rule.update(learned, grads, (), kernels, 0)))
    text = stacked.lower({"kernel": jnp.ones((5, 3, 7))}).as_text()
    calls = [line for line in text.splitlines() if "@lapack" in line]
    assert calls and not any("tensor<5x" in line for line in calls)

    def solved(root, vector):
        return jax.vmap(solve_symmetric)(root @ root.mT + jnp.eye(3), vector)

    with jax.enable_x64():
        test_util.check_grads(solved, (jax.random.normal(KEY, (2, 3, 3)), jnp.ones((2, 3))), 2)
