"""Our meta-steps on random data, compiled as the binaries compile them."""

import jax
import numpy as np
from jax import lax

from benchmarks import timing
from camml_experiments import runtime
from camml_jax.runs import trained
from camml_jax.runs.settings import ClassificationSettings
from camml_jax.tasks import ClassSampler, ImageEpisodes, PixelEpisodes, Sinusoids


def like_pytorch(**changes):
    """The papers' classifier, with the loss on the final step only."""
    settings = {"head": "per_class", "transductive": True, "inner_steps": 5, "meta_batch": 1}
    return ClassificationSettings(**settings | changes)


def episodes(settings, shape):
    if settings.kind == "sinusoid":
        return Sinusoids(settings.shots, settings.queries)
    side = settings.image_size if settings.kind == "complete" else shape[0]
    images = np.random.default_rng(0).integers(256, size=(1600, side, side, 3), dtype=np.uint8)
    if settings.kind == "complete":
        return PixelEpisodes.of(images, len(images), side, settings.shots, settings.queries)
    sizes = {"ways": settings.ways, "shots": settings.shots, "queries": settings.queries}
    return ImageEpisodes.of(
        images, ClassSampler.create(np.arange(1600) % 50, range(50), "train", **sizes)
    )


class Step:
    """Runs `repeats` updates a call, sampling included."""

    def __init__(self, settings, shape, repeats=1, source=None):
        recipe, self.repeats = trained.build(settings, shape), repeats
        self.source = source or episodes(settings, shape)
        self.keys = jax.random.split(jax.random.key(0), repeats * settings.meta_batch)

        def updates(state, source, staged):
            staged = jax.tree.map(lambda x: x.reshape(repeats, -1, *x.shape[1:]), staged)
            return lax.scan(
                lambda s, own: recipe.learner.meta_step(s, jax.vmap(source.draw)(own)),
                state,
                staged,
            )

        self.state = jax.jit(recipe.init)(self.keys[0])
        self.run, self.compile_seconds = runtime.compiled(
            updates, self.state, self.source, self.source.stage(self.keys)
        )

    def __call__(self):
        return self.run(self.state, self.source, self.source.stage(self.keys))

    def seconds(self, budget=2.0):
        return timing.seconds(self, budget=budget) / self.repeats
