"""Arguments where geometry is hard: far out in hyperbolic space, and at a sphere's antipodes.

A scene places the points x and y, two sets of points and the vector v at x. Lengths are in units
of the radius `1 / √|k|`.
"""

import numpy as np

from tests.geometry.catalogue import DIM, add, arrange, is_hyperboloid

SPHERICAL = "antipodes", "pole", "to the pole"


def direction(rng):
    v = rng.normal(size=DIM)
    return v / np.linalg.norm(v)


def near(rng, centre, distance, sign):
    """A point at the given distance from the centre."""
    return add(centre, direction(rng) * (np.tan if sign > 0 else np.tanh)(distance / 2), sign)


def scene(rng, name, size):
    """Returns the curvature's sign, x, y, a maker of further points, and v in unit coordinates."""
    sign, zero, v = (1 if name in SPHERICAL else -1), np.zeros(DIM), direction(rng)
    if name in ("cluster", "neighbours"):
        x, spread = near(rng, zero, size - 0.5, sign), 0.5 if name == "cluster" else 0.05
        return sign, x, lambda: near(rng, x, spread, sign), v * spread
    if name == "scattered":
        return sign, near(rng, zero, size, sign), lambda: near(rng, zero, size, sign), v
    if name == "outward":
        return sign, near(rng, zero, 0.5, sign), lambda: near(rng, zero, size, sign), v * (size - 1)
    if name == "inward":
        x = near(rng, zero, size, sign)
        return sign, x, lambda: near(rng, zero, 0.5, sign), -x / np.linalg.norm(x) * (size - 1)
    if name == "antipodes":
        x = near(rng, zero, rng.uniform(0.3, 2.8), sign)
        return sign, x, lambda: near(rng, x, np.pi - size, sign), v * (np.pi - size)
    if name == "to the pole":
        x = near(rng, zero, rng.uniform(0.3, 2.8), sign)
        v = x / np.linalg.norm(x) * (np.pi - 2 * np.arctan(np.linalg.norm(x))) + v * size
        return sign, x, lambda: near(rng, zero, np.pi - size, sign), v
    x = near(rng, zero, np.pi - size, sign)  # the pole is the origin's antipode
    return sign, x, lambda: near(rng, zero, np.pi - size * rng.uniform(0.5, 2), sign), v * size


FAR = [
    (name, distance)
    for name in ("cluster", "neighbours", "scattered", "outward", "inward")
    for distance in (6, 12)
]
OPPOSITE = [(name, angle) for name in SPHERICAL for angle in (1e-2, 1e-4)]


def regimes(name):
    return FAR if is_hyperboloid(name) else FAR + OPPOSITE


def draw_hard(rng, name, regime):
    """Returns an operation's arguments, with the curvature."""
    sign, x, another, v = scene(rng, *regime)
    k, gap = sign * rng.uniform(0.5, 2), 1 + sign * (x @ x)
    points = {"x": x, "y": another(), "X": np.array([x, another(), another(), another()])}
    points["Y"] = np.array([another() for _ in range(4)])
    vectors = {"v": v * (gap / 2), "u": direction(rng) * (gap / 20), "b": x}
    from_origin = 2 * (np.arctan if sign > 0 else np.arctanh)(np.linalg.norm(points["y"]))
    vectors["o"] = direction(rng) * from_origin / 2
    vectors["h"] = np.append(2 * x / gap, 2 / gap - 1)
    if is_hyperboloid(name):
        points = {c: 2 * p / (1 - (p * p).sum(-1, keepdims=True)) for c, p in points.items()}
        vectors |= {c: 2 / gap * (vectors[c] + 2 / gap * (x @ vectors[c]) * x) for c in "uv"}
        vectors |= {"o": 2 * vectors["o"], "s": points["x"]}
    values = {letter: a / np.sqrt(abs(k)) for letter, a in (points | vectors).items()}
    values |= {"A": rng.normal(size=(4, DIM)), "m": rng.normal(size=(2, DIM)) / 2}
    values |= {"r": rng.uniform(0.1, 1, ()), "w": rng.uniform(0.1, 1, 4), "e": direction(rng)}
    if "change_curvature" in name:
        values["c"], k = np.array(k), k * rng.uniform(0.3, 1)
    return *arrange(name, values), k
