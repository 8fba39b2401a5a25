"""The settings of each kind of run. Every field is also a flag of its binary.

This module imports no JAX, so that `--help` and bad flags are answered at once.
"""

import dataclasses
import math
import re
from typing import Any, ClassVar

BASES = ("caml", "control", "maml")
RULES = ("approx_gap", "gap", "meta_sgd", "per_step", "meta_curvature", "anil", "prototypes")
_PART = "|".join(sorted(BASES + RULES, key=len, reverse=True))  # one name may begin another


def option(default: Any, help: str, low: float = 0, high: float = 10**9, of: tuple = ()) -> Any:
    return dataclasses.field(
        default=default, metadata={"help": help, "range": (low, high), "of": of}
    )


@dataclasses.dataclass(frozen=True)
class Settings:
    kind: ClassVar[str]
    metric: ClassVar[str]

    method: str = option(
        "caml",
        f"One of {', '.join(BASES)} (the curved network held flat), rules from {', '.join(RULES)}, "
        "or several joined by _, as in caml_gap.",
    )
    seed: int = option(0, "Seeds the parameters and the training tasks.", high=2**31 - 1)
    steps: int = option(1000, "Meta-updates.")
    meta_batch: int = option(4, "Tasks in each update.", 1, 4096)
    inner_steps: int = option(5, "Adaptation steps in training.", high=1000)
    eval_inner_steps: int = option(10, "Adaptation steps in validation and testing.", high=10_000)
    eval_tasks: int = option(600, "Test tasks.", 2, 10**6)
    val_tasks: int = option(100, "Validation tasks.", 2, 10**6)
    eval_every: int = option(250, "Updates between validations.", 1)

    inner_rate: float = option(0.01, "Inner learning rate.")
    inner_clip: float = option(0.0, "Limit on the inner gradient's norm; 0 for none.")
    extra_step_scale: float = option(1.0, "Scales test steps beyond the number used in training.")
    extra_step_decay: float = option(1.0, "Each further such step shrinks by this.", high=1)
    outer_rate: float = option(1e-3, "Outer learning rate.")
    outer_clip: float = option(10.0, "Limit on the meta-gradient's norm; 0 for none.")
    weight_decay: float = option(0.0, "Decoupled weight decay of the model's kernels.")
    cosine: bool = option(True, "Anneal the outer rate to a hundredth.")
    multi_step_loss: bool = option(True, "Count the query loss after every inner step.")
    first_order: bool = option(False, "Ignore second derivatives.")

    factors: int = option(8, "Constant-curvature factors in each layer.", 1, 4096)
    feature_scale: float = option(0.5, "Features enter a factor multiplied by this / √dim.", 1e-6)
    point_spread: float = option(0.2, "The tangent points' initial distance from the origin.")
    curvature_rate: float = option(0.01, "Inner learning rate of the curvatures, before learning.")
    generator: bool = option(True, "Generate each task's starting curvature.")
    updater: str = option(
        "both", "What the curvature updater learns.", of=("both", "rates", "directions", "none")
    )
    fixed_curvature: float | None = option(None, "Hold every curvature at this value.", -100, 100)
    shared_curvature: bool = option(False, "Use one product manifold for all layers.")
    literal_projection: bool = option(False, "Project features by the paper's equation 8.")

    gap_layers: str = option(
        "backbone.*kernel$", "Regular expression for the kernels that GAP scales."
    )
    gap_rate: float = option(1e-3, "Outer learning rate of GAP's scales.")
    gap_through_basis: bool = option(True, "Differentiate through GAP's singular vectors.")

    remat: bool = option(False, "Recompute inner steps in the backward pass, to save memory.")
    chunk: int = option(0, "Most tasks that a device holds at once; 0 chooses.")
    bfloat16: bool = option(False, "Run layers in bfloat16. The geometry stays in float32.")
    implementation: str = option("auto", "How the fused maps run.", of=("auto", "xla", "pallas"))

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, (low, high) = getattr(self, field.name), field.metadata["range"]
            if field.metadata["of"] and value not in field.metadata["of"]:
                raise ValueError(
                    f"{field.name} must be one of {field.metadata['of']}, not {value!r}"
                )
            if isinstance(value, int | float) and not (
                math.isfinite(value) and low <= value <= high
            ):
                raise ValueError(f"{field.name} must be from {low:g} to {high:,}, not {value}")
        if (
            not re.fullmatch(f"({_PART})(_({_PART}))*", self.method)
            or len(self.parts & {*BASES}) > 1
        ):
            raise ValueError(
                f"unknown method {self.method!r}: join one of {', '.join(BASES)} "
                f"and any of {', '.join(RULES)} by _"
            )
        if "prototypes" in self.parts and self.metric != "accuracy":
            raise ValueError("the method prototypes is for classification only")
        try:
            re.compile(self.gap_layers)
        except re.error as error:
            raise ValueError(f"gap_layers is not a regular expression: {error}") from None

    @classmethod
    def stored(cls, values: dict[str, Any]) -> Any:
        """Reads a run's settings. A later field takes its base default, which changes nothing."""
        return cls(**vars(Settings()) | values)

    @property
    def parts(self) -> set[str]:
        return set(re.findall(_PART, self.method))

    @property
    def eval_steps(self) -> int:
        return 0 if "prototypes" in self.parts else self.eval_inner_steps


