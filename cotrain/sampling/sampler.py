"""The stream as a pure function of position: datasets interleaved by their shares, each in shuffled passes."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from cotrain.sampling.shares import Interleaving, Schedule
from cotrain.sampling.shuffling import hash64, permute_index
from cotrain.sampling.windows import Starts

NO_POSITION = -1
_INTERLEAVE, _STAND_IN, _SAMPLE, _PASS, _GOAL = range(5)  # keep the seed's draws apart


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

    def stand_in(self, starts: Starts, seed: int, attempt: int) -> Self:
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

    def __init__(self, starts: Sequence[Starts], phases: Sequence[Phase], seed: int) -> None:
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
