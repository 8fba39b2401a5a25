"""A problem, a method and a schedule with every default filled in, and their flat settings."""

import dataclasses
import numbers
import os
from collections.abc import Mapping
from typing import Any

from camml_jax import references
from camml_jax.runs import options
from camml_jax.runs.method import Base, Method
from camml_jax.runs.options import DEFAULT, Option
from camml_jax.runs.problem import Problem
from camml_jax.runs.schedule import Schedule


def declared(problem: type[Problem]) -> dict[str, Option]:
    """Returns every setting of a run on this kind of problem."""
    own, shared = options.declared(problem), options.declared(Method) | options.declared(Schedule)
    if taken := sorted(own.keys() & shared.keys()):
        raise ValueError(f"{problem.__name__} has a field {taken[0]}, as every run has: rename it")
    return own | shared


def parts(problem: type[Problem], values: Mapping[str, Any]) -> tuple[Problem, Method, Schedule]:
    """Sorts flat settings into the problem, the method and the schedule."""
    if unknown := sorted(values.keys() - declared(problem).keys()):
        raise ValueError(f"{problem.kind} has no setting {unknown[0]}")

    def make(owner: Any) -> Any:
        return owner(**{name: values[name] for name in options.declared(owner) if name in values})

    return make(problem), make(Method), make(Schedule)


def as_flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no{name}"
    return f"no --{name}" if value in (None, "") else f"--{name}={value}"


def _plain(value: Any) -> Any:
    """Returns a setting as JSON holds it. Of anything else, such as an array, only the type."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, tuple | list) and all(isinstance(x, int | float | str) for x in value):
        return list(value)
    return references.name(value if callable(value) else type(value))


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything that a run was asked to do. Make one with `Plan.of`.

    Attributes:
        problem: What is learned.
        method: How the learner adapts.
        schedule: How it is trained.
        chosen: The names of the settings that were given other values than their defaults.
    """

    problem: Any
    method: Method
    schedule: Schedule
    chosen: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)

    @classmethod
    def of(cls, problem: Problem, method: Method, schedule: Schedule) -> "Plan":
        """Gives each setting that was left out the problem's default, or else its own."""
        specs = declared(type(problem))
        defaults = {name: spec.default for name, spec in specs.items()}
        defaults |= problem.defaults(method)
        if unknown := sorted(defaults.keys() - specs.keys()):
            raise ValueError(f"{problem.kind} has a default for {unknown[0]}, which is no setting")
        filled, chosen = [], set()
        for owner in problem, method, schedule:
            values = {name: getattr(owner, name) for name in options.declared(owner)}
            unset = {name: defaults[name] for name, value in values.items() if value is DEFAULT}
            filled.append(dataclasses.replace(owner, **unset) if unset else owner)
            chosen |= {n for n in values.keys() - unset if _plain(values[n]) != _plain(defaults[n])}
        return cls(*filled, chosen=frozenset(chosen))  # type: ignore[arg-type,misc]

    @classmethod
    def stored(cls, problem: type[Problem], values: Mapping[str, Any]) -> "Plan":
        """Rebuilds a stored run's plan. A setting that it lacks takes the option's own default."""
        specs = declared(problem).items()
        base = {name: spec.default for name, spec in specs if spec.help}
        return cls(*parts(problem, base | dict(values)))

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting by its flag's name, as JSON holds it."""
        return {
            name: _plain(getattr(owner, name))
            for owner in (self.problem, self.method, self.schedule)
            for name in options.declared(owner)
        }

    def replace(self, **changes: Any) -> "Plan":
        """Returns the plan with some settings changed."""
        owners = []
        for owner in self.problem, self.method, self.schedule:
            own = {name: changes[name] for name in options.declared(owner) if name in changes}
            owners.append(dataclasses.replace(owner, **own) if own else owner)
        return Plan(*owners, chosen=self.chosen)  # type: ignore[arg-type,misc]

    @property
    def idle(self) -> dict[str, str]:
        """The settings that cannot act in this run, each with what it needs."""
        specs = declared(type(self.problem)).items()
        unmet = {n: s.needs.what for n, s in specs if s.needs and not s.needs.holds(self)}
        return unmet | dict(self.problem.idle(self))

    def _completed(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Adds the settings that did not exist when a run was stored."""
        specs = declared(type(self.problem))
        return {name: _plain(spec.default) for name, spec in specs.items()} | dict(stored)

    def refuse_choices(self, idle: Mapping[str, str]) -> None:
        """Refuses any choice among these settings, each given with what it needs."""
        for name, needs in idle.items():
            if name in self.chosen:
                flag = as_flag(name, self.settings[name])
                raise ValueError(f"{flag} cannot act here, because it needs {needs}: remove it")

    def refuse_idle(self, stored: Mapping[str, Any]) -> None:
        """Refuses a choice that cannot act, unless it repeats the `stored` settings of the run."""
        now, before, method = self.settings, self._completed(stored), self.method
        self.refuse_choices(
            {name: x for name, x in self.idle.items() if not stored or now[name] != before[name]}
        )
        if method.prototypes and not stored:
            if not self.problem.has_prototypes:
                raise ValueError("the method prototypes is for the built-in classifiers only")
            if method.rules or method.base is Base.CONDITIONED:
                raise ValueError(f"{method.method} cannot act: prototypes takes no inner steps")

    def differences(self, stored: Mapping[str, Any], *, testing: bool = False) -> dict[str, Any]:
        """Returns the `stored` settings of a run that keep this plan from continuing it."""
        specs, now = declared(type(self.problem)), self.settings
        exempt = {*self.idle, *self.problem.free_settings}
        free = ("always", "in a test") if testing else ("always",)
        before = self._completed(stored)
        before["method"] = Method(before["method"]).method
        return {
            name: before[name]
            for name, spec in specs.items()
            if before[name] != now[name] and spec.may_change not in free and name not in exempt
        }
