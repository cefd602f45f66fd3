"""The golden-ratio sequence, which spreads any run of whole numbers evenly over [0, 1)."""

import numpy as np

_STEP = np.uint64(0x9E3779B97F4A7C15)  # 2 ** 64 over the golden ratio


def golden_fraction(numbers: np.ndarray | int) -> np.ndarray:
    """float64 in [0, 1). Wrapping 64-bit arithmetic keeps it exact however large the numbers are."""
    wrapped = np.multiply(np.asarray(numbers).astype(np.uint64), _STEP)
    return (wrapped >> np.uint64(11)) * 2.0**-53
