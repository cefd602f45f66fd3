"""Moments and quantiles of streams of rows: exact while they fit in memory, and within a set error beyond."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from cotrain.statistics.brackets import Brackets

QUANTILES = {"q01": 0.01, "q10": 0.10, "q50": 0.50, "q90": 0.90, "q99": 0.99}

Summary = dict[str, np.ndarray]  # mean, std, min, max and the quantiles: each float64 [columns]
Chunks = Iterable[tuple[str, np.ndarray]]  # a stream's name, and more of its rows: finite float64 [rows, columns]

_HISTOGRAM_SHARE = 0.25  # of the memory bound


def summarize(read: Callable[[], Chunks], memory_bytes: float) -> dict[str, Summary]:
    """Each stream's summary. `read` starts a pass over the data. One is enough, unless its start is unlike the rest."""
    summaries, searches = _first_pass(read(), memory_bytes)
    while searches:
        for name in list(searches):
            if searches[name].narrow():
                summaries[name] = searches.pop(name).summary()
        for name, rows in read() if searches else ():
            if name in searches:
                searches[name].count(rows)
    for summary in summaries.values():
        # The normaliser tests for constants by exact equality, which rounding in a sum would defeat.
        constant = summary["min"] == summary["max"]
        summary["mean"] = np.where(constant, summary["min"], summary["mean"])
        summary["std"] = np.where(constant, 0, summary["std"])
    return summaries


def _first_pass(chunks: Chunks, memory_bytes: float) -> tuple[dict[str, Summary], dict[str, "Brackets"]]:
    """Rows are held while they fit. Whenever they do not, the largest stream is counted into brackets from then on."""
    held: dict[str, list[np.ndarray]] = defaultdict(list)
    held_bytes: Counter[str] = Counter()
    searches: dict[str, Brackets] = {}
    for name, rows in chunks:
        if name in searches:
            searches[name].count(rows)
        elif rows.size:
            held[name].append(rows)
            held_bytes[name] += rows.nbytes
            if held_bytes.total() > memory_bytes:
                [(largest, _)] = held_bytes.most_common(1)
                del held_bytes[largest]
                searches[largest] = _bracketed(held.pop(largest), memory_bytes)
    return {name: _exact(chunks) for name, chunks in held.items()}, searches


def _bracketed(chunks: list[np.ndarray], memory_bytes: float) -> "Brackets":
    from cotrain.statistics.brackets import Brackets  # compiled, which small datasets should not wait for

    brackets = Brackets(_columns(chunks), QUANTILES, _HISTOGRAM_SHARE * memory_bytes)
    for rows in chunks:
        brackets.count(rows)
    return brackets


def _columns(chunks: list[np.ndarray]) -> Iterable[np.ndarray]:
    return (np.concatenate([rows[:, at] for rows in chunks]) for at in range(chunks[0].shape[1]))


def _exact(chunks: list[np.ndarray]) -> Summary:
    levels = list(QUANTILES.values())
    with np.errstate(over="ignore", invalid="ignore"):  # the normaliser refuses what is not finite
        rows = [[one.mean(), one.std(), one.min(), one.max(), *np.quantile(one, levels)] for one in _columns(chunks)]
    return dict(zip(["mean", "std", "min", "max", *QUANTILES], np.array(rows).T, strict=True))
