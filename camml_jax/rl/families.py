"""Task families on Brax environments. This is the only module that imports Brax."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from camml_jax import references

try:
    with contextlib.redirect_stdout(io.StringIO()):  # MJX prints which optional parts it lacks
        import mujoco
        from brax import envs
        from brax.io import html
except ImportError as error:
    raise ImportError(f"reinforcement learning needs {error.name}: install camml-jax[rl]") from None


class Family(NamedTuple):
    """Tasks that share an environment's dynamics, and differ in reward.

    Attributes:
        env: A Brax environment without auto-reset. It receives actions clipped to `[-1, 1]`.
        sample: `key -> task`, any pytree of arrays.
        outcome: `(task, state, action) -> (reward, done)`, for the state after the action.
        measures: `(task, state) -> dict` of scalars to average and report; NaN if not applicable.
        observation_scale: Multiplies observations, to bring them near unit size.
    """

    env: envs.Env
    sample: Callable[[Array], Any]
    outcome: Callable[[Any, envs.State, Array], tuple[Array, Array]]
    measures: Callable[[Any, envs.State], dict[str, Array]] = lambda task, state: {}
    observation_scale: Any = 1.0


class Point(envs.Env):
    """A point in the plane that starts at the origin and moves by up to 0.1 along each axis."""

    observation_size = action_size = 2
    backend = "point"

    def reset(self, rng: Array) -> envs.State:
        return envs.State(None, jnp.zeros(2), jnp.zeros(()), jnp.zeros(()))

    def step(self, state: envs.State, action: Array) -> envs.State:
        return state.replace(obs=state.obs + 0.1 * action)


def navigation(backend: str = "", power: int = 1) -> Family:
    """Reach a goal in `[-0.5, 0.5]²`. The reward is minus the distance."""

    def outcome(goal: Array, state: envs.State, action: Array) -> tuple[Array, Array]:
        error = state.obs - goal
        return -(jnp.linalg.norm(error) ** power), jnp.abs(error).max() < 0.01

    return Family(
        Point(), lambda key: jax.random.uniform(key, (2,), minval=-0.5, maxval=0.5), outcome
    )


def navigation_squared(backend: str = "") -> Family:
    """The CAML paper's wording: the reward is minus the squared distance."""
    return navigation(power=2)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Brax calls its robots unmaintained, and MuJoCo logs their old syntax to a file."""
    before = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        mujoco.set_mju_user_warning(before)


def _robot(name: str, backend: str, **options: Any) -> tuple[envs.Env, Array]:
    """Returns the environment, and a scale that shrinks the velocities it observes."""
    with _quietly():
        env = envs.get_environment(name, backend=backend, **options)
    velocities = env.sys.qd_size()
    return env, jnp.ones(env.observation_size).at[-velocities:].set(0.2)


def _directed(env: envs.Env, scale: Array) -> Family:
    def outcome(direction: Array, state: envs.State, action: Array) -> tuple[Array, Array]:
        # Brax's reward is the forward velocity plus terms that do not depend on the task.
        return state.reward + (direction - 1) * state.metrics["x_velocity"], state.done > 0

    def measures(direction: Array, state: envs.State) -> dict[str, Array]:
        return {
            f"velocity_when_{name}": jnp.where(
                direction == sign, state.metrics["x_velocity"], jnp.nan
            )
            for name, sign in (("forward", 1), ("backward", -1))
        }

    return Family(env, lambda key: jax.random.rademacher(key, (), float), outcome, measures, scale)


def cheetah_direction(backend: str = "spring") -> Family:
    """Run forward or backward."""
    return _directed(*_robot("halfcheetah", backend, ctrl_cost_weight=0.05))


def ant_direction(backend: str = "spring") -> Family:
    """Run forward or backward, without falling."""
    return _directed(*_robot("ant", backend, ctrl_cost_weight=0.05))


def cheetah_velocity(backend: str = "spring") -> Family:
    """Run at a speed between 0 and 2."""
    env, scale = _robot("halfcheetah", backend, ctrl_cost_weight=0.05)

    def outcome(speed: Array, state: envs.State, action: Array) -> tuple[Array, Array]:
        return state.metrics["reward_ctrl"] - jnp.abs(
            state.metrics["x_velocity"] - speed
        ), state.done > 0

    return Family(
        env, lambda key: jax.random.uniform(key, maxval=2), outcome, observation_scale=scale
    )


FAMILIES = {
    make.__name__: make
    for make in (navigation, navigation_squared, cheetah_direction, cheetah_velocity, ant_direction)
}
"""The built-in families by name, each a function from a Brax back end's name to a `Family`."""


def family(name: str, backend: str) -> Family:
    """Makes a family of tasks.

    Args:
        name: A key of `FAMILIES`, or `MODULE:FUNCTION` for a function like those.
        backend: Brax's physics: `spring`, `positional`, `generalized` or `mjx`.

    Returns:
        The family.
    """
    if ":" in name:
        return references.resolve(name)(backend)
    if name not in FAMILIES:
        raise ValueError(
            f"unknown env {name!r}: choose from {', '.join(FAMILIES)}, or MODULE:FUNCTION"
        )
    return FAMILIES[name](backend)  # type: ignore[operator]


def page(env: envs.PipelineEnv, physics: Any) -> str:
    """Returns Brax's HTML view of one episode's stacked pipeline states."""
    frames = [jax.tree.map(lambda x, t=t: x[t], physics) for t in range(len(physics.q))]
    return html.render(env.sys.tree_replace({"opt.timestep": env.dt}), frames, colab=False)
