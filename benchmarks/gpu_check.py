"""Tunes the kernels, and compares them and whole meta-steps with their floors and PyTorch.

    python -m benchmarks.gpu_check [--small] [--parts kernels steps] [--out runs/gpu_check.json]

It updates the same table as `camml-tune`, so the steps then run by their defaults. `--small`
rehearses on a CPU, with the kernels interpreted. Exits 1 if a kernel is wrong or a job fails.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import filelock
import jax
import jax.numpy as jnp
import psutil

import camml_kernels
from benchmarks import operations, timing
from camml_experiments.tuning import measure, pool
from camml_experiments.tuning.command import OPERATIONS, SIZES
from camml_experiments.tuning.trial import ORDERS, Trial
from camml_kernels import table

SHAPES = (16, 4), (8, 5), (10, 10), (4, 32), (16, 40)  # the papers' factors, and their width
MODELS = {"conv4": {"meta_batch": 4}, "resnet12": {"meta_batch": 1}}
MODEL_WIDTHS = 4, 10, 20, 40
LARGE = SIZES[-1]  # 256 MiB, five times an H100's L2 cache
TUNING_SECONDS = 400
PREPARING_SECONDS = 400


def tuned(trials, small):
    """Returns the outcome of each trial, or of only the first in a rehearsal."""
    if small:
        trials = [trials[0]._replace(sizes=SIZES[:1], implementation="interpret")]
    ended = dict(measure.tune(trials, time.monotonic() + TUNING_SECONDS, pool.capacity()))
    return {trial: ended.get(trial, {"fault": "time ran out"}) for trial in trials}


def label(name, shape, order):
    return f"{name} {shape[0]}x{shape[1]} {order}"


def copy_rate(small):
    array = jnp.ones(SIZES[0] if small else LARGE)
    return 2 * array.nbytes / timing.seconds(lambda: jnp.negative(array), budget=0.2)


def kernels(small):
    """Every kernel's error against float64, and its speed on the largest arrays."""
    trials = [
        Trial(name, "float32", width, SIZES, factors=factors)
        for factors, width in SHAPES
        for name in OPERATIONS
    ]
    # A padded width and half precision, at a size that says little about their speed.
    trials += [Trial(name, "float32", 42, SIZES[:1], factors=3) for name in OPERATIONS]
    trials += [Trial(name, "bfloat16", 4, SIZES[:1], factors=16) for name in OPERATIONS]
    outcomes, rate = tuned(trials, small), copy_rate(small)
    for trial, outcome in outcomes.items():
        name = trial.operation if trial.dtype == "float32" else f"{trial.operation} {trial.dtype}"
        times = {row["order"]: row for row in outcome.get("times", [])}  # keeps the largest size
        for order in ORDERS:
            row = {"job": label(name, (trial.factors, trial.width), order)}
            row["error"] = outcome.get("errors", {}).get(order, "")
            if "fault" in outcome:
                row["fault"] = outcome["fault"]
            elif small or times[order]["elements"] == LARGE:
                row["ms"], row["xla ms"] = 1e3 * times[order]["kernel"], 1e3 * times[order]["xla"]
                row["% of copy"] = 100 * times[order]["bytes"] / times[order]["kernel"] / rate
            yield row
    yield {"job": "copy", "GB/s": rate / 1e9}


def torch_wait(small):
    import torch

    return lambda _: small or torch.cuda.synchronize()


def geoopt_times(small, names, compiling):
    os.environ["PYTORCH_JIT"] = str(int(not compiling))  # torch.compile cannot see into TorchScript
    import torch

    functions, (factors, width) = {name: operations.geoopt(name) for name in names}, SHAPES[0]

    def runs(name):
        rows = (SIZES[0] if small else LARGE) // (factors * width) | 1
        arrays = operations.inputs(name, rows, factors, width, shared=True)
        orders = operations.torch_orders(functions[name], arrays, "cpu" if small else "cuda")
        # torch.compile has no second derivatives.
        for order, run in zip(ORDERS[: 2 if compiling else 3], orders, strict=False):
            run(), run()  # these compile, or let TorchScript specialise
            yield label(name, SHAPES[0], order), run

    for name in names if compiling else ():
        functions[name] = torch.compile(functions[name], dynamic=False)
        list(runs(name))
        torch.cuda.empty_cache()

    def rows():
        column = "torch.compile ms" if compiling else "geoopt ms"
        for name in names:
            for job, run in runs(name):
                yield {"job": job, column: 1e3 * timing.seconds(run, torch_wait(small), 0.1)}

    return rows


def peers(small):
    """The same operations in geoopt, compiled and then eager, which needs the most memory."""
    names = OPERATIONS[1:2] if small else OPERATIONS
    jobs = [(geoopt_times, [name], True) for name in names] + [(geoopt_times, names, False)]
    return run_together(jobs, small)


def step_settings(small, backbone, method, **changes):
    from benchmarks import steps

    tiny = {"width": 32, "inner_steps": 1, "queries": 1, "meta_batch": 1}
    changes |= tiny if small else MODELS[backbone]
    side = 16 if small else 84
    return steps.like_pytorch(backbone=backbone, method=method, **changes), (side, side, 3)


