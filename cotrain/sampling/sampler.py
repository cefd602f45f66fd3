"""From a position in the stream to a dataset and a window, in exact shares and shuffled passes."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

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


class SampleIndex(NamedTuple):
    """Which window a sample shows."""

    dataset: int
    episode: int  # as the dataset's index counts them; -1 for a filler
    start: int
    augmentation: int = 0  # which of the window's, in a run from stored latents
    position: int = NO_POSITION
    is_training: bool = False

    @classmethod
    def filler(cls, dataset: int) -> Self:
        return cls(dataset, -1, -1)

    def generator(self, seed: int) -> np.random.Generator | None:
        """For a training sample's instruction, augmentation and transforms."""
        if not self.is_training:
            return None
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_SAMPLE, self.position)))

    def goal_draw(self, seed: int) -> float:
        """In [0, 1]: where in its range the goal frame lies."""
        return hash64(hash64(seed, _GOAL), self.position) / 2**64 if self.is_training else 1.0

    def stand_in(self, starts: WindowIndex, seed: int, attempt: int) -> Self:
        """For a bad window: in training another of its dataset, the same in every run, and else a filler."""
        if not self.is_training:
            return self.filler(self.dataset)
        key = hash64(hash64(hash64(seed, _STAND_IN), self.position), attempt)
        return type(self)(self.dataset, *starts.window(key % starts.steps, key), self.position, is_training=True)


@dataclass(frozen=True)
class Phase:
    """From `position` on, the datasets have these weights, and go on from so many samples `taken` of each."""

    position: int
    weights: Sequence[Schedule]
    taken: Sequence[int]

    @classmethod
    def first(cls, weights: Sequence[Schedule]) -> Self:
        return cls(0, weights, [0] * len(weights))

    def stored(self) -> dict[str, object]:
        weights = [[list(point) for point in schedule.items()] for schedule in self.weights]
        return {"position": self.position, "weights": weights, "taken": list(self.taken)}

    @classmethod
    def read(cls, stored: Mapping) -> Self:
        weights = [{int(position): float(weight) for position, weight in points} for points in stored["weights"]]
        return cls(int(stored["position"]), weights, [int(count) for count in stored["taken"]])


class Sampler:
    """`sampler[position]` is a training sample's window. It reads no file, and replays nothing."""

    def __init__(self, starts: Sequence[WindowIndex], phases: Sequence[Phase], seed: int) -> None:
        """`starts` are for each dataset. The phases rise from position 0."""
        self._starts, self.phases, self._seed = starts, phases, seed
        self._latest: tuple[Phase, Interleaving] | None = None

    def __getitem__(self, position: int) -> SampleIndex:
        phase, interleaving = self._phase_at(position)
        dataset, earlier = interleaving[position]
        starts = self._starts[dataset]
        passes, within = divmod(phase.taken[dataset] + earlier, starts.steps)
        key = hash64(hash64(hash64(self._seed, _PASS), dataset), passes)
        window = starts.window(permute_index(key, within, starts.steps), key)
        return SampleIndex(dataset, *window, position, is_training=True)

    def taken(self, position: int) -> list[int]:
        """For each dataset, how many of the samples before a position are its own."""
        phase, interleaving = self._phase_at(position)
        return [before + since for before, since in zip(phase.taken, interleaving.counts(position), strict=True)]

    def reweighted(self, position: int, weights: Sequence[Schedule]) -> "Sampler":
        """The same samples before `position`. From there on, each dataset goes on with its pass at the new weight."""
        earlier = [phase for phase in self.phases if phase.position < position]
        return Sampler(self._starts, [*earlier, Phase(position, weights, self.taken(position))], self._seed)

    def _phase_at(self, position: int) -> tuple[Phase, Interleaving]:
        phase = self.phases[bisect_right(self.phases, position, key=lambda phase: phase.position) - 1]
        latest = self._latest
        if latest is None or latest[0] is not phase:
            key = hash64(hash64(self._seed, _INTERLEAVE), phase.position)
            latest = self._latest = phase, Interleaving(phase.weights, phase.position, key)
        return latest
