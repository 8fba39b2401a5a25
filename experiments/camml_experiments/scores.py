"""Statistics of per-task scores."""

import numpy as np
from scipy import special


def interval(scores: np.ndarray) -> tuple[float, float]:
    """Returns the mean over tasks and the half-width of its 95% interval, by Student's t."""
    error = scores.std(ddof=1) / np.sqrt(len(scores))
    return float(scores.mean()), float(special.stdtrit(len(scores) - 1, 0.975) * error)
