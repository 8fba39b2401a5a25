"""Meta-trains your own Flax model on your own arrays, then adapts it to a new task."""

import flax.linen as nn
import jax
import optax

from camml_jax import meta

model = nn.Sequential([nn.Dense(32), nn.tanh, nn.Dense(1)])
keys = jax.random.split(jax.random.key(0), 3)
x = jax.random.normal(keys[0], (4001, 20, 1))  # [tasks, examples, inputs]
y = jax.numpy.tanh(x) * jax.random.uniform(keys[1], (4001, 1, 1), minval=-2, maxval=2)


def objective(params, data):
    return ((model.apply(params, data[0]) - data[1]) ** 2).mean(), {}


def task(i):
    return meta.Task(support=(x[i, :10], y[i, :10]), query=(x[i, 10:], y[i, 10:]))


learner = meta.Learner(objective, meta.sgd(0.05), optimizer=optax.adam(3e-3), inner_steps=3)
state = learner.init(keys[2], model.init(keys[2], x[0]), task(0).support)
step = jax.jit(lambda state, numbers: learner.meta_step(state, jax.vmap(task)(numbers)))
for numbers in jax.numpy.arange(4000).reshape(500, 8):
    state, metrics = step(state, numbers)
new = task(4000)
before, after = state.params.model, learner.adapt(state.params, new.support)
print(f"query error {objective(before, new.query)[0]:.3f} -> {objective(after, new.query)[0]:.3f}")
