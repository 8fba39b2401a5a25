"""Takes a Flax model with dropout and BatchNorm, and ragged tasks, to two resumable runs."""

import flax.linen as nn
import numpy as np

from camml_jax import Method, Schedule, Supervised, fit, tasks
from camml_jax.nn import Curved, Manifold


class Network(nn.Module):
    manifold: Manifold | None

    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.BatchNorm(not train, momentum=0.9)(nn.Dense(32)(x)))
        x = Curved(self.manifold)(x)  # does nothing for a flat method
        return nn.Dense(1)(nn.Dropout(0.1, deterministic=not train)(x))


def task(rng):
    """A support set and queries, each a pair of inputs and targets, of any sizes."""
    height, inputs = rng.uniform(-2, 2), [rng.normal(size=(n, 1)) for n in rng.integers(8, 20, 2)]
    return [(x, height * np.tanh(x)) for x in inputs]


class Curves(Supervised):
    def episodes(self, split):
        rng = np.random.default_rng(list(split.encode()))
        return tasks.TaskList.of([task(rng) for _ in range(200)])

    def model(self, method, shape):
        return Network(method.manifold)


for name in "caml", "maml":  # then: camml-report runs/own/caml runs/own/maml
    method = Method(name, inner_steps=2, eval_inner_steps=2, inner_rate=0.03)
    schedule = Schedule(steps=500, outer_rate=3e-3)
    errors = fit(Curves(), method, schedule, workdir=f"runs/own/{name}").results["by_step"]
    print(f"{name}: the error falls from {errors[0]:.3f} to {errors[-1]:.3f} on adapting")
