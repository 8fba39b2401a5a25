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
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import operations, timing

KERNELS = "rebase", "expmap", "logmap", "expmap0", "logmap0", "dist"
SHAPES = (16, 4), (8, 5), (8, 10), (10, 10), (4, 32), (16, 40)
TIMED = [("rebase", shape) for shape in SHAPES] + [(name, SHAPES[0]) for name in KERNELS[1:]]
MODELS = {"conv4": {"meta_batch": 4}, "resnet12": {"meta_batch": 1}}
TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2}


def kernel(name, small):
    return operations.ours(name, implementation="interpret" if small else "pallas")


def large_inputs(name, shape, small):
    """256 MiB an array, five times an H100's L2 cache, and an odd number of rows."""
    return operations.inputs(
        name, 2 ** (12 if small else 26) // np.prod(shape) + 1, *shape, shared=True
    )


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


def kernel_times(small, name, shape):
    from camml_jax import geometry

    args = jax.device_put(large_inputs(name, shape, small))
    formula = inspect.unwrap(getattr(geometry, name))
    forms = {
        "pallas": kernel(name, small),
        "xla": operations.ours(name, implementation="xla"),
        "autodiff": jax.vmap(jax.vmap(formula), [None] * (len(args) - 2) + [0, None]),
    }
    runs = {
        (form, order): (timing.compiled(f, *given)[0], given)
        for form, function in forms.items()
        for order, (f, given) in zip(
            operations.ORDERS, operations.jax_orders(function, args), strict=True
        )
    }
    copy = timing.compiled(jnp.negative, args[-2])[0]

    def measure():
        bandwidth = 2 * args[-2].nbytes / timing.seconds(lambda: copy(args[-2]), budget=0.1)
        rows = {
            order: {"job": f"{name} {shape[0]}x{shape[1]} {order}"} for order in operations.ORDERS
        }
        for (form, order), (run, given) in runs.items():
            seconds = timing.seconds(functools.partial(run, *given), budget=0.1)
            if form == "pallas":
                moved = sum(a.nbytes for a in jax.tree.leaves((given, run(*given))))
                rows[order] |= {
                    "copy GB/s": bandwidth / 1e9,
                    "% of copy": 100 * moved / seconds / bandwidth,
                }
            rows[order][f"{form} ms"] = 1e3 * seconds
        return list(rows.values())

    return measure


def torch_wait(small):
    import torch

    return lambda _: small or torch.cuda.synchronize()


def geoopt_times(small, cases, compiling):
    os.environ["PYTORCH_JIT"] = str(int(not compiling))  # torch.compile cannot see into TorchScript
    import torch

    runs = {}
    for name, shape in cases:
        function = (
            torch.compile(operations.geoopt(name), dynamic=False)
            if compiling
            else operations.geoopt(name)
        )
        orders = operations.torch_orders(
            function, large_inputs(name, shape, small), "cpu" if small else "cuda"
        )
        # torch.compile has no second derivatives.
        for order, run in zip(operations.ORDERS[: 2 if compiling else 3], orders, strict=False):
            runs[f"{name} {shape[0]}x{shape[1]} {order}"] = run
            if compiling:
                run()
        torch.cuda.empty_cache()

    def measure():
        column = "torch.compile ms" if compiling else "geoopt ms"
        for job, run in runs.items():
            run(), run()  # TorchScript profiles its first calls
            yield {"job": job, column: 1e3 * timing.seconds(run, torch_wait(small), 0.2)}
            torch.cuda.empty_cache()

    return measure


def step_settings(small, backbone, method):
    from benchmarks import steps

    sizes = (
        {"width": 32, "inner_steps": 1, "queries": 1, "meta_batch": 1}
        if small
        else MODELS[backbone]
    )
    return steps.like_pytorch(backbone=backbone, method=method, **sizes), (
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
            "auto ms": 1e3 * step.seconds(0.5),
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
                "geoopt ms": 1e3 * timing.seconds(step, torch_wait(small), 1.5),
            }

    return measure


def work(job, small, ready, turn, results):
    try:
        try:
            measure = job[0](small, *job[1:])
        finally:
            ready.wait()
        with turn:
            results.extend(list(measure()))
    except Exception:
        traceback.print_exc()
        results.append({"check": f"{job[0].__name__}{job[1:]}", "passed": False})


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
    jobs = [(our_step, *model) for model in models] + [(pytorch_steps, models)]
    jobs += [(accuracy, name) for name in KERNELS[cut]] + [
        (kernel_times, *case) for case in TIMED[cut]
    ]
    jobs += [(geoopt_times, TIMED[cut], False)]
    jobs += [(geoopt_times, [(name, SHAPES[0])], True) for name in KERNELS[cut]]
    jobs = [job for job in jobs if options.only in f"{job[0].__name__}{job[1:]}"]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        shared = (
            options.small,
            manager.Barrier(len(jobs), timeout=400),
            manager.Lock(),
            manager.list(),
        )
        workers = [context.Process(target=work, args=(job, *shared)) for job in jobs]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        results = list(shared[-1])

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
    sys.exit(bool(failed) or any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main()
