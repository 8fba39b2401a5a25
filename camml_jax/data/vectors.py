"""Row vectors on the host."""

import numpy as np


def unit(x: np.ndarray) -> np.ndarray:
    """Scales each row to length 1, and leaves a row of zeros alone."""
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)
