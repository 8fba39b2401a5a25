"""Completing images from a few pixels: the problem of `camml-complete`."""

from __future__ import annotations

import dataclasses
from typing import Any

from etils import epy

from camml_jax.problems.common import BUILT_IN, WithBackbone, data_option
from camml_jax.runs.method import Method
from camml_jax.runs.options import DEFAULT, option
from camml_jax.runs.plan import Plan
from camml_jax.runs.problem import Data
from camml_jax.runs.supervised import Supervised, example_shape

with epy.lazy_imports():  # so that `--help` and bad flags are answered at once
    from camml_jax import nn, tasks
    from camml_jax.data import cache, images
    from camml_jax.problems import baselines, smoothing
    from camml_jax.runs import recipes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Complete(WithBackbone, Supervised):
    """Predicts every pixel's colour from its coordinates, given a few pixels of the image.

    Attributes:
        backbone: `mlp`, or a function that returns a Flax module, as `nn.OwnBackbone` takes.
        data: A folder or an archive of images, `celeb_a`, `celeb_a:PATH` or `tfds:NAME`.
        shots: Support pixels.
        queries: Query pixels in training. Tests use the whole image.
        ordered: Take the support pixels in reading order, not at random.
        image_size: The side of the images, after resizing.
        smooth: Start as a Gaussian process through the support, and learn to correct it. Without
            this the network reads coordinates alone, as in the CAML paper.
        width: The width of the hidden layers.
        depth: Their number.
    """

    kind = "complete"

    data: str = data_option("A folder or zip of images, celeb_a, celeb_a:PATH, or tfds:NAME.")
    shots: int = option(10, "Support pixels.", 1, may_change="in a test")
    queries: int = option(
        1024, "Query pixels in training. Tests use them all.", 1, may_change="in a test"
    )
    ordered: bool = option(False, "Take the support in reading order.", may_change="in a test")
    image_size: int = option(32, "Side of the images, after resizing.", 2, 512)
    smooth: bool = option(
        False, "Start as a Gaussian process, and learn to correct it.", tuned=True
    )
    width: int = option(128, "Width of the hidden layers.", 1, 8192, needs=BUILT_IN)
    depth: int = option(5, "Hidden layers.", 1, 64, needs=BUILT_IN)

    def defaults(self, method: Method) -> dict[str, Any]:
        chosen: dict[str, Any] = {
            "steps": 2000,
            "meta_batch": 25,
            "eval_inner_steps": 5,
            "eval_tasks": 1000,
            "factors": 4,
            "inner_rate": 0.03,
            "inner_clip": 1.0,
            "multi_step_loss": False,
            "gap_layers": self.gap_layers("dense_[1-9].*kernel$"),
        }
        # A user's own backbone expects coordinates.
        if self.smooth is True or (self.smooth is DEFAULT and not self.has_own_backbone):
            chosen |= {
                "smooth": True,
                "validate_start": True,
                "inner_steps": 1,
                "eval_inner_steps": 1,
            }
        return chosen

    def read(self) -> Data:
        side, pixels = self.image_size, self.image_size**2
        if self.shots > pixels:
            raise ValueError(f"--shots={self.shots} is more than the {pixels} pixels of an image")
        episodes, digests = {}, {}
        for split, found in images.load_pictures(self.data, side).items():
            queries = self.queries if split == "train" else pixels
            episodes[split] = tasks.PixelEpisodes.of(
                found, len(found), side, self.shots, queries, self.ordered
            )
            digests[split] = {"": cache.digests(found)}
        shape = example_shape(next(iter(episodes.values())))
        untrained = {"Gaussian process": baselines.smooth_picture}
        return Data(episodes, shape, digests, self.data, baselines=untrained)

    def model(self, method: Method, shape: Any) -> Any:
        network = smoothing.Corrector if self.smooth else nn.Regressor
        return network(self.mlp(method, self.width, self.depth), *shape.targets.shape)

    def recipe(self, plan: Plan, shape: Any) -> recipes.Recipe:
        plan = plan.replace(chunk=recipes.chunk(plan) or 0)
        if not self.smooth:
            return super().recipe(plan, shape)
        (channels,) = self.target_shape(shape)
        inputs = f"float32[{smoothing.width(channels or 0)}]"
        return smoothing.from_places(super().recipe(plan, shape | {"inputs": inputs}))
