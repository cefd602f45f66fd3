"""The stream as a pure function of position: what the two orders have in common.

Positions are dealt to lanes in turn. A lane makes one visit at a time: it gives several windows of one dataset that
lie close together, so that they share their decoding.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cotrain.recipe.mixture import Order, Sampling
from cotrain.sampling.shares import Shares
from cotrain.sampling.shuffling import scrambled
from cotrain.sampling.stored import ROWS
from cotrain.sampling.windows import Starts

STEPS_APART = 16  # optimizer steps; closer windows of one visit measurably slow learning
DEAL, VISIT, SAMPLE, PASS, GOAL = range(5)  # keep the generators apart


def lane_count(order: Order, global_batch_size: int, accumulation: int = 1) -> int:
    """For `lanes: auto`: a multiple of the global batch, so that a rank keeps its lanes."""
    if order == "passes":
        return STEPS_APART * global_batch_size * accumulation
    return -(-16 // global_batch_size) * global_batch_size


@dataclass(frozen=True)
class Turn:
    """Where a position is in its visit."""

    visit: int  # visits are numbered in the order in which they start
    nth: int  # which of the visit's windows
    first_position: int  # below 0 for a visit that the stream joins midway


@dataclass(frozen=True)
class Visit:
    """Lists with an item for each window."""

    dataset: int
    episodes: list[int]  # as the dataset's index counts them
    starts: list[int]
    stretches: list[int]  # equal for windows that are read together


@dataclass(frozen=True)
class Pick:
    """The window at a position, and those that share its stretch of the episode."""

    dataset: int
    episode: int
    starts: list[int]  # its own, and then those of the stretch's windows that are still to come
    goal_draws: list[float]  # in [0, 1), for each of those
    stretch: tuple[int, ...]  # equal for windows that are read together
    last_position: int  # of the stretch
    stored_augmentation: int  # which of its own window's, in a run from stored latents


class Plan(ABC):
    def __init__(self, starts: Sequence[Starts], shares: Shares, sampling: Sampling, *, seed: int, lanes: int) -> None:
        self._starts, self._shares, self._seed = starts, shares, seed
        self._tile_steps, self._draws_goals = sampling.tile_steps, isinstance(starts[0].shape.window.goal, tuple)
        self._goal_key = scrambled(seed, GOAL)
        self.lanes, self.windows_per_visit = lanes, sampling.windows_per_visit
        self._latest: dict[tuple[int, bool], tuple[tuple[int, int], Visit]] = {}  # or each window would work it out

    @abstractmethod
    def turn(self, position: int) -> Turn: ...

    @abstractmethod
    def passes(self, position: int) -> np.ndarray:
        """float64 [datasets]: how many passes over each the samples before `position` amount to."""

    @abstractmethod
    def _planned(self, turn: Turn) -> Visit: ...

    def pick(self, position: int, attempt: int = 0) -> Pick:
        """Attempts above 0 are the chain of stand-ins for bad data, all from the same dataset."""
        turn = self.turn(position)
        visit = self._visit(turn, attempt)
        stretch = visit.stretches[turn.nth]
        together = [nth for nth in range(turn.nth, self.windows_per_visit) if visit.stretches[nth] == stretch]
        starts = [visit.starts[nth] % ROWS for nth in together]
        positions = [turn.first_position + nth * self.lanes for nth in together]
        # Drawn here, as the stretch must hold the goals of the windows that are still to come.
        draws = [scrambled(self._goal_key, at) / 2**64 if self._draws_goals else 1.0 for at in positions]
        episode, augmentation = visit.episodes[turn.nth], visit.starts[turn.nth] // ROWS
        return Pick(visit.dataset, episode, starts, draws, (turn.visit, attempt, stretch), positions[-1], augmentation)

    def sample_generator(self, position: int) -> np.random.Generator:
        """For the sample's instruction and augmentation."""
        return self._generator(SAMPLE, position)

    def _visit(self, turn: Turn, attempt: int) -> Visit:
        lane, key = (turn.first_position % self.lanes, attempt > 0), (turn.visit, attempt)
        latest = self._latest.get(lane)
        if latest is None or latest[0] != key:
            visit = self._drawn(self._visit(turn, 0).dataset, turn, attempt) if attempt else self._planned(turn)
            latest = self._latest[lane] = key, visit
        return latest[1]

    def _drawn(self, dataset: int, turn: Turn, attempt: int) -> Visit:
        """At random, with replacement."""
        rng, windows = self._generator(VISIT, attempt, turn.visit), self.windows_per_visit
        episode, starts = self._starts[dataset].draw(rng, windows, self._tile_steps)
        return Visit(dataset, [episode] * windows, starts.tolist(), [0] * windows)

    def _generator(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=key))
