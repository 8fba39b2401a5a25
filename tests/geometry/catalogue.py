"""Every public operation, with its arguments and its textbook definition in 60-digit arithmetic.

In `arguments`, x and y are points, u and v vectors at x, o a vector at the origin, r a scalar, X
and Y sets of points, w their weights, A a set of vectors, m a matrix, h a point of the ambient
space, and c a second curvature. On the hyperboloid, b is a point of the ball, s any vector, and e a
Euclidean gradient.
"""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np

from camml_jax import geometry as g

mp.mp.dps = 60
DIM = 3


def norm(x):
    return mp.sqrt(x @ x)


def by_sign(spherical, hyperbolic):
    def function(r, k):
        root = mp.sqrt(abs(k))
        return r if k == 0 else (spherical if k > 0 else hyperbolic)(root * r) / root

    return function


tan, artan = by_sign(mp.tan, mp.tanh), by_sign(mp.atan, mp.atanh)
sin, arsin = by_sign(mp.sin, mp.sinh), by_sign(mp.asin, mp.asinh)


def conformal(x, k):
    return 2 / (1 + k * (x @ x))


def add(x, y, k):
    xy, xx, yy = x @ y, x @ x, y @ y
    return (x * (1 - 2 * k * xy - k * yy) + y * (1 + k * xx)) / (1 - 2 * k * xy + k * k * xx * yy)


def exp0(v, k):
    return v * (tan(norm(v), k) / norm(v))


def log0(x, k):
    return x * (artan(norm(x), k) / norm(x))


def exp(x, v, k):
    return add(x, exp0(v * (conformal(x, k) / 2), k), k)


def log(x, y, k):
    return log0(add(-x, y, k), k) * (2 / conformal(x, k))


def dist(x, y, k):
    return 2 * artan(norm(add(-x, y, k)), k)


def gyration(a, b, u, k):
    return add(-add(a, b, k), add(a, add(b, u / 1000, k), k), k) * 1000


def plane(x, p, a, k):
    z = add(-p, x, k)
    return arsin(2 * (z @ a) / ((1 + k * (z @ z)) * norm(a)), k)


def midpoint(xs, weights, k):
    pulls = np.array([conformal(x, k) for x in xs])
    total, height = (weights * pulls) @ xs, weights @ (pulls - 1)
    return total / (height + mp.sqrt(height**2 + k * (total @ total)))


def frechet(xs, weights, k, start=None):
    """Newton's method, in coordinates that are centred on the last estimate."""
    mean, step = midpoint(xs, weights, k) if start is None else start, mp.mpf(10) ** -25

    def residual(centred, shift):
        return weights @ np.array([log0(add(-shift, x, k), k) for x in centred])

    for _ in range(30):
        centred = [add(-mean, x, k) for x in xs]
        value = residual(centred, 0 * mean)
        slopes = [(residual(centred, e * step) - value) / step for e in np.eye(DIM, dtype=int)]
        move = -np.array(list(mp.lu_solve(np.transpose(slopes).tolist(), list(value))))
        mean = add(mean, move / max(1, 4 * norm(move)), k)
        if norm(move) < step:
            return mean
    raise ArithmeticError("the reference did not converge")


def lift(x, k):
    return np.append(x * conformal(x, k), (conformal(x, k) - 1) / mp.sqrt(abs(k)))


def unlift(h, k):
    # Below a sphere's equator the height alone says little, so go by the whole ray.
    radius = norm(h) if k > 0 and h[-1] < 0 else 1 / mp.sqrt(abs(k))
    return h[:-1] / ((radius + h[-1]) * mp.sqrt(abs(k)))


def log_density(x, mean, k, scale=0.8):
    r, total = dist(x, mean, k), 0
    for turns in range(-4, 5) if k > 0 else [0]:
        length = r + 2 * mp.pi * turns / mp.sqrt(k) if turns else r
        total += mp.exp(-((length / scale) ** 2) / 2) * abs(length / sin(r, k)) ** (DIM - 1)
    return mp.log(total / (2 * mp.pi * mp.mpf(scale) ** 2) ** (mp.mpf(DIM) / 2))


def sample(mean, k):
    noise = jax.random.normal(jax.random.key(0), (DIM,), jnp.result_type(float))
    return exp(mean, np.array([mp.mpf(float(n)) for n in noise]) * (0.25 / conformal(mean, k)), k)


class Case(NamedTuple):
    arguments: str
    exact: Any
    call: Any = None  # if not the public function of the same name