def our_step(small, backbone, method, implementation):
    from benchmarks import steps

    settings = step_settings(small, backbone, method, implementation=implementation)
    step, row = steps.Step(*settings, repeats=2), {"job": f"{backbone} {method} step"}
    if implementation != "auto":
        return lambda: [row | {f"{implementation} ms": 1e3 * step.seconds()}]
    row |= {"runs": camml_kernels.implementation_of(step.run), "compile s": step.compile_seconds}
    return lambda: [row | {"ms": 1e3 * step.seconds()}]


def pytorch_step(small, backbone, method, compiling):
    os.environ["PYTORCH_JIT"] = str(int(not compiling))
    import torch

    from benchmarks import torch_steps

    torch.backends.cudnn.benchmark = True
    backend = ("aot_eager" if small else "inductor") if compiling else None
    settings = step_settings(small, backbone, method)
    step = torch_steps.meta_step(*settings, "cpu" if small else "cuda", backend)
    step(), step()
    torch.cuda.empty_cache()
    row = {"job": f"{backbone} {method} step"}
    column = "torch.compile ms" if compiling else "geoopt ms"
    return lambda: [row | {column: 1e3 * timing.seconds(step, torch_wait(small), 0.7)}]


def meta_steps(small):
    """Whole steps by their defaults, CAML's with either implementation forced, and PyTorch's."""
    known = table.read(table.path())
    needed = [Trial("rebase", "float32", width, SIZES) for width in MODEL_WIDTHS]
    if not small:
        tuned([trial for trial in needed if not known.get(measure.key(trial))], small)
    backbones = list(MODELS)[: 1 if small else None]
    models = [(backbone, method) for backbone in backbones for method in ("maml", "caml")]
    jobs = [(our_step, *model, "auto") for model in models]
    if not small:
        jobs += [(our_step, name, "caml", how) for name in backbones for how in ("xla", "pallas")]
    jobs += [(pytorch_step, *model, compiling) for model in models for compiling in (False, True)]
    rows = merged(run_together(jobs, small))
    for backbone in backbones:
        maml, caml = (rows.get(f"{backbone} {method} step", {}) for method in ("maml", "caml"))
        if "ms" in maml and "ms" in caml:
            caml["MAML steps"] = caml["ms"] / maml["ms"]
    return rows.values()


def work(job, small, pipe):
    rows = job[0](small, *job[1:])
    pipe.send("ready")
    pipe.recv()
    pipe.send(list(rows()))
    os._exit(0)  # tearing down a GPU context takes seconds


def run_together(jobs, small):
    """Prepares all the jobs at once. Each then measures alone, after the one before has exited."""
    context, workers, results = multiprocessing.get_context("spawn"), [], []
    for job in jobs:
        ours, theirs = context.Pipe()
        workers.append((job, ours, context.Process(target=work, args=(job, small, theirs))))
        workers[-1][-1].start()
        theirs.close()
    deadline = time.monotonic() + PREPARING_SECONDS
    for _, pipe, worker in workers:
        if not pipe.poll(max(deadline - time.monotonic(), 0)):
            for process in *psutil.Process(worker.pid).children(recursive=True), worker:
                process.kill()
    with filelock.FileLock(measure.device_lock()):
        for job, pipe, worker in workers:
            try:
                pipe.send(pipe.recv())
                results += pipe.recv()
            except (EOFError, OSError):
                results.append({"job": f"{job[0].__name__}{job[1:]}", "fault": "failed or late"})
            worker.join()
    return results


def merged(rows):
    """Joins the rows of each job, and adds our speed-up where geoopt's time is there too."""
    jobs = {}
    for row in rows:
        jobs.setdefault(row["job"], {}).update(row)
    for row in jobs.values():
        if "ms" in row and "geoopt ms" in row:
            row["over geoopt"] = row["geoopt ms"] / row["ms"]
    return jobs


def main():
    parts = {"kernels": kernels, "steps": meta_steps, "peers": peers}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--out", type=Path, default=Path("runs/gpu_check.json"))
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if not options.small and jax.default_backend() != "gpu":
        sys.exit("error: JAX sees no GPU. Install the cuda extra, or rehearse with --small.")

    rows, report = [], {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for part in options.parts:  # each is saved as it ends, in case the next is cut short
        rows = list(merged([*rows, *parts[part](options.small)]).values())
        report |= {"rows": rows, "table": json.loads(table.dumps(table.read(table.path())))}
        options.out.write_text(json.dumps(report, indent=1))
    for is_step in False, True:
        if group := [row for row in rows if row["job"].endswith("step") == is_step]:
            timing.table(group)
    if shares := [(row["% of copy"], row["job"]) for row in rows if "% of copy" in row]:
        print("The least share of the copy rate is {:.0f}%, for {}.".format(*min(shares)))
    failed = [f"{row['job']}: {row['fault']}" for row in rows if "fault" in row]
    print(report["device"], *failed or ["all checks passed"], sep="\n")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
