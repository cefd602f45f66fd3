"""From a position in the stream to a dataset and a window, in exact shares and shuffled passes."""

import copy
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Protocol, Self

import numpy as np

from cotrain.sampling.shuffle import hash64, permute_index
from cotrain.sampling.windows import WindowIndex

Schedule = Mapping[int, float]  # a weight by position: linear between the positions given, and level outside

_STEPS_IN_RAMPS = 1024  # of level shares, that together stand for the schedules' ramps
_ENDLESS = 2**62  # positions in the last interval
_BLOCK = 12  # simple ratios of weights are met exactly in so many samples

NO_POSITION = -1
_INTERLEAVE, _STAND_IN, _SAMPLE, _PASS, _GOAL = range(5)  # keep the seed's draws apart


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


class Dealer(Protocol):
    def __getitem__(self, position: int) -> tuple[int, int]: ...

    def counts(self, position: int) -> list[int]: ...


class Interleaving:
    """Deals the positions on to datasets, so that each one's count is known anywhere without a replay.

    The positions are cut into intervals of level shares, in each of which a dataset gets a whole number of samples.
    Within an interval the datasets are the leaves of a binary tree, and each fork sends its left side that side's due.
    """

    def __init__(self, firsts: list[int], weights: np.ndarray, key: int) -> None:
        """`firsts` are each interval's first position, rising, and `weights` float64 [intervals, datasets]."""
        self._key, self._datasets, self._firsts = key, weights.shape[1], firsts
        lengths, totals = np.append(np.diff(firsts), _ENDLESS).astype(np.int64), weights.cumsum(axis=1)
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


def level_shares(schedules: Sequence[Schedule], first: int, run: int = 1) -> tuple[list[int], np.ndarray]:
    """Intervals of whole runs of positions from `first`: where each begins, and its shares [intervals, datasets]."""
    corners = [first, *(position for position in knots(schedules) if position > first)]
    steps = max(1, _STEPS_IN_RAMPS // len(corners))
    ramps = pairwise(corners)
    positions = {*corners, *(start + (stop - start) * step // steps for start, stop in ramps for step in range(steps))}
    firsts = sorted({position + (first - position) % run for position in positions})
    return firsts, shares_at(schedules, firsts + (np.append(np.diff(firsts), _ENDLESS) - 1) / 2)


class SampleIndex(NamedTuple):
    """Which window a sample shows."""

    dataset: int
    episode: int  # as the dataset's index counts them; -1 for a filler
    start: int
    augmentation: int = 0  # which of the window's, in a run from stored latents
    position: int = NO_POSITION
    is_training: bool = False
    filler_blocks: int = 0  # as a filler has no window to take its shape from

    @classmethod
    def filler(cls, dataset: int, blocks: int) -> Self:
        return cls(dataset, -1, -1, filler_blocks=blocks)

    def generator(self, seed: int) -> np.random.Generator | None:
        """For a training sample's instruction, augmentation and transforms."""
        if not self.is_training:
            return None
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_SAMPLE, self.position)))

    def goal_draw(self, seed: int) -> float:
        """In [0, 1]: where in its range the goal frame lies."""
        return hash64(hash64(seed, _GOAL), self.position) / 2**64 if self.is_training else 1.0

    def stand_in(self, starts: WindowIndex, seed: int, attempt: int) -> Self:
        """For a bad window in training: another of these, the same in every run."""
        key = hash64(hash64(hash64(seed, _STAND_IN), self.position), attempt)
        return type(self)(self.dataset, *starts.window(key % starts.steps, key), self.position, is_training=True)


@dataclass(frozen=True)
class Phase:
    """From `position` on, the datasets have these weights, and go on from so many samples `taken` of each."""

    position: int
    weights: Sequence[Schedule]
    taken: Sequence[int]
    run: int = 0  # when batching by shape: so many positions in a row have one shape; 0 until the batch's size is known
    taken_by_blocks: Sequence[Sequence[int]] = ()  # likewise: each dataset's `taken`, by its windows' real blocks

    @classmethod
    def first(cls, weights: Sequence[Schedule]) -> Self:
        return cls(0, weights, [0] * len(weights))

    def stored(self) -> dict[str, object]:
        weights = [[list(point) for point in schedule.items()] for schedule in self.weights]
        shapes = {"run": self.run, "taken_by_blocks": list(map(list, self.taken_by_blocks))} if self.run else {}
        return {"position": self.position, "weights": weights, "taken": list(self.taken), **shapes}

    @classmethod
    def read(cls, stored: Mapping) -> Self:
        weights = [{int(position): float(weight) for position, weight in points} for points in stored["weights"]]
        taken, *by_blocks = (list(map(int, counts)) for counts in (stored["taken"], *stored.get("taken_by_blocks", ())))
        return cls(int(stored["position"]), weights, taken, int(stored.get("run", 0)), by_blocks)


class Sampler:
    """`sampler[position]` is a training sample's window. It reads no file, and replays nothing."""

    def __init__(self, starts: Sequence[WindowIndex], phases: Sequence[Phase], seed: int) -> None:
        """`starts` are for each dataset. The phases rise from position 0."""
        self._starts, self.phases, self._seed = starts, phases, seed
        self._latest: tuple[Phase, Dealer] | None = None

    def __getitem__(self, position: int) -> SampleIndex:
        phase, interleaving = self._phase_at(position)
        dataset, earlier = interleaving[position]
        return self._window(position, dataset, self._starts[dataset], phase.taken[dataset] + earlier, dataset)

    def taken(self, position: int) -> list[int]:
        """For each dataset, how many of the samples before a position are its own."""
        phase, interleaving = self._phase_at(position)
        return [before + since for before, since in zip(phase.taken, interleaving.counts(position), strict=True)]

    def reweighted(self, position: int, weights: Sequence[Schedule]) -> Self:
        """The same samples before `position`. From there on, each dataset goes on with its pass at the new weight."""
        return self._followed_by(Phase(position, weights, self.taken(position)))

    def for_batches(self, position: int, size: int) -> Self:
        """Fit to be taken from `position` on, `size` samples at a time by all ranks together."""
        return self

    def _followed_by(self, phase: Phase) -> Self:
        return self._with_phases([*(one for one in self.phases if one.position < phase.position), phase])

    def _with_phases(self, phases: Sequence[Phase]) -> Self:
        other = copy.copy(self)
        other.phases, other._latest = phases, None
        return other

    def _window(self, position: int, dataset: int, starts: WindowIndex, nth: int, stream: int) -> SampleIndex:
        """The nth of endless passes over `starts`. `stream` keeps their shuffles apart from others'."""
        passes, within = divmod(nth, starts.steps)
        key = hash64(hash64(hash64(self._seed, _PASS), stream), passes)
        window = starts.window(permute_index(key, within, starts.steps), key)
        return SampleIndex(dataset, *window, position, is_training=True)

    def _phase_at(self, position: int) -> tuple[Phase, Dealer]:
        phase = self.phases[bisect_right(self.phases, position, key=lambda phase: phase.position) - 1]
        latest = self._latest
        if latest is None or latest[0] is not phase:
            latest = self._latest = phase, self._dealer(phase, hash64(hash64(self._seed, _INTERLEAVE), phase.position))
        return latest

    def _dealer(self, phase: Phase, key: int) -> Dealer:
        return Interleaving(*level_shares(phase.weights, phase.position), key)
