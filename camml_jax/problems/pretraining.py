"""The supervised pre-training of a classifier's flat backbone, as a run of its own."""

import dataclasses
from pathlib import Path
from typing import Any

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from camml_jax import meta, tasks
from camml_jax.data.cache import ImageSet
from camml_jax.meta import trees
from camml_jax.problems.baselines import unit
from camml_jax.problems.classify import Classify
from camml_jax.runs import driver, recipes
from camml_jax.runs.method import Method
from camml_jax.runs.plan import Plan
from camml_jax.runs.problem import Data
from camml_jax.runs.schedule import Schedule

_BATCH = 128
_SMOOTHING = 0.1
_SHARPNESS = 10.0
# All that the flat backbone depends on, so that every method can share the result.
_KEPT = (
    "data", "split_seed", "image_size", "flip", "crop", "jitter", "rotations",
    "backbone", "width", "last_width", "ways", "queries", "pretrain_steps",
    "pretrain_head",
)  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pretraining(Classify):
    """Trains a flat backbone under a linear layer on batches, and validates it by prototypes."""

    kind = "pretraining"
    # A batch is divided among the devices, however many there are.
    free_settings = "meta_batch", "eval_every"

    def episodes(self, split: str, found: ImageSet) -> tasks.Episodes:
        if split != "train":
            return super().episodes(split, found)
        members = np.flatnonzero(found.labels >= 0)
        return tasks.ImageBatches.of(
            found.images,
            jnp.asarray(members),
            jnp.asarray(found.labels[members]),
            max(_BATCH // jax.device_count(), 2),
            self.flip,
            self.crop,
            self.jitter,
            self.rotations,
        )

    def read(self) -> Data:
        data = super().read()
        return dataclasses.replace(data, shape=(*data.shape, len(data.classes.get("train", ()))))

    def recipe(self, plan: Plan, shape: Any) -> recipes.Recipe:
        """`shape` is an image's, followed by the number of training classes."""
        *shape, classes = shape
        classes *= 4 if self.rotations else 1
        few_shot, linear = super().recipe(plan, shape), flax.linen.Dense(classes)
        model = meta.FlaxModel(few_shot.model)

        def logits(top: Any, features: Array) -> Array:
            if self.pretrain_head == "linear":
                return jnp.asarray(linear.apply(top, features))
            return _SHARPNESS * unit(features) @ unit(top["params"]["kernel"].T).T

        class Pretrainer(meta.Learner):
            def meta_objective(
                self, meta: meta.MetaParams, task: meta.Task, update: Any, key: Array | None
            ) -> tuple[Array, Any]:
                (_, features), aux = model.apply(meta.model, task.query.inputs, key=key, train=True)
                flat = features.values.reshape(len(features.values), -1)
                labels = optax.smooth_labels(
                    jax.nn.one_hot(task.query.targets, classes), _SMOOTHING
                )
                loss = optax.softmax_cross_entropy(logits(meta.model["linear"], flat), labels)
                return loss.mean(), self.with_state(meta.model, aux)

        learner = Pretrainer(**vars(few_shot.learner))
        learner = dataclasses.replace(learner, untrained="^(?!params/|linear/)")

        def init(key: Array) -> meta.State:
            example = tasks.Examples(jnp.zeros((2, *shape)), jnp.eye(2))
            (_, features), params = few_shot.model.init_with_output(key, example.inputs)
            top = linear.init(key, features.values.reshape(2, -1))
            return learner.init(key, dict(params) | {"linear": top}, example)

        return recipes.Recipe(few_shot.model, learner, init)

    def warm_start(self, plan: Plan, state: meta.State, workdir: Path) -> meta.State:
        return state


def start_from(plan: Plan, state: meta.State, workdir: Path) -> meta.State:
    """Pre-trains a flat backbone, or reuses one, and puts it in `state`."""
    problem = plan.problem
    folder = Path(problem.pretrain_dir or workdir / "pretraining").expanduser()
    if folder.resolve() == workdir.resolve():
        raise ValueError("--pretrain_dir is the run's own --workdir: give it another folder")
    schedule = Schedule(
        seed=plan.schedule.seed,
        steps=problem.pretrain_steps,
        meta_batch=jax.device_count(),
        eval_every=max(problem.pretrain_steps // 5, 1),
        outer_rate=3e-3,
        weight_decay=0.1,
        save_seconds=plan.schedule.save_seconds,
    )
    own = Plan.of(
        Pretraining(**{name: getattr(problem, name) for name in _KEPT}, transductive=True),
        Method("prototypes", bfloat16=plan.method.bfloat16),
        schedule,
    )
    backbone = trees.pick(driver.train(own, folder).params, "^model/[^/]+/backbone/")
    return state._replace(params=trees.put(state.params, backbone))