CASES = {
    "antipode": Case("x", lambda x, k: -x / (k * (x @ x)) if k > 0 else -x),
    "change_curvature": Case("xc", lambda x, c, k: exp0(log0(x, c), k)),
    "dist": Case("xy", dist),
    "dist0": Case("x", lambda x, k: dist(0 * x, x, k)),
    "dist2": Case("xy", lambda x, y, k: dist(x, y, k) ** 2),
    "dist2_0": Case("x", lambda x, k: dist(0 * x, x, k) ** 2),
    "dist2plane": Case("xyv", plane, lambda *args: g.dist2plane(*args, signed=True)),
    "egrad2rgrad": Case("xv", lambda x, v, k: v / conformal(x, k) ** 2),
    "expmap": Case("xv", exp),
    "expmap0": Case("o", exp0),
    "frechet_mean": Case("Xw", frechet),
    "geodesic": Case("rxy", lambda t, x, y, k: add(x, exp0(log0(add(-x, y, k), k) * t, k), k)),
    "geodesic_unit": Case("rxv", lambda t, x, u, k: add(x, u * (tan(t / 2, k) / norm(u)), k)),
    "gyration": Case("xyv", gyration),
    "hyperplane_logits": Case(
        "xXA",
        lambda x, ps, normals, k: np.array(
            [
                conformal(p, k) * norm(a) * plane(x, p, a, k)
                for p, a in zip(ps, normals, strict=True)
            ]
        ),
    ),
    "inner": Case("xuv", lambda x, u, v, k: conformal(x, k) ** 2 * (u @ v)),
    "inv_sproj": Case("x", lift),
    "lambda_x": Case("x", conformal),
    "logmap": Case("xy", log),
    "logmap0": Case("x", log0),
    "mobius_add": Case("xy", add),
    "mobius_fn_apply": Case(
        "x", lambda x, k: exp0(log0(x, k) ** 2, k), lambda x, k: g.mobius_fn_apply(jnp.square, x, k)
    ),
    "mobius_matvec": Case("mx", lambda m, x, k: exp0(m @ log0(x, k), k)),
    "mobius_scalar_mul": Case("rx", lambda r, x, k: exp0(log0(x, k) * r, k)),
    "mobius_sub": Case("xy", lambda x, y, k: add(x, -y, k)),
    "norm": Case("xv", lambda x, v, k: conformal(x, k) * norm(v)),
    "pairwise_dist": Case("XY", lambda a, b, k: np.array([[dist(x, y, k) for y in b] for x in a])),
    "pairwise_dist2": Case(
        "XY", lambda a, b, k: np.array([[dist(x, y, k) ** 2 for y in b] for x in a])
    ),
    "parallel_transport": Case(
        "xyv", lambda x, y, v, k: gyration(y, -x, v, k) * (conformal(x, k) / conformal(y, k))
    ),
    "parallel_transport0": Case("xo", lambda y, v, k: v * (2 / conformal(y, k))),
    "parallel_transport0back": Case("xv", lambda x, v, k: v * (conformal(x, k) / 2)),
    "project": Case("x", lambda x, k: x),
    "rebase": Case("xyv", lambda x, y, v, k: log(y, exp(x, v, k), k)),
    "retr": Case("xu", lambda x, u, k: x + u),
    "segment_midpoint": Case(
        "Xw",
        lambda xs, w, k: np.array([midpoint(xs[i::2], w[i::2], k) for i in range(2)]),
        lambda *args: g.segment_midpoint(*args, ids=jnp.arange(4) % 2, segments=2),
    ),
    "sproj": Case("h", unlift),
    "weighted_midpoint": Case("Xw", midpoint),
    "wrapped_normal_log_prob": Case(
        "xy", log_density, lambda x, mean, k: g.wrapped_normal_log_prob(x, mean, 0.8, k)
    ),
    "wrapped_normal_sample": Case(
        "x", sample, lambda mean, k: g.wrapped_normal_sample(jax.random.key(0), mean, 0.25, k)
    ),
}


def lorentz(x, y):
    return x[1:] @ y[1:] - x[0] * y[0]


def on_hyperboloid(space, k):
    return np.append(mp.sqrt(space @ space - 1 / k), space)


def origin(k):
    return on_hyperboloid(np.zeros(DIM, int), k)


def lorentz_dist(x, y, k):
    return mp.acosh(k * lorentz(x, y)) / mp.sqrt(-k)


def lorentz_exp(x, v, k):
    angle = mp.sqrt(-k * lorentz(v, v))
    return x * mp.cosh(angle) + v * (mp.sinh(angle) / angle)


def lorentz_log(x, y, k):
    v = y - x * (k * lorentz(x, y))
    return v * (lorentz_dist(x, y, k) / mp.sqrt(lorentz(v, v)))


def lorentz_transport(x, y, v, k):
    there, back = lorentz_log(x, y, k), lorentz_log(y, x, k)
    return v - (there + back) * (lorentz(there, v) / lorentz(there, there))


def lorentz_gradient(x, grad, k):
    raised = np.append(-grad[0], grad[1:])
    return raised - x * (k * lorentz(x, raised))


