"""Deal visits to datasets by their shares, so that the count for each is known at any point without a replay.

The datasets are the leaves of a binary tree. Each fork passes to its left side that side's due share of the visits that
reach it, rounded down, so a dataset is never further from its due than the tree is deep.
"""

from bisect import bisect_right
from itertools import pairwise

import numpy as np

from cotrain.sampling.shares import Shares
from cotrain.sampling.shuffling import scrambled

_WHOLE = 2**40  # the parts of a visit that dues are counted in; whole numbers keep the counts exact
_PIECES = 64  # of level shares, that stand for each ramp of a schedule
_BLOCK = 16


class Dealer:
    def __init__(self, shares: Shares, key: int, *, windows_per_visit: int, visits_before_start: int) -> None:
        """Visit `visits_before_start` begins at position 0."""
        ramps = [np.linspace(start, stop, _PIECES + 1) for start, stop in pairwise(shares.positions)]
        begins = np.concatenate([[0], *ramps]) / windows_per_visit
        edges = sorted({0, *(visits_before_start + round(begin) for begin in begins)})
        edges.append(edges[-1] + 2**64)
        dues = [np.zeros(shares.weights.shape[1], object)]
        for start, stop in pairwise(edges):
            middle = ((start + stop) / 2 - visits_before_start) * windows_per_visit
            dues.append(dues[-1] + np.ceil(shares.at(middle) * _WHOLE).astype(np.int64).astype(object) * (stop - start))
        # Row d: what the datasets below d are due together at each edge.
        self._dues = [[0] * len(edges), *np.cumsum(dues, axis=1).T.tolist()]
        self._key, self._datasets = key, shares.weights.shape[1]
        self._forks: dict[int, tuple[list[int], list[int], int]] = {}

    def dataset(self, visit: int) -> int:
        block, within = divmod(visit, _BLOCK)
        count = block * _BLOCK + (within + self._rotation(block)) % _BLOCK
        low, high = 0, self._datasets
        while high - low > 1:
            left, middle = self._to_the_left(low, high, count), (low + high) // 2
            if self._to_the_left(low, high, count + 1) > left:
                high, count = middle, left
            else:
                low, count = middle, count - left
        return low

    def count(self, dataset: int, visits: int) -> int:
        """How many of the first so many visits go to a dataset."""
        block, within = divmod(visits, _BLOCK)
        first, rotation = block * _BLOCK, self._rotation(block)
        stop = first + rotation + within
        count = self._count(dataset, first) + self._count(dataset, min(stop, first + _BLOCK))
        count -= self._count(dataset, first + rotation)
        if stop > first + _BLOCK:
            count += self._count(dataset, stop - _BLOCK) - self._count(dataset, first)
        return count

    def _rotation(self, block: int) -> int:
        """Each block of visits is rotated, or equal shares would tie each lane, and so each rank, to one dataset."""
        return scrambled(self._key, 2 * block) % _BLOCK

    def _count(self, dataset: int, count: int) -> int:
        """As `count`, before the rotation."""
        low, high = 0, self._datasets
        while high - low > 1:
            left, middle = self._to_the_left(low, high, count), (low + high) // 2
            low, high, count = (low, middle, left) if dataset < middle else (middle, high, count - left)
        return count

    def _to_the_left(self, low: int, high: int, count: int) -> int:
        """How many of the first `count` visits to the datasets from `low` to `high` go to the first half of them."""
        if (middle := (low + high) // 2) not in self._forks:
            both, left = (
                [a - b for a, b in zip(self._dues[end], self._dues[low], strict=True)] for end in (high, middle)
            )
            self._forks[middle] = both, left, scrambled(self._key, 2 * middle + 1) % _WHOLE
        both, left, head_start = self._forks[middle]
        edge = bisect_right(both, count * _WHOLE) - 1
        if edge == len(both) - 1:  # their weights have fallen to zero, and rounding left them a visit more
            edge = max(0, bisect_right(both, both[-1] - 1) - 1)
        slope = left[edge + 1] - left[edge], both[edge + 1] - both[edge]
        return (left[edge] + (count * _WHOLE - both[edge]) * slope[0] // (slope[1] or 1) + head_start) // _WHOLE
