"""The learner: a generated start, Riemannian steps for the points, and CAML's for the curvature."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.scipy.special import logit

from camml_jax import meta
from camml_jax.distances import space, support
from camml_jax.distances.episodes import Queries
from camml_jax.distances.support import Support
from camml_jax.meta.trees import PyTree
from camml_jax.runs import recipes
from camml_jax.runs.plan import Plan

Variables = dict[str, Array]

# Lengths are in units of the mean distance. These were chosen on training and validation graphs.
_OUTLIER = 0.12  # errors past this count linearly
_LONGEST_STEP = 0.15
_FIRST_CURVATURE = -3.0  # before `space.curvature`
_OVERSIZE = 1.5  # of the starting layout, which gives its points room to pass each other
_REACH = 3.0  # of the generator
_SIDEWAYS = 2.5  # distances change less across the radius than along it, so steps there are longer
_CURVATURE_GAIN = 1500.0
_MOMENTUM = 0.4
_COOLING, _COOLEST = 0.88, 0.08  # the curvature's steps shrink by the first, down to the second
_PACE = 3.0  # of the outer loop, for the points' rates


@dataclasses.dataclass(frozen=True)
class Embedding:
    """The model: points in a product of equal factors, whose distances are the predictions.

    Its variables are the `points[n, factors, dim]`, each point's inner `rates[n]`, the three
    numbers that set their `start`, and unless it is held, the stored `curvature[factors]`.

    Attributes:
        factors: How many constant-curvature factors there are.
        dim: The dimension of each.
        bounds: The least and the most that a learned curvature can be.
        held: The curvature of every factor, or `None` to learn it.
        pace: Multiplies the stored curvature, so that the outer loop moves it that much faster.
    """

    factors: int
    dim: int
    bounds: tuple[float, float]
    held: float | None
    pace: float = 1.0

    def init(self) -> Variables:
        """Returns variables for one point. `place` gives each task as many as it needs."""
        variables = {
            "points": jnp.zeros((1, self.factors, self.dim)),
            "rates": jnp.zeros(1),
            "start": jnp.zeros(3),
        }
        if self.held is None:
            variables["curvature"] = jnp.full(self.factors, _FIRST_CURVATURE / self.pace)
        return variables

    def curvatures(self, variables: Variables) -> Array:
        """Returns the curvatures `[factors]`."""
        if self.held is not None:
            return jnp.full(self.factors, self.held)
        return space.curvature(self.pace * variables["curvature"], *self.bounds)

    def distances(self, variables: Variables, pairs: Array) -> Array:
        """Returns the distances `[m]` of `pairs[2, m]`."""
        return space.distances(variables["points"], pairs, self.curvatures(variables))

    def stress(self, variables: Variables, known: Support) -> tuple[Array, dict]:
        """The inner objective: the mean pseudo-Huber loss of the known distances."""
        errors = (self.distances(variables, known.pairs) - known.distances) / _OUTLIER
        loss = _OUTLIER**2 * (jnp.sqrt(1 + errors * errors) - 1).mean()
        weights = jnp.ones(len(known.features))
        return loss, {"features": known.features, "weights": weights, "support": known}

    def score(self, variables: Variables, task: meta.Task) -> tuple[Array, dict]:
        """The outer objective: the `error` of the unknown distances."""
        loss = error(self.distances(variables, task.query.pairs), task.query)
        return loss, {"error": loss}

    def place(self, learned: PyTree, variables: Variables, aux: Any) -> Variables:
        """An initialiser that lays out a task's points, as far out as `start` says."""
        known, scales = aux["support"], jnp.exp(variables["start"] / _REACH)
        radii = jnp.maximum(_OVERSIZE * known.radii @ scales[:2] / 2, 0.02)
        points = (known.directions * radii[:, None]).reshape(-1, self.factors, self.dim)
        # A point's rate is for the mean over its own pairs, whatever their number.
        degrees = jnp.bincount(known.pairs.ravel(), length=len(points))
        rates = scales[2] * len(known.distances) / (degrees + 1)
        return variables | {"points": points, "rates": rates}

    def riemannian(self, steps: int) -> meta.Rule:
        """Turns the points' gradient into the Riemannian one, with momentum.

        For each of `steps` steps it learns the momentum, and rates along and across the radius.
        """

        def update(logs: Array, grads: Any, velocity: Array, params: Any, step: Array) -> tuple:
            along, across, odds = _PACE * jnp.take(logs, step, axis=0, mode="clip")
            radii, directions = space.polar(params["points"])
            gradient = grads["points"] * params["rates"][:, None, None]
            radial = directions * jnp.sum(gradient * directions, axis=-1, keepdims=True)
            # The floor is for a sphere's far pole, where the metric vanishes across the radius.
            metric = space.spread(radii, self.curvatures(params)) + 0.05
            sideways = _SIDEWAYS * (gradient - radial) / metric
            velocity *= jax.nn.sigmoid(odds + logit(_MOMENTUM))
            velocity += jnp.exp(along) * radial + jnp.exp(across) * sideways
            return grads | {"points": velocity}, velocity

        return meta.Rule(
            update,
            init=lambda key, params: jnp.zeros((steps, 3)),
            start=lambda learned, params: jnp.zeros_like(params["points"]),
        )