def _defaults(**values: Any) -> Any:
    """Makes a class of settings, with other defaults for some inherited fields."""

    def decorate(cls: Any) -> Any:
        for name, value in values.items():
            inherited = cls.__dataclass_fields__[name]
            cls.__annotations__[name] = inherited.type
            setattr(cls, name, dataclasses.field(default=value, metadata=inherited.metadata))
        return dataclasses.dataclass(frozen=True)(cls)

    return decorate


@_defaults(
    steps=24_000, meta_batch=5, inner_steps=1, eval_inner_steps=5, eval_tasks=2000, val_tasks=500,
    eval_every=2000, outer_rate=2e-3, inner_clip=30.0, feature_scale=0.17,
    gap_layers="dense_[1-9].*kernel$",
)  # fmt: skip
class SinusoidSettings(Settings):
    kind, metric = "sinusoid", "mse"

    shots: int = option(5, "Support points.", 1, 10**5)
    queries: int = option(10, "Query points in training. Tests use 100, evenly spaced.", 1, 10**5)
    width: int = option(40, "Width of the hidden layers.", 1, 8192)
    depth: int = option(2, "Hidden layers.", 1, 64)


@_defaults(
    steps=2000, meta_batch=25, eval_inner_steps=5, factors=4, inner_rate=0.03, eval_tasks=1000,
    inner_clip=1.0, multi_step_loss=False, gap_layers="dense_[1-9].*kernel$",
)  # fmt: skip
class CompletionSettings(Settings):
    kind, metric = "complete", "mse"

    data: str = option("", "A folder or zip of images, celeb_a, or tfds:NAME.")
    shots: int = option(10, "Support pixels.", 1)
    queries: int = option(1024, "Query pixels in training. Tests use the whole image.", 1)
    ordered: bool = option(False, "Take the support pixels in reading order, not at random.")
    image_size: int = option(32, "Side of the images, after resizing.", 2, 512)
    width: int = option(128, "Width of the hidden layers.", 1, 8192)
    depth: int = option(5, "Hidden layers.", 1, 64)


