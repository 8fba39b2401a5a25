"""Times meta-steps on the CPU, beside PyTorch where it has a counterpart.

    python -m benchmarks.meta_steps [PATTERN]

Steps include sampling, and put the loss on the final inner step only.
"""

import re
import sys

from benchmarks import steps, timing, torch_steps
from camml_jax.runs.settings import CompletionSettings, SinusoidSettings

SMALL, LARGE = (32, 32, 3), (84, 84, 3)
PAIR = "maml", "caml"
# Name: settings, input shape, updates a call, methods.
CASES = {
    "sinusoid": (SinusoidSettings, (1, 1), 200, PAIR),
    "conv4": (steps.like_pytorch, SMALL, 4, PAIR),
    "conv4 x128": (
        lambda **s: steps.like_pytorch(width=128, **s),
        SMALL,
        2,
        ("maml", "gap", "approx_gap"),
    ),
    "conv4 84x84": (steps.like_pytorch, LARGE, 1, PAIR),
    "conv4 x48, 3 factors, 20-way": (
        lambda **s: steps.like_pytorch(width=48, factors=3, ways=20, **s),
        SMALL,
        1,
        PAIR,
    ),
    "completion": (lambda **s: CompletionSettings(meta_batch=4, **s), (2, 3), 4, PAIR),
    "resnet12": (lambda **s: steps.like_pytorch(backbone="resnet12", **s), SMALL, 1, PAIR),
}


def main(pattern=""):
    rows = []
    for name, (make, shape, repeats, methods) in CASES.items():
        for method in methods if re.search(pattern, name) else ():
            settings = make(method=method, multi_step_loss=False)
            step = steps.Step(settings, shape, repeats)
            row = {"case": name, "method": method, "compile s": step.compile_seconds}
            row["MiB"] = step.run.memory_analysis().temp_size_in_bytes // 2**20
            row["ms"] = 1e3 * step.seconds(4.0)
            if method in PAIR:
                peer = torch_steps.meta_step(settings, shape)
                peer()
                row["PyTorch ms"] = 1e3 * timing.seconds(peer, lambda _: None, 2.0)
                row["speed-up"] = row["PyTorch ms"] / row["ms"]
            rows.append(row)
    timing.table(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
