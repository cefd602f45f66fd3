"""Random-looking numbers and shuffles, of which any one item can be found without the others."""

from typing import TypeVar

import numpy as np

Bits = TypeVar("Bits", int, np.ndarray)  # a whole number, or uint64s

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15  # 2 ** 64 over the golden ratio
_ROUNDS = 6


def hash64(key: Bits, number: Bits) -> Bits:
    """A whole number below 2 ** 64 that looks random: the SplitMix64 finaliser of the two. Stores depend on it."""
    bits = (key + (number + 1) * _GOLDEN) & _MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
    return bits ^ bits >> 31


def permute_index(key: int, index: int, count: int) -> int:
    """Item `index` of the permutation of range(count) that `key` chooses.

    A Feistel network permutes the numbers of so many bits, and is applied again until the result is in range.
    """
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    low = (1 << half) - 1
    while True:
        left, right = index >> half, index & low
        for round_ in range(_ROUNDS):
            left, right = right, left ^ hash64(key, right * _ROUNDS + round_) & low
        if (index := left << half | right) < count:
            return index


def golden_fraction(numbers: np.ndarray | int) -> np.ndarray:
    """float64: spreads any run of whole numbers evenly over [0, 1). Wrapping keeps it exact however large they are."""
    wrapped = np.multiply(np.asarray(numbers).astype(np.uint64), np.uint64(_GOLDEN))
    return (wrapped >> np.uint64(11)) * 2.0**-53
