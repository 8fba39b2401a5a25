"""Checks every kernel against float64, and times kernels and meta-steps beside PyTorch.

    python -m benchmarks.gpu_check [--small] [--out gpu_check.json]

Jobs compile side by side, then take the GPU one at a time. `--small` rehearses on a CPU, with
the kernels interpreted. Exits 1 if a kernel is wrong or a job fails.
"""

import argparse
import functools
import inspect
import json
import multiprocessing
import os
import secrets
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import operations, timing
from camml_jax.runs import runtime

KERNELS = "rebase", "expmap", "logmap", "expmap0", "logmap0", "dist"
SHAPES = (16, 4), (8, 5), (8, 10), (10, 10), (4, 32), (16, 40)
# Kernel, shape and log2 of the elements. 2²⁶ are 256 MiB, five times an H100's L2 cache.
LARGE = [("rebase", shape, 26) for shape in SHAPES] + [
    (name, SHAPES[0], 26) for name in KERNELS[1:]
]
SMALLER = [
    (name, shape, size) for name in KERNELS for shape, size in ((SHAPES[0], 14), (SHAPES[-1], 20))
]
MODELS = {"conv4": {"meta_batch": 4}, "resnet12": {"meta_batch": 1}}
TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2}


def kernel(name, small):
    return operations.ours(name, implementation="interpret" if small else "pallas")


def timed_inputs(name, shape, size, small):
    """An odd number of rows, with base points and curvatures shared as in a layer."""
    return operations.inputs(
        name, 2 ** (12 if small else size) // np.prod(shape) + 1, *shape, shared=True
    )


def label(name, shape, size, order):
    return f"2^{size} {name} {shape[0]}x{shape[1]} {order}"


def accuracy(small, name):
    rows = []
    cases = [(shape, "float32") for shape in (*SHAPES, (3, 42))] + [
        (SHAPES[0], "bfloat16"),
        (SHAPES[3], "bfloat16"),
    ]
    for shape, dtype in cases[:1] if small else cases:
        *vectors, k = operations.inputs(
            name, 77 if small else 20_011, *shape, True, secrets.randbits(32)
        )
        args = (
            *(jnp.asarray(v, dtype) for v in vectors[:-1]),
            jnp.asarray(2 * vectors[-1], dtype),
            jnp.asarray(k),
        )
        errors = {}
        ours = operations.jax_orders(kernel(name, small), args)
        exact = operations.jax_orders(operations.ours(name, implementation="xla"), args)
        for order, (f, given), (truth, _) in zip(operations.ORDERS, ours, exact, strict=True):
            results = jax.device_get(jax.tree.leaves(jax.jit(f)(*given)))
            with jax.enable_x64():
                truths = jax.tree.leaves(
                    jax.jit(truth)(*jax.tree.map(lambda a: np.asarray(a, float), given))
                )
            pairs = [
                (np.asarray(r, float), np.asarray(t)) for r, t in zip(results, truths, strict=True)
            ]
            errors[order] = float(
                np.max([np.linalg.norm(r - t) / np.linalg.norm(t) for r, t in pairs])
            )
        worst = float(np.max([*errors.values()]))
        rows.append(
            {
                "check": name,
                "shape": shape,
                "dtype": dtype,
                "passed": worst < TOLERANCES[dtype],
                **errors,
            }
        )
    return lambda: rows


def repeated(function, count):
    """Runs it many times in one call, since launching a small one takes longer than its work."""

    def run(*args):
        def again(_, scale):  # a new curvature each time, so that the work stays in the loop
            return function(*jax.tree.map(lambda a: a * scale if a.ndim == 1 else a, args)), None

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *args))
        return lax.scan(again, zeros, jnp.linspace(0.9, 1, count))[0]

    return run if count > 1 else function


def kernel_times(small, *cases):
    from camml_jax import geometry

    runs, inputs = {}, {}
    for name, shape, size in cases:
        args, count = timed_inputs(name, shape, size, small), 1 if size > 20 else 100
        forms = {"pallas": kernel(name, small), "xla": operations.ours(name, implementation="xla")}
        if count == 1:  # the bare formula under JAX's own autodiff is a second XLA form
            formula = jax.vmap(inspect.unwrap(getattr(geometry, name)))
            forms["autodiff"] = jax.vmap(formula, [None] * (len(args) - 2) + [0, None])
        for form, function in forms.items():
            for order, (f, given) in zip(
                operations.ORDERS, operations.jax_orders(function, args), strict=True
            ):
                inputs[job := label(name, shape, size, order)] = given, count
                runs.setdefault(job, {})[form] = runtime.compiled(repeated(f, count), *given)[0]

    def measure():
        for job, (given, count) in inputs.items():
            given, row = jax.device_put(given), {"job": job}
            for form, run in runs[job].items():
                row[f"{form} ms"] = (
                    1e3 * timing.seconds(functools.partial(run, *given), budget=0.05) / count
                )
            if count == 1:
                array = max(jax.tree.leaves(given), key=jnp.size)
                rate = (
                    2
                    * array.nbytes
                    / timing.seconds(functools.partial(jnp.negative, array), budget=0.05)
                )
                moved = sum(a.nbytes for a in jax.tree.leaves((given, runs[job]["pallas"](*given))))
                row |= {"copy GB/s": rate / 1e9, "% of copy": 1e5 * moved / row["pallas ms"] / rate}
            yield row

    return measure


