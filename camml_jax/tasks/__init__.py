"""Sources of few-shot tasks."""

from camml_jax.tasks.classes import ClassSampler
from camml_jax.tasks.episodes import Episodes, Examples, Padded
from camml_jax.tasks.images import ImageBatches, ImageEpisodes, PixelEpisodes
from camml_jax.tasks.lists import TaskList, pad
from camml_jax.tasks.sinusoids import Sinusoids

__all__ = [
    "ClassSampler",
    "Episodes",
    "Examples",
    "ImageBatches",
    "ImageEpisodes",
    "Padded",
    "PixelEpisodes",
    "Sinusoids",
    "TaskList",
    "pad",
]
