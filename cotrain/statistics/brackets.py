"""Quantiles of more values than fit in memory, by closing in on them.

A quantile lies between two values of the sorted data. The first rows suggest a generous bracket around all of them. A
pass over the data counts what falls below the bracket and makes a fine histogram of what falls inside, which leaves a
far narrower bracket for each. The counts are exact, so the error is bounded however the data is spread; a bad
suggestion costs only a further pass.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from cotrain.cache import Arrays
from cotrain.compiling import compiled

TOLERANCE = 5e-4  # the widest final bracket, as a share of the range from the first quantile to the last
_MARGIN = 2  # on each side of the first rows' range, in units of it
_FEWEST_BINS, _MOST_BINS = 128, 2**14  # the most are fine enough if the true range is 0.6 of the first rows' or more
_EMPTY_BIN = np.array([0, np.inf, -np.inf])  # the count, the smallest value and the largest
_LARGEST = np.finfo(np.float64).max


@dataclass(frozen=True)
class Counts:
    """What a pass has seen so far, or one portion of it. Counting changes the arrays in place."""

    rows: np.ndarray  # int64 []
    moments: np.ndarray  # float64 [4, C]: sum and sum of squares, both around the centre; min and max
    below: np.ndarray  # int64 [B]
    bins: np.ndarray  # float64 [B, bins, 3], as `_EMPTY_BIN`

    def add(self, other: "Counts") -> None:
        self.rows[...] += other.rows
        self.below[:] += other.below
        self.moments[:2] += other.moments[:2]
        self.bins[..., 0] += other.bins[..., 0]
        for own, theirs in ((self.moments[2:], other.moments[2:]), (self.bins.T[1:], other.bins.T[1:])):
            np.minimum(own[0], theirs[0], out=own[0])
            np.maximum(own[1], theirs[1], out=own[1])


class Brackets:
    """For C columns and T targets: the two neighbouring ranks of each quantile."""

    def __init__(self, first_rows: Iterable[np.ndarray], quantiles: Mapping[str, float], memory_bytes: float) -> None:
        """`first_rows` come column by column."""
        self._names, self._levels = np.array(list(quantiles)), np.array(list(quantiles.values()))
        self._memory_bytes = np.array(memory_bytes)
        levels = [self._levels[0], 0.5, self._levels[-1]]
        # Summing around the centre keeps the variance precise.
        low, self._centre, high = np.array([np.quantile(one, levels, method="nearest") for one in first_rows]).T.copy()
        with np.errstate(over="ignore"):
            ends = np.clip([low - _MARGIN * (high - low), high + _MARGIN * (high - low)], -_LARGEST, _LARGEST)
        self._low, self._high = ends[..., None].repeat(2 * len(quantiles), axis=2)  # each [C, T]
        self._start_pass(np.ones(self._low.shape, bool))

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """The inverse of `vars`."""
        brackets = cls.__new__(cls)
        vars(brackets).update(arrays)
        return brackets

    def no_counts(self) -> Counts:
        brackets = len(self._brackets)
        bins = np.clip(self._memory_bytes / (brackets * _EMPTY_BIN.nbytes), _FEWEST_BINS, _MOST_BINS)
        moments = np.tile([[0], [0], [np.inf], [-np.inf]], len(self._low))
        return Counts(np.array(0), moments, np.zeros(brackets, np.int64), np.tile(_EMPTY_BIN, (brackets, int(bins), 1)))

    def count(self, rows: np.ndarray, counts: Counts) -> None:
        """float64 [rows, C]."""
        counts.rows[...] += len(rows)
        rows = np.ascontiguousarray(rows)
        _add_moments(rows, self._centre, counts.moments)
        _add_counts(rows, self._brackets, counts.below, counts.bins)

    def narrow(self, counts: Counts) -> bool:
        """After a pass: whether the brackets are now narrow enough. If not, another pass must follow."""
        places = self._levels * (counts.rows - 1)
        ranks = np.stack([np.floor(places), np.ceil(places)], axis=1).reshape(-1)
        for (column, target), bracket in zip(self._open_targets, self._bracket_of.tolist(), strict=True):
            self._low[column, target], self._high[column, target] = self._around(ranks[target], column, bracket, counts)
        low, high = self._low / 2, self._high / 2  # a whole range could overflow
        least_range = self._interpolated(low, counts)[:, -1:] - self._interpolated(high, counts)[:, :1]
        too_wide = high - low > TOLERANCE * np.maximum(least_range, 0)
        if too_wide.any():
            self._start_pass(too_wide)
        return not too_wide.any()

    def summary(self, counts: Counts) -> dict[str, np.ndarray]:
        total, squares, smallest, largest = counts.moments
        shift = total / counts.rows
        std = np.sqrt(np.maximum(squares / counts.rows - shift**2, 0))
        middles = self._interpolated(self._low / 2 + self._high / 2, counts)
        quantiles = dict(zip(self._names.tolist(), middles.T, strict=True))
        return {"mean": self._centre + shift, "std": std, "min": smallest, "max": largest, **quantiles}

    def _start_pass(self, is_open: np.ndarray) -> None:
        """Count for the targets where bool [C, T] is true. Those with the same bracket share its histogram."""
        self._open_targets = np.argwhere(is_open)
        wanted = np.stack([self._open_targets[:, 0], self._low[is_open], self._high[is_open]], axis=1)
        self._brackets, bracket_of = np.unique(wanted, axis=0, return_inverse=True)  # [B, 3]: column, low, high
        self._bracket_of = bracket_of.reshape(-1)

    def _around(self, rank: float, column: int, bracket: int, counts: Counts) -> tuple[float, float]:
        """The bin that holds this rank; or, if the bracket missed it, all that lies on its side."""
        _, low, high = self._brackets[bracket]
        if rank < counts.below[bracket]:
            return counts.moments[2, column], low
        filled, smallest, largest = counts.bins[bracket].T
        holding = np.searchsorted(counts.below[bracket] + filled.cumsum(), rank, side="right")
        return (smallest[holding], largest[holding]) if holding < len(filled) else (high, counts.moments[3, column])

    def _interpolated(self, targets: np.ndarray, counts: Counts) -> np.ndarray:
        before, after = targets[:, ::2], targets[:, 1::2]
        return before + (after - before) * (self._levels * (counts.rows - 1) % 1)


@compiled(fastmath={"nnan"})
def _add_moments(rows: np.ndarray, centre: np.ndarray, moments: np.ndarray) -> None:
    total, squares = np.zeros(len(centre)), np.zeros(len(centre))  # apart, so that no small sum meets a huge one
    smallest, largest = moments[2], moments[3]
    for row in range(len(rows)):
        for column in range(len(centre)):
            value = rows[row, column]
            total[column] += value - centre[column]
            squares[column] += (value - centre[column]) ** 2
            smallest[column], largest[column] = min(smallest[column], value), max(largest[column], value)
    moments[0] += total
    moments[1] += squares


@compiled(fastmath={"nnan"})
def _add_counts(rows: np.ndarray, brackets: np.ndarray, below: np.ndarray, bins: np.ndarray) -> None:
    """The two ends of a bracket never share a bin, so that every pass narrows it."""
    count = bins.shape[1]
    for bracket in range(len(brackets)):
        column, low, high = np.uint64(brackets[bracket, 0]), brackets[bracket, 1], brackets[bracket, 2]
        half_width = high / 2 - low / 2  # the whole width could overflow
        histogram, under = bins[bracket], 0
        for row in range(len(rows)):
            value = rows[row, column]
            under += value < low
            if (low <= value) & (value <= high):
                share = (value / 2 - low / 2) / half_width if half_width else 1.0 * (value > low)
                at = np.uint64(min(int(share * count), count - 1))
                histogram[at, 0] += 1
                histogram[at, 1], histogram[at, 2] = min(histogram[at, 1], value), max(histogram[at, 2], value)
        below[bracket] += under