def error(predictions: Array, queries: Queries) -> Array:
    """Returns the summed absolute error over the summed true distance."""
    return jnp.abs(predictions - queries.distances).sum() / queries.distances.sum()


def _shortened(learned: PyTree, steps: PyTree) -> PyTree:
    """Limits each point's step smoothly. Its gradient says little of what lies further off."""

    def shorten(step: Array) -> Array:
        return step * lax.rsqrt(1 + jnp.sum(step * step, -1, keepdims=True) / _LONGEST_STEP**2)

    return jax.tree.map(shorten, steps)


def _saturated() -> meta.Rule:
    """Gives the updater a curvature gradient of about 1 however good the fit is."""

    def update(learned: PyTree, grads: PyTree, trace: PyTree, params: PyTree, step: Array) -> tuple:
        trace = jax.tree.map(lambda old, new: _MOMENTUM * old + new, trace, grads)
        return jax.tree.map(lambda x: jnp.tanh(_CURVATURE_GAIN * x), trace), trace

    return meta.Rule(update, start=lambda learned, params: jax.tree.map(jnp.zeros_like, params))


def _cooled(learned: PyTree, steps: PyTree, state: PyTree, params: PyTree, step: Array) -> tuple:
    """Shrinks the updater's steps, so that the curvature settles."""
    return optax.tree.scale(jnp.maximum(_COOLING**step, _COOLEST), steps), state


def recipe(plan: Plan, model: Embedding) -> recipes.Recipe:
    """Puts the points' own rules around the rule that the plan describes."""
    method = plan.method
    rules = {"riemannian": model.riemannian(max(method.inner_steps, 1))}
    if method.adapts_curvature:
        rules["saturated"] = meta.only(meta.CURVATURES, _saturated())
    rules["method"] = recipes.inner_rule(plan)
    if method.adapts_curvature:
        rules["cooled"] = meta.only(meta.CURVATURES, meta.Rule(_cooled))
    rules["shortened"] = meta.only("^points$", meta.stateless(_shortened))

    initialisers = {}
    if method.generator:
        generated = "^(start|curvature)$" if method.adapts_curvature else "^start$"
        initialisers["generator"] = meta.curvature_generator(32, 2, generated, reach=_REACH)
    initialisers["layout"] = meta.Initialiser(model.place)

    learner = recipes.learner(plan, model.stress, query_objective=model.score)
    learner = dataclasses.replace(
        learner, rule=meta.named_chain(**rules), initialisers=initialisers
    )
    pair = support.prepare(np.array([[np.nan, 1], [1, np.nan]]), model.factors * model.dim)[0]
    return recipes.Recipe(model, learner, lambda key: learner.init(key, model.init(), pair))
