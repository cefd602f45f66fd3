"""Moments and quantiles of streams of rows: exact while they fit in memory, and within a set error beyond."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

QUANTILES = {"q01": 0.01, "q10": 0.10, "q50": 0.50, "q90": 0.90, "q99": 0.99}

Summary = dict[str, np.ndarray]  # mean, std, min, max and the quantiles: each float64 [columns]
Chunks = Iterable[tuple[str, np.ndarray]]  # a stream's name, and more of its rows: finite float64 [rows, columns]


class _Sample:
    """Each row of a stream with equal probability; at first, all of them."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self.chunks: list[np.ndarray] = []
        self.rate = 1.0
        self.nbytes = 0

    def add(self, rows: np.ndarray) -> None:
        self.chunks.append(rows if self.rate == 1 else self._thinned(rows, self.rate))
        self.nbytes += self.chunks[-1].nbytes

    def halve(self) -> None:
        self.rate /= 2
        for place, rows in enumerate(self.chunks[1:], start=1):
            self.chunks[place] = self._thinned(rows, 0.5)
        self.chunks[0] = self.chunks[0][::2].copy()  # never empty
        self.nbytes = sum(rows.nbytes for rows in self.chunks)

    def columns(self) -> Iterable[np.ndarray]:
        return (np.concatenate([rows[:, at] for rows in self.chunks]) for at in range(self.chunks[0].shape[1]))

    def _thinned(self, rows: np.ndarray, rate: float) -> np.ndarray:
        return rows[self._rng.random(len(rows)) < rate]


def summarize(read: Callable[[], Chunks], memory_bytes: float) -> dict[str, Summary]:
    """Each stream's summary. `read` starts a pass over the data: one if it fits, else mostly two."""
    samples: dict[str, _Sample] = defaultdict(_Sample)
    for name, rows in read():
        if rows.size:
            samples[name].add(rows)
            if sum(sample.nbytes for sample in samples.values()) > memory_bytes:
                max(samples.values(), key=lambda sample: sample.nbytes).halve()
    summaries = {name: _exact(sample) for name, sample in samples.items() if sample.rate == 1}
    if len(summaries) < len(samples):
        from cotrain.statistics.brackets import Brackets  # compiled, which small datasets should not wait for

        searches = {name: Brackets(sample.columns(), QUANTILES) for name, sample in samples.items() if sample.rate < 1}
        samples.clear()
        while searches:
            for name, rows in read():
                if name in searches and rows.size:
                    searches[name].count(rows)
            for name in list(searches):
                if searches[name].narrow():
                    summaries[name] = searches.pop(name).summary()
    for summary in summaries.values():
        # The normaliser tests for constants by exact equality, which rounding in a sum would defeat.
        constant = summary["min"] == summary["max"]
        summary["mean"] = np.where(constant, summary["min"], summary["mean"])
        summary["std"] = np.where(constant, 0, summary["std"])
    return summaries


def _exact(sample: _Sample) -> Summary:
    levels = list(QUANTILES.values())
    with np.errstate(over="ignore", invalid="ignore"):  # the normaliser refuses what is not finite
        rows = [[one.mean(), one.std(), one.min(), one.max(), *np.quantile(one, levels)] for one in sample.columns()]
    return dict(zip(["mean", "std", "min", "max", *QUANTILES], np.array(rows).T, strict=True))
