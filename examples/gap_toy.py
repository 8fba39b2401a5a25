"""Draws the three descent paths of the GAP supplement's two-dimensional toy.

    python examples/gap_toy.py [PICTURE]

The supplement's P1 is indefinite, so it climbs along one axis. Its P2 is the metric, which descent
must invert: as written, it overflows in six steps. No path reaches the minimum, f(0, 0) = -1.
"""

import sys

import jax
import jax.numpy as jnp
from matplotlib.figure import Figure


def f(x):
    return (x**2 + 0.5 * (jnp.sin(5 * x) ** 2 - jnp.cos(3 * x) ** 2)).sum(-1) + x.prod(-1)


PATHS = {
    "plain gradient, 50 steps": (50, lambda g: g),
    "P1, 13 steps": (13, lambda g: jnp.array([[0.5, 0.1], [0.1, -0.3]]) @ g),
    "inverse of the metric P2, 50 steps": (50, lambda g: g / (1 + g @ g)),
}


def descend(steps, precondition):
    points = [jnp.array([-4.0, -2.0])]
    for _ in range(steps):
        points.append(points[-1] - 0.1 * precondition(jax.grad(f)(points[-1])))
    return jnp.stack(points)


def main(picture="gap_toy.png"):
    figure, axis = Figure((12, 4), layout="constrained"), jnp.linspace(-4.5, 4.5, 300)
    heights = f(jnp.stack(jnp.meshgrid(axis, axis), -1))
    for axes, (name, rule) in zip(figure.subplots(1, 3), PATHS.items(), strict=True):
        with jax.enable_x64():  # the plain path is chaotic, and magnifies rounding
            path = jax.device_get(descend(*rule))
        print(f"{name}: ends at ({path[-1, 0]:.4f}, {path[-1, 1]:.4f}), f = {f(path[-1]):.3f}")
        axes.contourf(axis, axis, heights, 40, cmap="Blues_r")
        axes.plot(*path.T, ".-", color="tab:orange")
        axes.plot(0, 0, "w*")
        axes.set(title=f"{name}: f = {f(path[-1]):.2f}", aspect="equal")
    figure.savefig(picture, dpi=80)


if __name__ == "__main__":
    main(*sys.argv[1:])
