"""The stream as a pure function of position.

Positions are dealt to lanes in turn. A lane makes one visit at a time: it picks a dataset and a stretch of one
episode, and gives several windows from it, so that they share the decoding.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cotrain.recipe.mixture import Sampling
from cotrain.sampling.golden import golden_fraction
from cotrain.sampling.shares import Shares
from cotrain.sampling.windows import Starts

_FEWEST_LANES = 16
_DEAL, _VISIT, _SAMPLE = range(3)  # keep the generators apart


def lane_count(setting: int | str, global_batch_size: int) -> int:
    """`auto` is a multiple of the global batch, so that a batch holds different visits and a rank keeps its lanes."""
    if isinstance(setting, int):
        return setting
    return -(-_FEWEST_LANES // global_batch_size) * global_batch_size


@dataclass(frozen=True)
class Turn:
    """A position's place in its visit."""

    visit: int  # visits are numbered in the order in which they start
    slot: int  # which of the visit's windows
    first_position: int  # below 0 for a visit that the stream joins midway
    last_position: int


@dataclass(frozen=True)
class Visit:
    dataset: int
    episode: int  # a place in the dataset's index
    starts: np.ndarray  # int64 [windows_per_visit]


class Plan:
    def __init__(self, starts: Sequence[Starts], shares: Shares, sampling: Sampling, *, seed: int, lanes: int) -> None:
        self._starts, self._shares, self._sampling, self._seed = starts, shares, sampling, seed
        self.lanes = lanes
        self._deal_offset = int(self._generator(_DEAL).integers(2**32))
        self._latest: dict[int, tuple[tuple[int, int], Visit]] = {}  # by lane: each window would draw it again

    def turn(self, position: int) -> Turn:
        lanes, windows = self.lanes, self._sampling.windows_per_visit
        round_, lane = divmod(position, lanes)
        # Lanes are staggered, so that visits do not end together and each rank's decoding is spread out.
        cohort = lane % windows
        delay = cohort * max(1, windows // lanes)
        lap, slot = divmod(round_ - delay + windows, windows)
        earlier_lanes = cohort * (lanes // windows) + min(cohort, lanes % windows) + lane // windows
        first = position - slot * lanes
        return Turn(lap * lanes + earlier_lanes, slot, first, first + (windows - 1) * lanes)

    def visit(self, turn: Turn, attempt: int = 0) -> Visit:
        """Attempts above 0 are the chain of stand-ins for bad data, all from the same dataset."""
        lane, key = turn.first_position % self.lanes, (turn.visit, attempt)
        latest = self._latest.get(lane)
        if latest is None or latest[0] != key:
            latest = self._latest[lane] = key, self._drawn(turn, attempt)
        return latest[1]

    def sample_generator(self, position: int) -> np.random.Generator:
        """For the sample's instruction and augmentation."""
        return self._generator(_SAMPLE, position)

    def _drawn(self, turn: Turn, attempt: int) -> Visit:
        fraction = float(golden_fraction(turn.visit + self._deal_offset))
        dataset = self._shares.pick(max(turn.first_position, 0), fraction)
        rng = self._generator(_VISIT, attempt, turn.visit)
        return Visit(
            dataset, *self._starts[dataset].draw(rng, self._sampling.windows_per_visit, self._sampling.tile_steps)
        )

    def _generator(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=key))


def rank_positions(position: int, rank: int, batch_size: int) -> range:
    """A rank's slice of the global batch that starts at `position`."""
    return range(position + rank * batch_size, position + (rank + 1) * batch_size)


def evaluation_batches(count: int, rank: int, world_size: int, batch_size: int) -> list[range]:
    """A rank's batches of `count` items. Ranks get equally many, as even in size as can be; some may be empty."""
    batches = -(-count // (world_size * batch_size)) * world_size
    return [
        range(-(-at * count // batches), -(-(at + 1) * count // batches)) for at in range(rank, batches, world_size)
    ]
