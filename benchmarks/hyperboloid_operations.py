"""The hyperboloid's operations in each library, in the terms of `operations`.

In the arguments, x and y are points, u and v tangent vectors at x, o one at the origin, b a point
of the ball, and X sets of 16 points. Every operation that has a peer is here.
"""

import numpy as np

ARGUMENTS = {
    "dist": "xy", "dist0": "x", "expmap": "xv", "expmap0": "o", "logmap": "xy", "logmap0": "x",
    "parallel_transport": "xyv", "parallel_transport0": "xo", "parallel_transport0back": "xv",
    "inner": "xuv", "norm": "xv", "egrad2rgrad": "xv", "project": "x", "retr": "xv",
    "weighted_midpoint": "X", "from_ball": "b", "to_ball": "x",
}  # fmt: skip


def inputs(name, rows, factors, dim):
    rng, k = np.random.default_rng(0), np.linspace(-1, -0.25, factors, dtype=np.float32)
    arrays = {}
    for letter in ARGUMENTS[name]:
        lead = (16, max(rows // 16, 1)) if letter == "X" else (rows,)
        space = (rng.random((*lead, factors, dim), np.float32) - 0.5) * np.float32(dim**-0.5)
        time = np.sqrt((space * space).sum(-1) - 1 / k)
        if letter in "uv":
            time = (arrays["x"][..., 1:] * space).sum(-1) / arrays["x"][..., 0]
        elif letter == "o":
            time = np.zeros_like(time)
        arrays[letter] = space if letter == "b" else np.concatenate([time[..., None], space], -1)
    return *arrays.values(), k


def ours(name):
    from camml_jax.geometry import hyperboloid

    if name == "weighted_midpoint":
        return lambda xs, k: hyperboloid.weighted_midpoint(xs, None, k)
    return getattr(hyperboloid, name)


def geoopt(name):
    """Returns `None` for an operation that it lacks."""
    from geoopt.manifolds.lorentz import math as m

    special = {
        "inner": lambda x, u, v, k: m.inner(u, v),
        "norm": lambda x, v, k: m.norm(v),
        "dist": lambda x, y, k: m.dist(x, y, k=k, keepdim=True),
        "dist0": lambda x, k: m.dist0(x, k=k, keepdim=True),
        "project": lambda x, k: m.project(x, k=k[:, 0]),
        "retr": lambda x, v, k: m.project(x + v, k=k[:, 0]),
        "egrad2rgrad": lambda x, v, k: m.egrad2rgrad(x, v.clone(), k=k),  # it works in place
        "from_ball": m.poincare_to_lorentz,
        "to_ball": lambda x, k: m.lorentz_to_poincare(x.flatten(0, 1), k.repeat(len(x), 1)),
    }
    function = special.get(name) or getattr(m, name, None)
    return function and (lambda *args: function(*args[:-1], k=-1 / args[-1][:, None]))


def hyperbolix(name):
    """Returns `None` for an operation that it lacks."""
    import jax
    import jax.numpy as jnp
    from hyperbolix.manifolds import Hyperboloid, isometry_mappings
    from hyperbolix.nn_layers.hyperboloid_core import lorentz_midpoint

    if name == "weighted_midpoint":

        def midpoint(xs, c):
            return lorentz_midpoint(xs, jnp.ones((1, len(xs))), c)[0]

        return lambda xs, k: jax.vmap(jax.vmap(midpoint, (1, 0)), (1, None))(xs, -k)
    h = Hyperboloid()
    one = {
        "dist": h.dist,
        "dist0": h.dist_0,
        "expmap": lambda x, v, c: h.expmap(v, x, c),
        "expmap0": h.expmap_0,
        "logmap": lambda x, y, c: h.logmap(y, x, c),
        "logmap0": h.logmap_0,
        "parallel_transport": lambda x, y, v, c: h.ptransp(v, x, y, c),
        "parallel_transport0": lambda y, v, c: h.ptransp_0(v, y, c),
        "inner": lambda x, u, v, c: h.tangent_inner(u, v, x, c),
        "norm": lambda x, v, c: h.tangent_norm(v, x, c),
        "egrad2rgrad": lambda x, v, c: h.egrad2rgrad(v, x, c),
        "project": h.proj,
        "retr": lambda x, v, c: h.retraction(v, x, c),
        "from_ball": isometry_mappings.poincare_to_hyperboloid,
        "to_ball": isometry_mappings.hyperboloid_to_poincare,
    }.get(name)
    axes = [0] * len(ARGUMENTS[name])
    return one and (lambda *args: jax.vmap(jax.vmap(one), [*axes, None])(*args[:-1], -args[-1]))
