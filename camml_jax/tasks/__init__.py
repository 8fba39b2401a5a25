"""Sources of few-shot tasks."""

from camml_jax.tasks.classes import ClassSampler
from camml_jax.tasks.episodes import Episodes, Examples
from camml_jax.tasks.images import ImageBatches, ImageEpisodes, PixelEpisodes
from camml_jax.tasks.sinusoids import Sinusoids

__all__ = [
    "ClassSampler",
    "Episodes",
    "Examples",
    "ImageBatches",
    "ImageEpisodes",
    "PixelEpisodes",
    "Sinusoids",
]
