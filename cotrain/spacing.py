"""Choose a few of many to look at."""

import numpy as np


def evenly(count: int, most: int) -> np.ndarray:
    """int64: up to `most` indices below `count`, from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)
