"""95% intervals for scores on test tasks, from one seed or several."""

import numpy as np
from scipy import special


def interval(scores: np.ndarray) -> tuple[float, float]:
    """Returns the mean of scores `[tasks]` or `[seeds, tasks]`, and its interval's half-width."""
    return difference(scores, np.zeros(np.shape(scores)[-1]))


def difference(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """Returns the mean difference of two methods on the same tasks, and its interval's half-width.

    Each has scores `[tasks]` or `[seeds, tasks]`. Tasks are paired, and seeds are not. Their
    variances are summed, with Welch and Satterthwaite's degrees of freedom for Student's t.
    """
    first, second = np.atleast_2d(first, second)
    by_task = first.mean(0) - second.mean(0)
    samples = [means for means in (by_task, first.mean(1), second.mean(1)) if len(means) > 1]
    sizes = np.array([len(means) for means in samples])
    variances = np.array([means.var(ddof=1) for means in samples]) / sizes
    if not variances.any():
        return float(by_task.mean()), 0.0
    freedom = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum()
    return float(by_task.mean()), float(special.stdtrit(freedom, 0.975) * np.sqrt(variances.sum()))