def torch_wait(small):
    import torch

    return lambda _: small or torch.cuda.synchronize()


def geoopt_times(small, cases, compiling):
    os.environ["PYTORCH_JIT"] = str(int(not compiling))  # torch.compile cannot see into TorchScript
    import torch

    functions = {case: operations.geoopt(case[0]) for case in cases}

    def runs(case):
        arrays = timed_inputs(*case, small)
        orders = operations.torch_orders(functions[case], arrays, "cpu" if small else "cuda")
        # torch.compile has no second derivatives.
        for order, run in zip(operations.ORDERS[: 2 if compiling else 3], orders, strict=False):
            run(), run()  # these compile, or let TorchScript specialise
            yield label(*case, order), run

    for case in cases if compiling else ():
        functions[case] = torch.compile(functions[case], dynamic=False)
        list(runs(case))
        torch.cuda.empty_cache()

    def measure():
        column = "torch.compile ms" if compiling else "geoopt ms"
        for case in cases:
            for job, run in runs(case):
                yield {"job": job, column: 1e3 * timing.seconds(run, torch_wait(small), 0.1)}

    return measure


def step_settings(small, backbone, method):
    from benchmarks import steps

    sizes = (
        {"width": 32, "inner_steps": 1, "queries": 1, "meta_batch": 1}
        if small
        else MODELS[backbone]
    )
    return steps.like_pytorch(
        backbone=backbone, method=method, implementation="xla" if small else "pallas", **sizes
    ), (
        16,
        16,
        3,
    ) if small else (84, 84, 3)


def our_step(small, backbone, method):
    from benchmarks import steps

    step = steps.Step(*step_settings(small, backbone, method), repeats=2)
    return lambda: [
        {
            "job": f"{backbone} {method} step",
            "pallas ms": 1e3 * step.seconds(0.5),
            "compile s": step.compile_seconds,
        }
    ]


def pytorch_steps(small, cases):
    import torch

    from benchmarks import torch_steps

    torch.backends.cudnn.benchmark = True

    def measure():
        for backbone, method in cases:
            step = torch_steps.meta_step(
                *step_settings(small, backbone, method), "cpu" if small else "cuda"
            )
            step(), step()
            yield {
                "job": f"{backbone} {method} step",
                "geoopt ms": 1e3 * timing.seconds(step, torch_wait(small), 0.7),
            }

    return measure


def work(job, small, pipe):
    measure = job[0](small, *job[1:])
    pipe.send("ready")
    pipe.recv()
    pipe.send(list(measure()))
    os._exit(0)  # tearing down a GPU context takes seconds


def run_together(jobs, small):
    """Prepares all the jobs at once. Each then measures alone, after the one before has exited."""
    context, workers, results = multiprocessing.get_context("spawn"), [], []
    for job in jobs:
        ours, theirs = context.Pipe()
        workers.append((job, ours, context.Process(target=work, args=(job, small, theirs))))
        workers[-1][-1].start()
        theirs.close()
    for _, pipe, _ in workers:
        pipe.poll(None)
    for job, pipe, worker in workers:
        try:
            pipe.send(pipe.recv())
            results += pipe.recv()
        except (EOFError, OSError):
            results.append({"check": f"{job[0].__name__}{job[1:]}", "passed": False})
        worker.join()
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--only", default="", help="run the jobs whose description holds this")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu_check.json"))
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if not options.small and jax.default_backend() != "gpu":
        sys.exit("error: JAX sees no GPU. Install the cuda extra, or rehearse with --small.")

    cut = slice(1 if options.small else None)
    models = [(backbone, method) for backbone in list(MODELS)[cut] for method in ("maml", "caml")]
    first = [(our_step, *model) for model in models] + [(accuracy, name) for name in KERNELS[cut]]
    first += [(geoopt_times, [(name, SHAPES[0], 26)], True) for name in KERNELS[cut]]
    second = [(kernel_times, case) for case in LARGE[cut]]
    second += [(kernel_times, *SMALLER[i : i + 3][cut]) for i in range(0, len(SMALLER), 3)][cut]
    # PyTorch's eager jobs come last, when the others have freed their memory.
    second += [(geoopt_times, LARGE[cut], False), (pytorch_steps, models)]
    results = []
    for wave in first, second:  # together they would not fit in 80 GB
        wanted = [job for job in wave if options.only in f"{job[0].__name__}{job[1:]}"]
        results += run_together(wanted, options.small)

    checks, times = [row for row in results if "check" in row], {}
    for row in sorted((row for row in results if "job" in row), key=len, reverse=True):
        times.setdefault(row["job"], {}).update(row)
    device = jax.devices()[0].device_kind
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(
        json.dumps(
            {
                "device": device,
                "jax": jax.__version__,
                "checks": checks,
                "times": [*times.values()],
            },
            indent=1,
        )
    )
    timing.table([times[job] for job in sorted(times)])
    for dtype in TOLERANCES:
        errors = [
            row[order] for row in checks if row.get("dtype") == dtype for order in operations.ORDERS
        ]
        print(
            f"{dtype}: {len(errors)} comparisons with float64,",
            f"worst error {np.max(errors, initial=0):.1e}",
        )
    failed = [row for row in checks if not row["passed"]]
    print(device, *failed or ["all checks passed"], sep="\n")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
