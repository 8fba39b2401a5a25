"""Curvature-adaptive meta-learning in JAX, on a fused geometry library."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from camml_jax.runs.trained import Trained


def load(workdir: str | os.PathLike) -> "Trained":
    """Returns the learner that a binary trained in `workdir`, ready to adapt."""
    # Imported here, so that `camml_jax.geometry` needs only JAX.
    from camml_jax.runs import trained

    return trained.load(workdir)
