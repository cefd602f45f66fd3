"""Quantiles of more values than fit in memory, by closing in on them.

A quantile lies between two values of the sorted data. The first rows suggest a generous bracket around all of them. A
pass over the data counts what falls below the bracket and makes a fine histogram of what falls inside, which leaves a
far narrower bracket for each. The counts are exact, so the error is bounded however the data is spread; a bad
suggestion costs only a further pass.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from cotrain.compiling import compiled

TOLERANCE = 5e-4  # the widest final bracket, as a share of the range from the first quantile to the last
_MARGIN = 2  # on each side of the first rows' range, in units of it
_FEWEST_BINS, _MOST_BINS = 128, 2**14  # the most are fine enough if the true range is 0.6 of the first rows' or more
_EMPTY_BIN = np.array([0, np.inf, -np.inf])  # the count, the smallest value and the largest
_LARGEST = np.finfo(np.float64).max


class Brackets:
    """For C columns and T targets: the two neighbouring ranks of each quantile."""

    def __init__(self, first_rows: Iterable[np.ndarray], quantiles: Mapping[str, float], memory_bytes: float) -> None:
        """`first_rows` come column by column."""
        self._names, self._levels = list(quantiles), np.array(list(quantiles.values()))
        self._memory_bytes = memory_bytes
        levels = [self._levels[0], 0.5, self._levels[-1]]
        # Summing around the centre keeps the variance precise.
        low, self._centre, high = np.array([np.quantile(one, levels, method="nearest") for one in first_rows]).T.copy()
        with np.errstate(over="ignore"):
            ends = np.clip([low - _MARGIN * (high - low), high + _MARGIN * (high - low)], -_LARGEST, _LARGEST)
        self._low, self._high = ends[..., None].repeat(2 * len(quantiles), axis=2)  # each [C, T]
        self._start_pass(np.ones(self._low.shape, bool))

    def count(self, rows: np.ndarray) -> None:
        """float64 [rows, C]."""
        self._rows += len(rows)
        rows = np.ascontiguousarray(rows)
        _add_moments(rows, self._centre, self._moments)
        _add_counts(rows, self._brackets, self._below, self._bins)

    def narrow(self) -> bool:
        """After a pass: whether the brackets are now narrow enough. If not, another pass must follow."""
        places = self._levels * (self._rows - 1)
        ranks = np.stack([np.floor(places), np.ceil(places)], axis=1).reshape(-1)
        for (column, target), bracket in zip(self._open_targets, self._bracket_of, strict=True):
            self._low[column, target], self._high[column, target] = self._around(ranks[target], column, bracket)
        low, high = self._low / 2, self._high / 2  # a whole range could overflow
        least_range = self._interpolated(low)[:, -1:] - self._interpolated(high)[:, :1]
        too_wide = high - low > TOLERANCE * np.maximum(least_range, 0)
        if too_wide.any():
            self._start_pass(too_wide)
        return not too_wide.any()

    def summary(self) -> dict[str, np.ndarray]:
        total, squares, smallest, largest = self._moments
        shift = total / self._rows
        std = np.sqrt(np.maximum(squares / self._rows - shift**2, 0))
        quantiles = dict(zip(self._names, self._interpolated(self._low / 2 + self._high / 2).T, strict=True))
        return {"mean": self._centre + shift, "std": std, "min": smallest, "max": largest, **quantiles}

    def _start_pass(self, is_open: np.ndarray) -> None:
        """Count for the targets where bool [C, T] is true. Those with the same bracket share its histogram."""
        self._open_targets = np.argwhere(is_open)
        wanted = np.stack([self._open_targets[:, 0], self._low[is_open], self._high[is_open]], axis=1)
        self._brackets, bracket_of = np.unique(wanted, axis=0, return_inverse=True)  # [B, 3]: column, low, high
        self._bracket_of = bracket_of.reshape(-1).tolist()
        bins = np.clip(self._memory_bytes / (len(self._brackets) * _EMPTY_BIN.nbytes), _FEWEST_BINS, _MOST_BINS)
        self._bins = np.tile(_EMPTY_BIN, (len(self._brackets), int(bins), 1))
        self._below = np.zeros(len(self._brackets), np.int64)
        self._rows = 0
        self._moments = np.tile([[0], [0], [np.inf], [-np.inf]], len(self._low))  # sum, sum of squares, min, max

    def _around(self, rank: float, column: int, bracket: int) -> tuple[float, float]:
        """The bin that holds this rank; or, if the bracket missed it, all that lies on its side."""
        _, low, high = self._brackets[bracket]
        if rank < self._below[bracket]:
            return self._moments[2, column], low
        counts, smallest, largest = self._bins[bracket].T
        holding = np.searchsorted(self._below[bracket] + counts.cumsum(), rank, side="right")
        return (smallest[holding], largest[holding]) if holding < len(counts) else (high, self._moments[3, column])

    def _interpolated(self, targets: np.ndarray) -> np.ndarray:
        before, after = targets[:, ::2], targets[:, 1::2]
        return before + (after - before) * (self._levels * (self._rows - 1) % 1)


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
