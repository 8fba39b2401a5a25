"""Geometry operations in each library, and their value, gradient and gradient of gradient.

In the arguments, x and y are points, u and v vectors, r a scalar for each row, m a matrix, X
sets of 16 points, P one set with √rows points, and C 8 points for each factor.
Every library differentiates in all arguments and in curvature.
"""

import numpy as np

ORDERS = "value", "gradient", "second"
ARGUMENTS = {
    "rebase": "xyv", "expmap": "xv", "logmap": "xy", "expmap0": "v", "logmap0": "x", "dist": "xy",
    "dist0": "x", "dist2": "xy", "mobius_add": "xy", "mobius_sub": "xy", "mobius_scalar_mul": "rx",
    "mobius_matvec": "mx", "gyration": "xyv", "parallel_transport": "xyv",
    "parallel_transport0": "xv", "parallel_transport0back": "xv", "lambda_x": "x", "inner": "xuv",
    "norm": "xv", "egrad2rgrad": "xv", "project": "x", "retr": "xv", "geodesic": "rxy",
    "geodesic_unit": "rxv", "antipode": "x", "dist2plane": "xyv", "weighted_midpoint": "X",
    "inv_sproj": "x", "sproj": "x", "change_curvature": "x", "pairwise_dist": "PP",
    "mobius_fn_apply": "x", "hyperplane_logits": "xCC", "wrapped_normal_log_prob": "xy",
    "wrapped_normal_sample": "x", "frechet_mean": "X",
}  # fmt: skip