@_defaults(
    meta_batch=2, inner_steps=2, eval_inner_steps=2, factors=16, outer_rate=2e-3,
    multi_step_loss=False,
)  # fmt: skip
class ClassificationSettings(Settings):
    kind, metric = "classify", "accuracy"

    data: str = option(
        "", "A folder or zip of images, a benchmark's NAME or NAME:PATH, or tfds:NAME."
    )
    split_seed: int = option(0, "Seeds the class split of data that has none.")
    ways: int = option(5, "Classes in a task.", 2, 1000)
    shots: int = option(1, "Support images a class.", 1, 1000)
    queries: int = option(15, "Query images a class.", 1, 1000)
    image_size: int = option(
        0, "Side of the images; 0 keeps a common one up to 84, else 84.", 0, 512
    )
    flip: bool = option(False, "Mirror training images at random.")
    crop: bool = option(False, "Shift training images at random.")
    rotations: bool = option(False, "Add each training class's quarter turns as new classes.")

    backbone: str = option("conv4", "The feature extractor.", of=("conv4", "resnet12"))
    width: int = option(64, "Channels of Conv-4, or of ResNet-12's first block.", 1, 2048)
    head: str = option(
        "prototypes", "Where class vectors start.", of=("prototypes", "shared", "per_class")
    )
    attention: bool = option(True, "Weight the factors' inner products by attention.")
    transductive: bool = option(False, "Normalise queries by their own batch, as the papers do.")
    pretrain_steps: int = option(0, "Supervised updates of the flat backbone, on 128 images each.")
    pretrain_dir: str = option("", "Keeps the pre-training, for other runs to share.")


@_defaults(
    steps=300, meta_batch=2, inner_steps=2, eval_inner_steps=2, eval_every=50, outer_rate=5e-3,
    inner_rate=0.1, point_spread=0.05, multi_step_loss=False,
)  # fmt: skip
class GraphSettings(Settings):
    kind, metric = "graph", "accuracy"

    data: str = option("", "An .npz graph, or a folder with edges.csv and nodes.csv.")
    split_seed: int = option(0, "Seeds the split of the classes into train, val and test.")
    ways: int = option(2, "Classes in a task.", 2, 1000)
    shots: int = option(1, "Support nodes a class.", 1, 1000)
    queries: int = option(5, "Query nodes a class.", 1, 1000)
    fanout: int = option(4, "Neighbours sampled for each node.", 1, 1000)
    depth: int = option(2, "Graph convolutions, and so hops.", 1, 6)
    width: int = option(32, "Width of the layers.", 1, 8192)
    aggregation: str = option("tangent", "How neighbours are averaged.", of=("tangent", "midpoint"))


@_defaults(
    steps=150, meta_batch=10, inner_steps=1, eval_inner_steps=3, eval_tasks=100, val_tasks=20,
    eval_every=50, inner_rate=0.1, outer_rate=2e-3, factors=10, multi_step_loss=False,
    point_spread=0.03, extra_step_scale=0.35, gap_layers="dense_[1-9].*kernel$",
)  # fmt: skip
class PolicySettings(Settings):
    kind, metric = "rl", "return"

    env: str = option(
        "navigation",
        "navigation, navigation_squared (the CAML paper's reward), cheetah_direction, "
        "cheetah_velocity, ant_direction, or MODULE:FUNCTION for a family of your own.",
    )
    backend: str = option(
        "spring", "Brax's physics.", of=("spring", "positional", "generalized", "mjx")
    )
    rollouts: int = option(10, "Episodes for each task and step.", 2, 10_000)
    horizon: int = option(100, "Steps in an episode.", 2, 10_000)
    discount: float = option(0.95, "Discount factor.", high=1)
    gae_lambda: float = option(1.0, "Mixing factor of generalised advantage estimation.", high=1)
    objective: str = option("promp", "The outer objective.", of=("promp", "trpo"))
    estimator: str = option(
        "auto",
        "The inner surrogate: only dice is unbiased. auto takes plain for trpo, lvc for promp.",
        of=("auto", "plain", "lvc", "dice"),
    )
    epochs: int = option(5, "ProMP's Adam steps on each batch of rollouts.", 1, 1000)
    max_kl: float = option(0.01, "TRPO's trust region.", 1e-9)
    width: int = option(100, "Width of the hidden layers.", 1, 8192)
    depth: int = option(2, "Hidden layers.", 1, 64)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.multi_step_loss:
            raise ValueError("multi_step_loss does not apply to reinforcement learning")


KINDS: dict[str, type[Settings]] = {cls.kind: cls for cls in Settings.__subclasses__()}