def hyperboloid_case(arguments, exact):
    """Gives `exact` the time coordinates that go with its arguments' space coordinates."""

    def completed(*args):
        named = dict(zip(arguments + "k", args, strict=True))
        k = named.get("c", named["k"])
        for letter, a in named.items():
            if letter in "xy":
                named[letter] = on_hyperboloid(a[1:], k)
            elif letter in "XY":
                named[letter] = np.array([on_hyperboloid(x[1:], k) for x in a])
            elif letter in "uv":
                named[letter] = np.append(named["x"][1:] @ a[1:] / named["x"][0], a[1:])
            elif letter == "o":
                named[letter] = np.append(0, a[1:])
        return exact(*named.values())

    return Case(arguments, completed)


HYPERBOLOID = {
    "change_curvature": (
        "xc",
        lambda x, c, k: lorentz_exp(origin(k), lorentz_log(origin(c), x, c), k),
    ),
    "dist": ("xy", lorentz_dist),
    "dist0": ("x", lambda x, k: lorentz_dist(origin(k), x, k)),
    "dist2": ("xy", lambda x, y, k: lorentz_dist(x, y, k) ** 2),
    "egrad2rgrad": ("xe", lorentz_gradient),
    "expmap": ("xv", lorentz_exp),
    "expmap0": ("o", lambda v, k: lorentz_exp(origin(k), v, k)),
    "from_ball": ("b", lambda x, k: np.roll(lift(x, k), 1)),
    "geodesic": ("rxy", lambda t, x, y, k: lorentz_exp(x, lorentz_log(x, y, k) * t, k)),
    "inner": ("xuv", lambda x, u, v, k: lorentz(u, v)),
    "lift": ("s", on_hyperboloid),
    "logmap": ("xy", lorentz_log),
    "logmap0": ("x", lambda x, k: lorentz_log(origin(k), x, k)),
    "norm": ("xv", lambda x, v, k: mp.sqrt(lorentz(v, v))),
    "pairwise_dist": (
        "XY",
        lambda a, b, k: np.array([[lorentz_dist(x, y, k) for y in b] for x in a]),
    ),
    "parallel_transport": ("xyv", lorentz_transport),
    "parallel_transport0": ("xo", lambda y, v, k: lorentz_transport(origin(k), y, v, k)),
    "parallel_transport0back": ("xv", lambda x, v, k: lorentz_transport(x, origin(k), v, k)),
    "project": ("x", lambda x, k: x),
    "project_tangent": ("xv", lambda x, v, k: v),
    "retr": ("xu", lambda x, u, k: on_hyperboloid((x + u)[1:], k)),
    "to_ball": ("x", lambda x, k: x[1:] / (1 + mp.sqrt(-k) * x[0])),
    "weighted_midpoint": ("Xw", lambda xs, w, k: w @ xs / mp.sqrt(k * lorentz(w @ xs, w @ xs))),
}
CASES |= {f"hyperboloid.{name}": hyperboloid_case(*case) for name, case in HYPERBOLOID.items()}

# A sphere's radius and its antipodes run off to infinity as k → 0, so these are not smooth there.
NEEDS_CURVATURE = {"antipode", "inv_sproj", "sproj"}


def function(name):
    return CASES[name].call or operator.attrgetter(name)(g)


def is_hyperboloid(name):
    return name.startswith("hyperboloid.")


def arrange(name, values):
    """Lists an operation's arguments. A hyperboloid's get a time coordinate, which is wrong."""
    timed = "xyuvoeXY" if is_hyperboloid(name) else ""
    return [
        np.insert(values[letter], 0, 0.25, axis=-1) if letter in timed else values[letter]
        for letter in CASES[name].arguments
    ]


def draw(rng, name):
    """Returns arguments, less the curvature, that suit any `|k| ≤ 2`."""

    def ball(*shape, radius=0.5):
        x = rng.normal(size=shape)
        return (
            x
            / np.linalg.norm(x, axis=-1, keepdims=True)
            * rng.uniform(0.2, 1, (*shape[:-1], 1))
            * radius
        )

    values = {letter: ball(DIM) for letter in "xyv"} | {
        letter: ball(4, DIM, radius=0.35) for letter in "XY"
    }
    values |= {
        "u": ball(DIM, radius=0.15),
        "m": ball(2, DIM, radius=1),
        "h": np.append(ball(DIM), 1.0),
    }
    values |= {
        "r": rng.uniform(0.2, 1.2, ()),
        "c": rng.uniform(-2, 2, ()),
        "w": rng.uniform(0.1, 1, 4),
    }
    if is_hyperboloid(name):
        values["c"] = rng.uniform(-2, -0.2, ())
    return arrange(name, with_aliases(values))


def with_aliases(values):
    return values | dict.fromkeys("obse", values["v"]) | {"A": values["Y"]}


def precise(array):
    return np.vectorize(lambda value: mp.mpf(float(value)), otypes=[object])(array)[()]
