"""How long and how fast a run trains, and how often it is scored."""

import dataclasses
import functools

from camml_jax.runs import options
from camml_jax.runs.method import ADAPTS

_training = functools.partial(options.option, tuned=True, group="Training and testing")
_resources = functools.partial(_training, group="Speed and memory", may_change="always")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """The outer loop of a run. Whatever is left out takes the problem's default.

    Attributes:
        seed: Seeds the parameters and the training tasks. Held-out tasks do not depend on it.
        steps: Meta-updates. A larger number extends a finished run, at its final rate.
        meta_batch: Tasks in each update, a multiple of the number of devices.
        eval_tasks: Test tasks.
        val_tasks: Validation tasks.
        eval_every: Updates between validations. The parameters that validate best are kept.
        validate_start: Validate the untrained learner too, and keep it unless training beats it.
        outer_rate: Adam's learning rate.
        outer_clip: The limit on the meta-gradient's norm, or 0 for none.
        weight_decay: Decoupled weight decay of the model's kernels.
        cosine: Anneal the outer rate to a hundredth.
        multi_step_loss: Count the query loss after every inner step, at first.
        remat: Recompute inner steps in the backward pass, to save memory.
        chunk: The most tasks that a device holds at once, or 0 to let the problem choose.
        save_seconds: The time between checkpoints.
    """

    seed: int = _training(0, "Seeds the parameters and the training tasks.", high=2**31 - 1)
    steps: int = _training(1000, "Meta-updates.", may_change="always")
    meta_batch: int = _training(4, "Tasks in each update.", 1, 4096)
    eval_tasks: int = _training(600, "Test tasks.", 2, 10**6, may_change="always")
    val_tasks: int = _training(100, "Validation tasks.", 2, 10**6)
    eval_every: int = _training(250, "Updates between validations.", 1)
    validate_start: bool = _training(False, "Keep the untrained learner unless training beats it.")
    outer_rate: float = _training(1e-3, "Outer learning rate.")
    outer_clip: float = _training(10.0, "Limit on the meta-gradient's norm; 0 for none.")
    weight_decay: float = _training(0.0, "Decoupled weight decay of the model's kernels.")
    cosine: bool = _training(True, "Anneal the outer rate to a hundredth.")
    multi_step_loss: bool = _training(
        True, "Count the query loss after every inner step.", needs=ADAPTS
    )
    remat: bool = _resources(False, "Recompute inner steps in the backward pass, to save memory.")
    chunk: int = _resources(0, "Most tasks that a device holds at once; 0 chooses.")
    save_seconds: float = _resources(60.0, "Time between checkpoints.")

    def __post_init__(self) -> None:
        options.check(self)
