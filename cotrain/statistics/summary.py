"""Moments and quantiles of streams of rows: exact while they fit in memory, and within a set error beyond.

The rows come in portions, which other ranks may read. Every choice here follows from the rows and the portions alone,
so the result has the same bits on any number of ranks, and after any number of interruptions.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from cotrain.cache import Arrays, Draft, from_array, to_array
from cotrain.limits import MIB
from cotrain.parallel import spread
from cotrain.progress import tracked

if TYPE_CHECKING:  # compiled, which small datasets should not wait for
    from cotrain.statistics.brackets import Brackets, Counts

QUANTILES = {"q01": 0.01, "q10": 0.10, "q50": 0.50, "q90": 0.90, "q99": 0.99}

ColumnSummary = dict[str, np.ndarray]  # mean, std, min, max and the quantiles: each float64 [columns]
Chunks = Iterable[tuple[str, np.ndarray]]  # a stream's name, and more of its rows: finite float64 [rows, columns]
Remarks = set[tuple[int, ...]]  # whatever a reader wants to remember, such as the episodes that it left out
ReadPortion = Callable[[int, Remarks], Chunks]  # of one portion, by its number; it adds to the remarks

_HISTOGRAM_SHARE = 0.25  # of the memory bound
_SURELY_TOO_MUCH = 2  # a forecast of so many times the bound
_FAIR_SAMPLE = 1 / 8  # of the bound: enough rows to suggest brackets
_MOST_SAVED_BYTES = 64 * MIB


def summarize(
    read: ReadPortion, sizes: Sequence[int], memory_bytes: float, draft: Draft | None = None, title: str = "Statistics"
) -> tuple[dict[str, ColumnSummary], Remarks]:
    """Each stream's summary. One pass over the portions is enough, unless their start is unlike the rest.

    `sizes` say how much each portion holds, in any unit.
    """
    work = _Work(sizes, memory_bytes)
    if draft and len(sizes) > 1 and (saved := draft.read()):
        work.restore(saved)
    while True:
        for _ in tracked(work.go_through_portions(read), title, len(sizes) - work.done):
            if draft and work.done < len(sizes) and work.is_small:
                draft.update(work.saved)
        if work.end_pass():
            break
        if draft and len(sizes) > 1:
            draft.update(work.saved)
    for summary in work.summaries.values():
        # The normaliser tests for constants by exact equality, which rounding in a sum would defeat.
        constant = summary["min"] == summary["max"]
        summary["mean"] = np.where(constant, summary["min"], summary["mean"])
        summary["std"] = np.where(constant, 0, summary["std"])
    return work.summaries, work.remarks


class _Work:
    """Rows are held while they fit. Whenever they do not, the largest stream is counted into brackets from then on."""

    def __init__(self, sizes: Sequence[int], memory_bytes: float) -> None:
        self._sizes, self._memory_bytes = sizes, memory_bytes
        self._held: dict[str, list[np.ndarray]] = defaultdict(list)
        self._held_bytes: Counter[str] = Counter()
        self._searches: dict[str, Brackets] = {}
        self._counts: dict[str, Counts] = {}
        self.done = 0  # portions of this pass
        self.summaries: dict[str, ColumnSummary] = {}
        self.remarks: Remarks = set()

    @property
    def is_small(self) -> bool:
        """Saving it makes copies of the held rows, which must not break the memory bound."""
        return self._held_bytes.total() <= _MOST_SAVED_BYTES

    def go_through_portions(self, read: ReadPortion) -> Iterable[None]:
        """It yields after each."""
        while self.done < len(self._sizes):
            if not self._may_spread():
                self._take(read(self.done, self.remarks))
                self._end_portion()
                yield
                continue
            counted = set(self._searches)
            job = partial(_counted, read, dict(self._searches), set(self.summaries))
            with closing(spread(job, range(self.done, len(self._sizes)))) as results:
                for counts, chunks, remarks in results:
                    for name, own in counts.items():
                        self._counts[name].add(own)
                    self._take(chunks)
                    self.remarks |= remarks
                    self._end_portion()
                    yield
                    if counted != set(self._searches) or not self._may_spread():
                        break

    def end_pass(self) -> bool:
        """Whether it was the last."""
        self.summaries |= {name: _exact(chunks) for name, chunks in self._held.items()}
        self._held.clear()
        self._held_bytes.clear()
        self.done = 0
        for name in list(self._searches):
            counts = self._counts.pop(name)
            if self._searches[name].narrow(counts):
                self.summaries[name] = self._searches.pop(name).summary(counts)
            else:
                del counts  # before the next are made
                self._counts[name] = self._searches[name].no_counts()
        return not self._searches

    def saved(self) -> Arrays:
        held = {
            name: {"rows": np.concatenate(chunks), "ends": np.cumsum([len(one) for one in chunks])}
            for name, chunks in self._held.items()
        }
        groups: dict[str, Mapping[str, Arrays]] = {
            "held": held,
            "brackets": {name: vars(one) for name, one in self._searches.items()},
            "counts": {name: vars(one) for name, one in self._counts.items()},
            "summaries": self.summaries,
        }
        arrays = {
            f"{group}.{name}.{key}": array
            for group, streams in groups.items()
            for name, own in streams.items()
            for key, array in own.items()
        }
        return arrays | {"progress": to_array({"done": self.done, "remarks": sorted(self.remarks)})}

    def restore(self, saved: Arrays) -> None:
        progress = from_array(saved.pop("progress"))
        self.done, self.remarks = progress["done"], set(map(tuple, progress["remarks"]))
        groups: dict[str, dict[str, Arrays]] = defaultdict(lambda: defaultdict(dict))
        for path, array in saved.items():
            group, name, key = path.split(".")
            groups[group][name][key] = array
        self.summaries = dict(groups["summaries"])
        for name, own in groups["held"].items():
            self._held[name], self._held_bytes[name] = np.split(own["rows"], own["ends"][:-1]), own["rows"].nbytes
        for name, own in groups["brackets"].items():
            from cotrain.statistics.brackets import Brackets, Counts

            self._searches[name], self._counts[name] = Brackets.from_arrays(own), Counts(**groups["counts"][name])

    def _take(self, chunks: Chunks) -> None:
        for name, rows in chunks:
            if name in self._searches:
                self._searches[name].count(rows, self._counts[name])
            elif rows.size and name not in self.summaries:
                self._held[name].append(rows)
                self._held_bytes[name] += rows.nbytes
                if self._held_bytes.total() > self._memory_bytes:
                    self._bracket_the_largest()

    def _end_portion(self) -> None:
        """Streams that cannot fit are given up early, so that other ranks can count them."""
        self.done += 1
        while self._will_overflow() and (
            self._searches or self._held_bytes.total() > _FAIR_SAMPLE * self._memory_bytes
        ):
            self._bracket_the_largest()

    def _will_overflow(self) -> bool:
        share_read = sum(self._sizes[: self.done]) / max(sum(self._sizes), 1)
        return self._held_bytes.total() > _SURELY_TOO_MUCH * self._memory_bytes * share_read

    def _may_spread(self) -> bool:
        """Another rank sends a portion's held rows all at once, so they must be known to be few."""
        is_forecast = bool(self._held or self._searches)
        return len(self._sizes) > 1 and is_forecast and not self._will_overflow()

    def _bracket_the_largest(self) -> None:
        from cotrain.statistics.brackets import Brackets

        name = max(sorted(self._held_bytes), key=self._held_bytes.__getitem__)
        chunks = self._held.pop(name)
        del self._held_bytes[name]
        self._searches[name] = Brackets(_columns(chunks), QUANTILES, _HISTOGRAM_SHARE * self._memory_bytes)
        self._counts[name] = self._searches[name].no_counts()
        self._take((name, rows) for rows in chunks)


def _counted(
    read: ReadPortion, searches: Mapping[str, "Brackets"], finished: set[str], portion: int
) -> tuple[dict[str, "Counts"], Chunks, Remarks]:
    """One portion's counts, and its rows of the streams that are still held."""
    counts = {name: brackets.no_counts() for name, brackets in searches.items()}
    chunks: list[tuple[str, np.ndarray]] = []
    remarks: Remarks = set()
    for name, rows in read(portion, remarks):
        if name in searches:
            searches[name].count(rows, counts[name])
        elif name not in finished:
            chunks.append((name, rows))
    return counts, chunks, remarks


def _columns(chunks: list[np.ndarray]) -> Iterable[np.ndarray]:
    return (np.concatenate([rows[:, at] for rows in chunks]) for at in range(chunks[0].shape[1]))


def _exact(chunks: list[np.ndarray]) -> ColumnSummary:
    levels = list(QUANTILES.values())
    with np.errstate(over="ignore", invalid="ignore"):  # the normaliser refuses what is not finite
        rows = [[one.mean(), one.std(), one.min(), one.max(), *np.quantile(one, levels)] for one in _columns(chunks)]
    return dict(zip(["mean", "std", "min", "max", *QUANTILES], np.array(rows).T, strict=True))
