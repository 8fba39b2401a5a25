"""A finished run, as a learner that is ready to adapt."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from camml_jax import meta
from camml_jax.runs.plan import Plan
from camml_jax.runs.problem import Data
from camml_jax.runs.recipes import Recipe
from camml_jax.tasks import Examples

if TYPE_CHECKING:
    from camml_jax.distances.completion import Completion


@dataclasses.dataclass(frozen=True)
class Trained:
    """What `fit` and `load` return.

    Attributes:
        plan: The problem, the method and the schedule, with every default filled in.
        shape: What the model knows of its data.
        recipe: The model and its learner.
        params: The parameters that did best on validation tasks.
        results: What `results.json` holds, or nothing if the run has not been tested.
        data: The problem's tasks, after `fit`.
    """

    plan: Plan
    shape: Any
    recipe: Recipe
    params: meta.MetaParams
    results: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    data: Data | None = dataclasses.field(default=None, repr=False)

    @functools.cached_property
    def _compiled(self) -> tuple[Callable, Callable]:
        learner, predict = self.recipe.learner, self.recipe.predict
        if predict is None or not isinstance(learner, meta.Learner):
            raise ValueError(
                f"a {self.plan.problem.kind} run adapts through `recipe.learner.adapt`"
            )
        return jax.jit(learner.adapt, static_argnums=2), jax.jit(predict)

    def adapt(
        self, inputs: Any, targets: ArrayLike, steps: int | None = None
    ) -> Callable[[Any], Array]:
        """Adapts to a support set.

        Args:
            inputs: `[examples, ...]`. An image classifier takes pixels in `[-1, 1]`.
            targets: `[examples, outputs]`. The built-in classifiers take one-hot labels, with rows
                of zeros for padding.
            steps: Inner steps, if not as many as in the test.

        Returns:
            A function from inputs `[n, ...]` to predictions `[n, outputs]`, which for a classifier
            are probabilities.
        """
        given = jnp.asarray(targets)
        wanted = len(jax.tree.leaves(inputs)[0]), *self.plan.problem.target_shape(self.shape)
        sizes = zip(wanted, given.shape, strict=False)
        if given.ndim != len(wanted) or any(size not in (None, got) for size, got in sizes):
            raise ValueError(f"`targets` must have the shape {wanted}, not {given.shape}")
        support = Examples(inputs, given if given.ndim == 1 else given.astype(jnp.float32))
        adapt, predict = self._compiled
        adapted = adapt(
            self.params, support, self.plan.method.eval_steps if steps is None else steps
        )
        return functools.partial(predict, adapted, support)

    def classify(
        self, support: Sequence[Any], labels: Sequence[str], queries: Sequence[Any]
    ) -> tuple[list[str], np.ndarray]:
        """Labels images from a few labelled ones, with a run of `camml-classify`.

        Args:
            support: Paths or `uint8` arrays, for any number of classes and examples.
            labels: The class of each.
            queries: The images to label. They never affect each other.

        Returns:
            Each query's label, and its probability `[queries]`.
        """
        return self._labeller(support, labels, queries)

    @functools.cached_property
    def _labeller(self) -> Callable:
        problem = self.plan.problem
        if not hasattr(problem, "labeller"):
            raise ValueError(f"only camml-classify runs label images, not a {problem.kind} run")
        return problem.labeller(self)

    def complete_distances(self, matrix: ArrayLike, steps: int | None = None) -> "Completion":
        """Predicts the unknown distances among some objects, with a run of `camml-distances`.

        Args:
            matrix: `[n, n]` distances in any unit, for up to 10,000 objects, with NaN for each
                unknown one. A pair may be given on either side of the diagonal, or on both.
            steps: Inner steps, if not as many as in the test.

        Returns:
            The completed `distances`, the objects' `points`, and the space's `curvatures`.

        Raises:
            ValueError: A distance is negative or infinite, two entries contradict each other, or
                the known pairs do not connect all the objects.
        """
        return self._completer(matrix, steps)

    @functools.cached_property
    def _completer(self) -> Callable:
        problem = self.plan.problem
        if not hasattr(problem, "completer"):
            raise ValueError(f"only camml-distances runs complete them, not a {problem.kind} run")
        return problem.completer(self)
