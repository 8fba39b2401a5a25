"""What a problem gives the run driver: its metric, its tasks and its learner."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from camml_jax import references
from camml_jax.runs import options

if TYPE_CHECKING:
    import numpy as np
    from jax import Array

    from camml_jax import meta, tasks
    from camml_jax.runs.method import Method
    from camml_jax.runs.plan import Plan
    from camml_jax.runs.recipes import Recipe


class Metric(NamedTuple):
    """What a run is selected and scored by.

    Attributes:
        name: The scalar in the `aux` of the learner's query objective, or `loss`.
        higher_is_better: Its direction.
    """

    name: str
    higher_is_better: bool

    def beats(self, score: float, other: float) -> bool:
        """Whether one score is better than another."""
        return score > other if self.higher_is_better else score < other


MSE = Metric("mse", higher_is_better=False)
"""The mean squared error of a task's queries."""

ACCURACY = Metric("accuracy", higher_is_better=True)
"""The share of a task's queries that are labelled rightly, from 0 to 1."""


@dataclasses.dataclass(frozen=True, eq=False)
class Data:
    """A problem's tasks, and what a run records of where they came from.

    Attributes:
        episodes: The tasks of the splits `train`, `val` and `test`.
        shape: Whatever the model must know of the data, in a form that JSON can hold. It is stored,
            so that a run reopens without its data.
        classes: For each split, each class's name and a `uint64` hash of each of its examples. Data
            without classes lists its examples under the name `""`. With these, the driver refuses a
            split that has changed, and a test on anything that the run has seen.
        source: Where the tasks come from, such as a path.
        notes: Facts to print and to add to the results.
        baselines: Untrained learners by name, each a function from one task to its score.
        baseline_episodes: The same test tasks in the form that the baselines read, if it differs.
        pinned: Facts that must not change while a run resumes, such as a model's revision.
        idle: The settings that cannot act on this data, each with what it needs.
    """

    episodes: Mapping[str, tasks.Episodes]
    shape: Any = ()
    classes: Mapping[str, Mapping[str, np.ndarray]] = dataclasses.field(default_factory=dict)
    source: str = ""
    notes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    baselines: Mapping[str, Callable[[Any], Array]] = dataclasses.field(default_factory=dict)
    baseline_episodes: tasks.Episodes | None = dataclasses.field(default=None, kw_only=True)
    pinned: Mapping[str, str] = dataclasses.field(default_factory=dict)
    idle: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """Something to meta-learn. A subclass sets `metric`, and defines `read` and `recipe`.

    `Supervised` is the shorter way for a Flax model with inputs and targets. If the subclass is a
    frozen dataclass, its fields are settings: a run stores them, and refuses to resume with others.

    Attributes:
        metric: What selects the parameters and scores the test.
        kind: The name of a built-in problem. A user's own goes by its `MODULE:CLASS`.
        has_prototypes: Whether its recipe offers the method `prototypes`.
        curves_layers: Whether its curvatures are those of `nn` layers, which reports can draw.
        generates_start: Whether every method has a generator here, not only those that adapt
            curvature.
        free_settings: Names of settings that a stored run of this problem may change as well.
    """

    metric: ClassVar[Metric]
    kind: ClassVar[str]
    has_prototypes: ClassVar[bool] = False
    curves_layers: ClassVar[bool] = True
    generates_start: ClassVar[bool] = False
    free_settings: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        if not cls.__module__.startswith("camml_jax."):
            cls.kind = references.name(cls)

    def __post_init__(self) -> None:
        options.check(self)

    def read(self) -> Data:
        """Returns the tasks."""
        raise NotImplementedError

    def recipe(self, plan: Plan, shape: Any) -> Recipe:
        """Returns the model and the learner, for a plan and the `shape` of the data."""
        raise NotImplementedError

    def defaults(self, method: Method) -> Mapping[str, Any]:
        """Returns the settings of a method and a schedule that suit this problem, by name."""
        return {}

    def idle(self, plan: Plan) -> Mapping[str, str]:
        """Returns the method's and schedule's settings that cannot act here, with their needs."""
        return {}

    def read_test(self, trained_on: Any, shape: Any) -> Data:
        """Returns tasks for testing a finished run, given its problem and its data's `shape`."""
        return self.read()

    def target_shape(self, shape: Any) -> tuple[int | None, ...]:
        """Returns the shape of one example's target, with `None` for an axis of any length."""
        return (None,)

    def warm_start(self, plan: Plan, state: meta.State, workdir: Path) -> meta.State:
        """Returns the state that a new run starts from, given a freshly initialised one."""
        return state
