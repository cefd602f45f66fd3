"""Describe the training sample at a position."""

import math
from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count

from cotrain.errors import DataFault
from cotrain.mixture.mixture import BoundMixture
from cotrain.render.pool import Pool, WorkerPool
from cotrain.samples.describing import Description, describe
from cotrain.samples.reading import EpisodeReader, StretchReader, WindowReader
from cotrain.samples.shot import Stretch
from cotrain.sampling.batches import rank_positions
from cotrain.sampling.plan import Pick, Plan
from cotrain.stream.bursts import Bursts
from cotrain.stream.ranks import Ranks
from cotrain.stream.requests import Candidates

_MOST_ROWS_KEPT = 4096  # of an episode; more would take far longer to read than a visit's rows


class TrainingSamples:
    """Each is read on its own, so positions may come in any order."""

    def __init__(self, mixture: BoundMixture, plan: Plan) -> None:
        self._mixture, self.plan = mixture, plan

    def describe(self, position: int, attempt: int = 0) -> Description:
        """A bad window gives way to the same window of another visit, so every rank and every resumed run agree."""
        pick, rng = self.plan.pick(position, attempt), self.plan.sample_generator(position)
        return describe(
            self._mixture,
            pick.dataset,
            self._reader(pick, position),
            pick.starts[0],
            position=position,
            rng=rng,
            goal_draw=pick.goal_draws[0],
            stored_augmentation=pick.stored_augmentation,
        )

    def _reader(self, pick: Pick, position: int) -> WindowReader:
        return WindowReader(self._mixture.datasets[pick.dataset], pick.episode)


class RisingSamples(TrainingSamples):
    """For positions that only rise. The windows of a stretch share their reading."""

    def __init__(self, mixture: BoundMixture, plan: Plan) -> None:
        super().__init__(mixture, plan)
        self._open: dict[Hashable, StretchReader] = {}

    def upcoming(self, position: int) -> Stretch | None:
        """The stretch that this position's lane turns to next, if that is a new one."""
        if self.plan.windows_per_visit == 1:
            return None
        pick = self.plan.pick(position := position + self.plan.lanes)
        with suppress(DataFault):  # met again when its first window is described
            return None if pick.stretch in self._open else self._reader(pick, position).stretch
        return None

    def close_before(self, position: int) -> None:
        self._open = {key: reader for key, reader in self._open.items() if reader.last_position >= position}

    def _reader(self, pick: Pick, position: int) -> WindowReader:
        if self.plan.windows_per_visit == 1:
            return super()._reader(pick, position)
        if pick.stretch not in self._open:
            dataset = self._mixture.datasets[pick.dataset]
            self._open[pick.stretch] = StretchReader(dataset, pick, lane=position % self.plan.lanes)
        return self._open[pick.stretch]


class StoredSamples(RisingSamples):
    """For a run from stored latents. It has no frames to keep, so its budget goes to episodes' numbers."""

    def __init__(self, mixture: BoundMixture, plan: Plan, budget_bytes: float) -> None:
        super().__init__(mixture, plan)
        self._kept: dict[tuple[int, int], EpisodeReader] = {}
        self._room = budget_bytes  # nothing is let go, as in a shuffled pass no episode is likelier than another

    def _reader(self, pick: Pick, position: int) -> WindowReader:
        key, dataset = (pick.dataset, pick.episode), self._mixture.datasets[pick.dataset]
        if key not in self._kept and self._room > 0 and dataset.index.lengths[pick.episode] <= _MOST_ROWS_KEPT:
            with suppress(DataFault):  # each window meets the fault if it is its own
                self._kept[key] = EpisodeReader(dataset, pick.episode)
                self._room -= self._kept[key].nbytes
        return self._kept.get(key) or super()._reader(pick, position)


def training_batches(
    samples: RisingSamples, pool: Pool, start: int, ranks: Ranks, size: int, bursts: Bursts
) -> Iterator[list[Candidates]]:
    """One rank's batches from position `start` on. The workers are told of each stretch a round before it is due."""
    step = size * ranks.world_size
    keeps_lanes = ranks.world_size == 1 or samples.plan.lanes % step == 0
    ahead = step * (math.ceil(pool.samples_ahead / size) + sum(bursts))  # of the position that is due
    for first in count(start, step):
        positions = rank_positions(first, ranks.rank, size)
        samples.close_before(first - ahead)  # stand-ins come late
        yield [partial(samples.describe, position) for position in positions]
        if isinstance(pool, WorkerPool) and keeps_lanes:
            for stretch in filter(None, map(samples.upcoming, positions)):
                pool.decode_ahead(stretch)
