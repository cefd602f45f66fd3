"""Each dataset's share of the samples, and the interleaving that meets those shares exactly."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from cotrain.sampling.shuffling import hash64

Schedule = Mapping[int, float]  # a weight by position: linear between the positions given, and level outside

_STEPS_IN_RAMPS = 1024  # of level shares, that together stand for the schedules' ramps
_ENDLESS = 2**62  # positions in the last interval
_BLOCK = 12  # simple ratios of weights are met exactly in so many samples


def knots(schedules: Sequence[Schedule]) -> list[int]:
    """The positions at which a weight's slope may change, rising from 0."""
    return sorted({0, *(position for schedule in schedules for position in schedule)})


def weights_at(schedules: Sequence[Schedule], positions: Sequence[float] | np.ndarray) -> np.ndarray:
    """float64 [positions, datasets]."""
    points = (np.array(sorted(schedule.items()), np.float64).T for schedule in schedules)
    return np.stack([np.interp(positions, *pair) for pair in points], axis=1)


def shares_at(schedules: Sequence[Schedule], positions: Sequence[float] | np.ndarray) -> np.ndarray:
    """float64 [positions, datasets], each row summing to 1."""
    weights = weights_at(schedules, positions)
    weights /= weights.max()  # or huge ones would overflow as they are added
    return weights / weights.sum(axis=1, keepdims=True)


class Interleaving:
    """Deals the positions from `first` on to datasets, so that each one's count is known anywhere without a replay.

    The positions are cut into intervals of level shares, in each of which a dataset gets a whole number of samples.
    Within an interval the datasets are the leaves of a binary tree, and each fork sends its left side that side's due.
    """

    def __init__(self, schedules: Sequence[Schedule], first: int, key: int) -> None:
        self._key, self._datasets, self._firsts = key, len(schedules), _intervals(schedules, first)
        lengths = np.append(np.diff(self._firsts), _ENDLESS)
        totals = shares_at(schedules, self._firsts + (lengths - 1) / 2).cumsum(axis=1)
        # Rounded up or down at random, or a share of less than one sample an interval would never be met.
        rounding = np.array([hash64(key, -1 - first) >> 40 for first in self._firsts]) / 2**24
        edges = (totals / totals[:, -1:] * lengths[:, None] + rounding[:, None]).astype(np.int64)
        # int64 [intervals, datasets + 1]: the samples of an interval that go to the datasets before each.
        self._edges = np.pad(np.minimum(edges, lengths[:, None]), ((0, 0), (1, 0)))
        counts = np.diff(self._edges)
        self._before = counts.cumsum(axis=0) - counts

    def __getitem__(self, position: int) -> tuple[int, int]:
        """A position's dataset, and how many earlier positions went to it."""
        interval = bisect_right(self._firsts, position) - 1
        low, high, count = 0, self._datasets, position - self._firsts[interval]
        while high - low > 1:
            middle, left = (low + high) // 2, self._sent_left(interval, low, high, count)
            if self._sent_left(interval, low, high, count + 1) > left:
                high, count = middle, left
            else:
                low, count = middle, count - left
        return low, self._before.item(interval, low) + count

    def counts(self, position: int) -> list[int]:
        """For each dataset, how many positions before this one went to it."""
        interval = bisect_right(self._firsts, position) - 1

        def split(low: int, high: int, count: int) -> list[int]:
            if high - low == 1:
                return [self._before.item(interval, low) + count]
            middle, left = (low + high) // 2, self._sent_left(interval, low, high, count)
            return split(low, middle, left) + split(middle, high, count - left)

        return split(0, self._datasets, position - self._firsts[interval])

    def _sent_left(self, interval: int, low: int, high: int, count: int) -> int:
        """How many of the first `count` samples of the datasets from `low` to `high` go to the first half of them."""
        middle, base = (low + high) // 2, self._edges.item(interval, low)
        left, both = self._edges.item(interval, middle) - base, self._edges.item(interval, high) - base
        if count >= both:
            return left
        key = hash64(hash64(self._key, interval), middle)
        head_start = key * both >> 64  # or a small share would get nothing in a short phase
        start = count - count % _BLOCK
        size = min(_BLOCK, both - start)
        before, after = (start * left + head_start) // both, ((start + size) * left + head_start) // both
        shift = hash64(key, start) % size  # or equal shares would tie each rank to one dataset
        return before + ((count - start) * (after - before) + shift) // size


def _intervals(schedules: Sequence[Schedule], first: int) -> list[int]:
    """The first position of each interval of level shares."""
    corners = [first, *(position for position in knots(schedules) if position > first)]
    steps = max(1, _STEPS_IN_RAMPS // len(corners))
    ramps = pairwise(corners)
    return sorted(
        {*corners, *(start + (stop - start) * step // steps for start, stop in ramps for step in range(steps))}
    )
