"""Turns flags and presets into the settings and the folders of runs."""

import collections
import hashlib
import json
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags

from camml_experiments import cli
from camml_jax import Base, Method, Plan, Problem, Schedule
from camml_jax.runs import plan as plans
from camml_jax.runs import records, trust

_DEFINE: dict[type, Callable] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    str: flags.DEFINE_string,
}
_RUN_FLAGS = "preset", "workdir", "seeds", "eval_only", "trust_code", "figures"


class Launch(NamedTuple):
    """One call of `fit`."""

    settings: dict[str, Any]  # only those that the flags, the preset or a stored run gave
    workdir: Path


class Request(NamedTuple):
    """What a training binary was asked to do."""

    launches: list[Launch]
    parent: Path | None  # holds the launches of `--seeds`
    preset: str | None
    eval_only: bool
    figures: str


def _define(problem: type[Problem], presets: Mapping[str, dict]) -> flags.FlagValues:
    values = flags.FlagValues()
    defaults = Plan.of(*plans.parts(problem, {})).settings
    for name, option in plans.declared(problem).items():
        choices = [*option.of, "MODULE:FUNCTION"] if option.is_code else option.of
        help = f"{option.help} One of {', '.join(choices)}." if option.of else option.help
        define = _DEFINE.get(type(option.default), flags.DEFINE_float)
        define(name, defaults[name], help, flag_values=values)
    flags.DEFINE_string("preset", None, "Named settings, which flags override.", values)
    flags.DEFINE_string("workdir", None, "The run's folder. By default it is under runs/.", values)
    flags.DEFINE_list("seeds", None, "Run each of these seeds, as in 0,1,2, and pool them.", values)
    flags.DEFINE_boolean("eval_only", False, "Only test the run in --workdir.", values)
    flags.DEFINE_boolean(
        "trust_code", False, "Let --eval_only import the code that it names.", values
    )
    flags.DEFINE_enum("figures", "png", ["png", "svg", "pdf"], "The pictures' format.", values)
    return values


def _usage(problem: type[Problem], presets: Mapping[str, dict], opening: str) -> str:
    """Adds the presets, and the defaults that depend on the method."""
    usual = Plan.of(*plans.parts(problem, {})).settings
    lines = [f"Presets: {', '.join(presets)}."] if presets else []
    for base in Base:
        own = Plan.of(problem(), Method(base.value), Schedule()).settings
        del own["method"]
        if other := [plans.as_flag(name, x) for name, x in own.items() if x != usual[name]]:
            lines.append(f"With --method={base.value}, the defaults are {' '.join(other)}.")
    return "\n".join([opening, "", *(textwrap.fill(line, 100) for line in lines)])


def from_flags(
    problem: type[Problem], presets: Mapping[str, dict], argv: Sequence[str], opening: str
) -> Request:
    values, specs = _define(problem, presets), plans.declared(problem)
    groups = collections.defaultdict(list, {"The run": list(_RUN_FLAGS)})
    for name, option in specs.items():
        groups[option.group].append(name)
    cli.parse(values, argv, _usage(problem, presets, opening), groups=groups)
    if values.preset is not None and values.preset not in presets:
        raise ValueError(f"--preset={values.preset} is not one of {', '.join(presets)}")
    if values.trust_code and not values.eval_only:
        raise ValueError("--trust_code cannot act here, because it needs --eval_only: remove it")
    given = {name: values[name].value for name in specs if values[name].present}
    preset = presets.get(values.preset, {})

    def launch(given: dict[str, Any], workdir: Path | None) -> Launch:
        stored = {}
        if values.eval_only and workdir:
            stored = _stored(problem, workdir, given, values.trust_code)
        # A preset serves every method, so whatever it sets that cannot act is dropped.
        idle = Plan.of(*plans.parts(problem, stored | preset | given)).idle
        settings = stored | {name: x for name, x in preset.items() if name not in idle} | given
        plan = Plan.of(*plans.parts(problem, settings))
        return Launch(settings, workdir or _default_workdir(plan, values.seeds is not None))

    workdir = Path(values.workdir).expanduser() if values.workdir else None
    if values.seeds is None:
        launches, parent = [launch(given, workdir)], None
    else:
        seeds = _seeds(values.seeds, given)
        parent = workdir or launch(given, None).workdir
        if records.read_settings(parent):
            raise ValueError(f"{parent} holds a single run: choose another folder for --seeds")
        launches = [launch(_with_seed(given, seed), parent / f"seed-{seed}") for seed in seeds]
    return Request(launches, parent, values.preset, values.eval_only, values.figures)


def _seeds(words: Sequence[str], given: Mapping[str, Any]) -> list[int]:
    if "seed" in given:
        raise ValueError("--seed cannot act beside --seeds: remove one")
    seeds = [int(word) for word in words if word.strip().isdecimal()]
    if not words or len({*seeds}) != len(words):
        raise ValueError(f"--seeds takes different whole numbers, as in 0,1,2, not {words}")
    return seeds


def _with_seed(given: dict[str, Any], seed: int) -> dict[str, Any]:
    own = given | {"seed": seed}
    if shared := given.get("pretrain_dir"):  # a pre-training depends on the seed too
        own["pretrain_dir"] = str(Path(shared) / f"seed-{seed}")
    return own


def _stored(
    problem: type[Problem], workdir: Path, given: Mapping[str, Any], trust_code: bool
) -> dict[str, Any]:
    """Returns the settings of the run that `--eval_only` will test."""
    if not (run := records.read_settings(workdir)):
        raise FileNotFoundError(f"{workdir} holds no run to test")
    if run["kind"] != problem.kind:
        raise ValueError(f"{workdir} holds a run of {run['kind']}: choose another folder")
    if not trust_code:
        trust.refuse_code(problem, run["settings"], passed=given)
    return Plan.stored(problem, run["settings"]).settings


def _default_workdir(plan: Plan, of_seeds: bool) -> Path:
    """The folder under `runs/` that holds a run with these settings, or else a new one for them.

    Folders are known by their settings and not by their names, which a new flag would change.
    """
    kind = plan.problem.kind
    for folder in sorted(Path("runs").glob(f"{kind}-*/seed-*" if of_seeds else f"{kind}-*")):
        run = records.read_settings(folder)
        if run and run["kind"] == kind:
            differing = plan.differences(run["settings"]).keys()
            if differing <= ({"seed"} if of_seeds else set()):
                return folder.parent if of_seeds else folder
    specs = plans.declared(type(plan.problem))
    fixed = {name: x for name, x in plan.settings.items() if specs[name].may_change != "always"}
    digest = hashlib.sha256(json.dumps(fixed, sort_keys=True).encode()).hexdigest()[:8]
    return Path("runs") / f"{kind}-{plan.method.method}-{digest}{'-seeds' if of_seeds else ''}"
