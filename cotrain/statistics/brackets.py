"""Quantiles of more values than fit in memory, by closing in on them.

A quantile lies between two values of the sorted data. A sample suggests a narrow bracket around each. A pass over the
data counts what falls below the bracket and makes a histogram of what falls inside, which leaves a far narrower one.
The counts are exact, so the error is bounded however the data is spread and however bad the sample was.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from cotrain.compiling import compiled

TOLERANCE = 5e-4  # the widest final bracket, as a share of the range from the first quantile to the last
_BINS = 128
_BLOCK = 64


class Brackets:
    """For C columns and T targets: the two neighbouring ranks of each quantile."""

    def __init__(self, sample_columns: Iterable[np.ndarray], quantiles: Mapping[str, float]) -> None:
        self._names, self._levels = list(quantiles), np.array(list(quantiles.values()))
        guesses = []
        for column in sample_columns:
            margin = 6 * np.sqrt(self._levels * (1 - self._levels) / len(column))
            edges = np.clip([self._levels - margin, self._levels + margin], 0, 1)
            guesses.append(np.quantile(column, edges, method="nearest").repeat(2, axis=1))
        self._low, self._high = np.array(guesses).transpose(1, 0, 2).copy()  # each [C, T]
        self._centre = np.median(self._low, axis=1)  # summing around it keeps the variance precise
        self._reset()

    def count(self, rows: np.ndarray) -> None:
        self._rows += len(rows)
        columns = np.ascontiguousarray(rows.T)
        _add_moments(columns, self._centre, self._moments)
        _add_counts(columns, self._low, self._high, self._below, self._bins, self._smallest, self._largest)

    def narrow(self) -> bool:
        """After a pass: whether the brackets are now narrow enough. If not, another pass must follow."""
        places = self._levels * (self._rows - 1)
        ranks = np.stack([np.floor(places), np.ceil(places)], axis=1).reshape(-1) - self._below
        totals = self._bins.cumsum(axis=2)
        holding = np.minimum((totals <= ranks[..., None]).sum(axis=2, keepdims=True), _BINS - 1)
        low, high = (np.take_along_axis(ends, holding, axis=2)[..., 0] for ends in (self._smallest, self._largest))
        # A target that the sample put wrongly lies between its bracket and the column's minimum or maximum.
        under, over = ranks < 0, ranks >= totals[..., -1]
        minimum, maximum = self._moments[:, 2:3], self._moments[:, 3:4]
        self._low, self._high = (
            np.select([under, over], [minimum, self._high], low),
            np.select([under, over], [self._low, maximum], high),
        )
        least_range = self._interpolated(self._low)[:, -1:] - self._interpolated(self._high)[:, :1]
        if (self._high - self._low <= TOLERANCE * np.maximum(least_range, 0)).all():
            return True
        self._reset()
        return False

    def summary(self) -> dict[str, np.ndarray]:
        total, squares, smallest, largest = self._moments.T
        shift = total / self._rows
        std = np.sqrt(np.maximum(squares / self._rows - shift**2, 0))
        quantiles = dict(zip(self._names, self._interpolated(self._low / 2 + self._high / 2).T, strict=True))
        return {"mean": self._centre + shift, "std": std, "min": smallest, "max": largest, **quantiles}

    def _interpolated(self, targets: np.ndarray) -> np.ndarray:
        before, after = targets[:, ::2], targets[:, 1::2]
        return before + (after - before) * (self._levels * (self._rows - 1) % 1)

    def _reset(self) -> None:
        self._rows = 0
        self._moments = np.tile([0, 0, np.inf, -np.inf], (len(self._low), 1))  # sum, sum of squares, min, max
        self._below = np.zeros(self._low.shape, np.int64)
        self._bins = np.zeros((*self._low.shape, _BINS), np.int64)
        self._smallest, self._largest = np.full(self._bins.shape, np.inf), np.full(self._bins.shape, -np.inf)


@compiled(fastmath={"reassoc", "nnan"})
def _add_moments(columns: np.ndarray, centre: np.ndarray, moments: np.ndarray) -> None:
    for column in range(len(columns)):
        values, total, squares = columns[column], 0.0, 0.0
        smallest, largest = moments[column, 2], moments[column, 3]
        for value in values:
            total += value - centre[column]
            squares += (value - centre[column]) ** 2
            smallest, largest = min(smallest, value), max(largest, value)
        moments[column, 0] += total
        moments[column, 1] += squares
        moments[column, 2], moments[column, 3] = smallest, largest


@compiled(fastmath=False)
def _bin_of(value: float, low: float, high: float) -> int:
    """The two ends of a bracket never share a bin, so that every pass narrows it."""
    half_width = high / 2 - low / 2  # the whole width could overflow
    if half_width == 0:
        return 1 if value > low else 0
    return min(int((value / 2 - low / 2) / half_width * _BINS), _BINS - 1)


@compiled(fastmath=False)
def _add_counts(
    columns: np.ndarray,
    lows: np.ndarray,
    highs: np.ndarray,
    below: np.ndarray,
    bins: np.ndarray,
    smallest: np.ndarray,
    largest: np.ndarray,
) -> None:
    for column in range(len(columns)):
        for start in range(0, columns.shape[1], _BLOCK):
            block = columns[column, start : start + _BLOCK]
            low, high, under, not_over = np.nan, np.nan, 0, 0
            for target in range(lows.shape[1]):
                # A quantile's two targets mostly share their bracket, and then its counts.
                if low != lows[column, target] or high != highs[column, target]:
                    low, high, under, not_over = lows[column, target], highs[column, target], 0, 0
                    # These counts vectorise, and show that most blocks have nothing for the histogram.
                    for at in range(len(block)):
                        under += block[at] < low
                        not_over += block[at] <= high
                below[column, target] += under
                if not_over == under:
                    continue
                for value in block:
                    if low <= value <= high:
                        place = (column, target, _bin_of(value, low, high))
                        bins[place] += 1
                        smallest[place], largest[place] = min(smallest[place], value), max(largest[place], value)