def inputs(name, rows, factors, dim, shared=False, seed=0):
    """With `shared`, only the last argument varies by row, as in a network's layer."""
    rng, letters = np.random.default_rng(seed), ARGUMENTS[name]

    def draw(letter, last):
        lead = (rows, factors) if last or not shared else (factors,)
        shape = {"r": lead, "m": (dim, dim), "X": (16, max(rows // 16, 1), factors, dim)}
        shape |= {"P": (int(rows**0.5), factors, dim), "C": (factors, 8, dim)}
        values = rng.random(shape.get(letter, (*lead, dim)), np.float32)
        return values if letter == "r" else (values - 0.5) * np.float32(dim**-0.5)

    arrays = [draw(letter, letter == letters[-1]) for letter in letters]
    return *arrays, rng.permutation(np.linspace(-1, 1, factors, dtype=np.float32))


def ours(name, **options):
    import jax

    from camml_jax import geometry

    key = jax.random.key(0)
    special = {
        "weighted_midpoint": lambda xs, k: geometry.weighted_midpoint(xs, None, k),
        "change_curvature": lambda x, k: geometry.change_curvature(x, k, k / 2),
        "frechet_mean": lambda xs, k: geometry.frechet_mean(xs, None, k),
        "mobius_fn_apply": lambda x, k: geometry.mobius_fn_apply(lambda v: v * v, x, k),
        "wrapped_normal_log_prob": lambda x, y, k: geometry.wrapped_normal_log_prob(x, y, 0.5, k),
        "wrapped_normal_sample": lambda x, k: geometry.wrapped_normal_sample(key, x, 0.1, k),
    }
    return special.get(name) or (lambda *args: getattr(geometry, name)(*args, **options))


def geoopt(name):
    """Returns `None` for an operation that it lacks."""
    from geoopt.manifolds.stereographic import math as m

    def call(*args):
        *arrays, k = args
        k = k[:, None]
        arrays = [
            a[..., None] if c == "r" else a for c, a in zip(ARGUMENTS[name], arrays, strict=True)
        ]
        special = {
            "rebase": lambda x, y, v: m.logmap(y, m.expmap(x, v, k=k), k=k),
            "dist2": lambda x, y: m.dist(x, y, k=k, keepdim=True) ** 2,
            "retr": lambda x, v: m.project(x + v, k=k),
            "weighted_midpoint": lambda xs: m.weighted_midpoint(xs, k=k, reducedim=[0]),
            "change_curvature": lambda x: m.expmap0(m.logmap0(x, k=k), k=k / 2),
            "pairwise_dist": lambda x, y: m.dist(x[:, None], y, k=k, keepdim=True),
            "mobius_fn_apply": lambda x: m.mobius_fn_apply(lambda v: v * v, x, k=k),
            "hyperplane_logits": lambda x, p, a: (
                m.lambda_x(p, k=k[:, None], keepdim=True)
                * m.dist2plane(
                    x[..., None, :], p, a, k=k[:, None], keepdim=True, signed=True, scaled=True
                )
            ),
        }
        if name in special:
            return special[name](*arrays)
        scalar = name in ("dist", "dist0", "lambda_x", "inner", "norm", "dist2plane")
        return getattr(m, name)(*arrays, k=k, **({"keepdim": True} if scalar else {}))

    return None if name.startswith(("wrapped", "frechet")) else call


def hyperbolix(name):
    """Returns `None` for an operation that it lacks."""
    import jax
    from hyperbolix.manifolds import Stereographic

    s = Stereographic()
    one = {
        "rebase": lambda x, y, v, c: s.logmap(s.expmap(v, x, c), y, c),
        "expmap": lambda x, v, c: s.expmap(v, x, c),
        "logmap": lambda x, y, c: s.logmap(y, x, c),
        "expmap0": s.expmap_0,
        "logmap0": s.logmap_0,
        "dist": s.dist,
        "dist0": s.dist_0,
        "dist2": lambda x, y, c: s.dist(x, y, c) ** 2,
        "mobius_add": s.addition,
        "mobius_sub": lambda x, y, c: s.addition(x, -y, c),
        "mobius_scalar_mul": s.scalar_mul,
        "gyration": s.gyration,
        "parallel_transport": lambda x, y, v, c: s.ptransp(v, x, y, c),
        "parallel_transport0": lambda y, v, c: s.ptransp_0(v, y, c),
        "lambda_x": s.conformal_factor,
        "inner": lambda x, u, v, c: s.tangent_inner(u, v, x, c),
        "norm": lambda x, v, c: s.tangent_norm(v, x, c),
        "egrad2rgrad": lambda x, v, c: s.egrad2rgrad(v, x, c),
        "project": s.proj,
        "retr": lambda x, v, c: s.retraction(v, x, c),
        "geodesic": s.geodesic,
        "geodesic_unit": s.geodesic_unit,
        "antipode": s.antipode,
        "change_curvature": lambda x, c: s.expmap_0(s.logmap_0(x, c), c / 2),
    }.get(name)
    axes = [0] * len(ARGUMENTS[name])
    return one and (lambda *args: jax.vmap(jax.vmap(one), [*axes, None])(*args[:-1], -args[-1]))


def jax_orders(function, args):
    """Returns each order as `(function, arguments)`, with random cotangents."""
    import jax

    def gradient(args, cotangent):
        return jax.vjp(function, *args)[1](cotangent)

    def second(args, cotangent, directions):
        return jax.vjp(gradient, args, cotangent)[1](directions)

    result = jax.eval_shape(function, *args)
    noise = np.random.default_rng(1).random(result.shape, np.float32) - 0.5
    cotangent, directions = noise.astype(result.dtype), tuple(np.asarray(a)[::-1] for a in args)
    return (function, args), (gradient, (args, cotangent)), (second, (args, cotangent, directions))


def torch_orders(function, arrays, device="cpu"):
    """Returns each order as a function of no arguments."""
    import torch

    args = [torch.as_tensor(a, device=device).requires_grad_() for a in arrays]

    def value():
        with torch.no_grad():
            return function(*args)

    def gradient(create_graph=False):
        return torch.autograd.grad(
            function(*args), args, cotangent, create_graph=create_graph, allow_unused=True
        )

    def second():
        pairs = [(g, d) for g, d in zip(gradient(True), directions, strict=True) if g is not None]
        grads, used = zip(*pairs, strict=True)
        return torch.autograd.grad(grads, [*args, cotangent], used, allow_unused=True)

    cotangent = torch.rand_like(value()).requires_grad_()
    directions = [a.detach().flip(0) for a in args]
    return value, gradient, second
