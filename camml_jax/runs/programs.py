"""Compiles a run's functions so that runs which differ only in seed and rates share them."""

import collections
import functools
import json
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from camml_jax.runs import runtime, traces
from camml_jax.runs.plan import Plan, declared
from camml_jax.runs.recipes import Recipe

# A built-in recipe only does arithmetic with these, so they can be a program's arguments.
_RATES = (
    "steps", "outer_rate", "gap_rate", "weight_decay",
    "inner_rate", "curvature_rate", "extra_step_scale", "extra_step_decay",
)  # fmt: skip
# It never reads these.
_UNREAD = {"seed": 0, "eval_tasks": 2, "val_tasks": 2, "eval_every": 1, "save_seconds": 0}
_MOST_RECENT = 6

_compiler = ThreadPoolExecutor(2)
_recent: collections.OrderedDict[Hashable, Future] = collections.OrderedDict()


class Program(NamedTuple):
    """A function that may still be compiling. Calling it waits for that."""

    pending: Future
    rates: dict[str, np.float32]

    @property
    def compiled(self) -> jax.stages.Compiled:
        return self.pending.result()[0]

    @property
    def seconds(self) -> float:
        """How long tracing and compiling took."""
        return self.pending.result()[1]

    def __call__(self, *args: Any) -> Any:
        return self.compiled(self.rates, *args)


class Programs:
    """The programs of one plan and one shape of data.

    A user's own code may branch on a rate, or change unseen. So its rates are constants, and its
    programs are kept for one run only.
    """

    def __init__(self, plan: Plan, shape: Any, recipe: Recipe | None = None) -> None:
        self.plan, self._shape = plan, shape
        self.recipe = recipe or plan.problem.recipe(plan, shape)
        self._own: dict[Hashable, Future] = {}
        self._rates: dict[str, np.float32] = {}
        self._identity: str | None = None
        if _is_built_in(plan):
            self._rates = {name: np.float32(plan.settings[name]) for name in _RATES}
            settings = plan.settings | _UNREAD | dict.fromkeys(_RATES)
            if traces.can_keep():
                self._identity = json.dumps([plan.problem.kind, settings, shape], sort_keys=True)

    def traced(self, function: Callable, **static: Any) -> Callable:
        """Turns `function(recipe, *arrays, **static)` into `f(rates, *arrays)`, for a program.

        The function must be at the top of its module, and return plain lists, tuples or dicts.
        """

        def at_rates(rates: dict[str, Any], *args: Any) -> Any:
            if not rates:
                return function(self.recipe, *args, **static)
            plan = self.plan.replace(**_UNREAD, **rates)
            return function(plan.problem.recipe(plan, self._shape), *args, **static)

        if self._identity is None:
            return at_rates
        name = f"{self._identity} {function.__qualname__} {static}"
        return functools.partial(traces.call, name, function.__module__, at_rates)

    def start(self, name: Hashable, function: Callable, *args: Any) -> Program:
        """Traces `function(rates, *args)`, and compiles it in the background.

        The `name` must tell the function from any other of this plan.
        """
        leaves, structure = jax.tree.flatten(args)
        key = self._identity, traces.context(), name, structure, tuple(map(jax.typeof, leaves))
        if key not in self._own:
            shared = _recent.pop(key, None) if self._identity else None
            self._own[key] = shared or _compile(function, self._rates, *args)
            if self._identity:
                _recent[key] = self._own[key]
                if len(_recent) > _MOST_RECENT:
                    _recent.popitem(last=False)
        return Program(self._own[key], self._rates)

    def of(self, function: Callable, *args: Any, **static: Any) -> Program:
        """Starts to compile a function that `traced` takes, for arguments like these."""
        name = function, *static.items()
        return self.start(name, self.traced(function, **static), *args)


def forget() -> None:
    """Drops the programs that this process keeps for later runs."""
    _recent.clear()


def _is_built_in(plan: Plan) -> bool:
    kind, settings = type(plan.problem), plan.settings
    has_code = any(option.names_code(settings[name]) for name, option in declared(kind).items())
    return kind.__module__.startswith("camml_jax.") and not has_code


def _compile(function: Callable, *args: Any) -> Future:
    began = time.perf_counter()
    lowered = jax.jit(function).lower(*args)
    return _compiler.submit(lambda: (runtime.compiled(lowered), time.perf_counter() - began))
