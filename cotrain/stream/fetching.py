"""Fetch the bytes of the coming windows of remote datasets into the block cache, before they are read."""

import math
from collections import deque
from collections.abc import Generator, Hashable, Iterable
from functools import partial
from itertools import chain, count, islice
from typing import Self, TypeVar

import numpy as np

from cotrain.mixture.mixture import BoundMixture
from cotrain.render.pool import Pool, WorkerPool
from cotrain.samples.reading import StretchReader, WindowReader
from cotrain.sampling.batches import rank_positions
from cotrain.sampling.plan import Pick, Plan
from cotrain.storage.crew import Crew
from cotrain.stream.ranks import Ranks

Batch = TypeVar("Batch")

SAMPLES_AHEAD = 64  # of one rank: seven seconds at 9 samples a second


def reads_remotely(mixture: BoundMixture) -> bool:
    return any(dataset.is_remote for dataset in mixture.datasets)


class Fetcher:
    """Numbers are fetched here. Frames take a walk through their file, which is for the workers if there are any."""

    def __init__(self, mixture: BoundMixture, pool: Pool) -> None:
        self._datasets, self._pool = mixture.datasets, pool
        self._shows_frames = mixture.stored_set is None  # rather than stored latents
        self._crews: dict[type, Crew] = {}  # by format
        self._for_workers: deque[partial[None]] = deque()  # the crews may not use the pool

    def fetch_stretch(self, pick: Pick, lane: int) -> None:
        if self._datasets[pick.dataset].is_remote:
            reader = StretchReader(self._datasets[pick.dataset], pick, lane)
            self._fetch(reader, reader.number_rows, reader.frame_rows, lane)

    def fetch_window(self, dataset: int, episode: int, start: int) -> None:
        if self._datasets[dataset].is_remote:
            reader = WindowReader(self._datasets[dataset], episode)
            window = reader.window(start)
            self._fetch(reader, np.append(window.steps, window.history), reader.frames_of(window), lane=None)

    def tell_workers(self) -> None:
        """Of the footage that has been located since the last call."""
        while self._for_workers:
            self._for_workers.popleft()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for crew in self._crews.values():
            crew.tasks.clear()

    def _fetch(self, reader: WindowReader, number_rows: np.ndarray, frame_rows: np.ndarray, lane: int | None) -> None:
        def frames(camera: str) -> None:
            track = reader.dataset.reader.track(reader.episode, camera)  # which may read a remote index
            if isinstance(self._pool, WorkerPool):
                self._for_workers.append(partial(self._pool.fetch, track, frame_rows, lane, kind.fetches_at_once))
            else:
                track.fetch(frame_rows)

        kind = type(reader.dataset.reader.format)
        crew = self._crews.setdefault(kind, Crew(kind.fetches_at_once))
        for camera in dict.fromkeys(filter(None, reader.dataset.robot.cameras)) if self._shows_frames else ():
            crew.take(partial(frames, camera))
        crew.take(partial(WindowReader.numbers, reader, number_rows))


def fetched_ahead(
    batches: Iterable[Batch], mixture: BoundMixture, plan: Plan, start: int, ranks: Ranks, size: int, pool: Pool
) -> Generator[Batch, None, None]:
    """One rank's training batches from position `start` on, as they are, with each stretch fetched before its time.

    `plan` is one that nothing else uses, as a plan keeps only the latest visit of each lane.
    """
    step = size * ranks.world_size
    coming = (rank_positions(first, ranks.rank, size) for first in count(start, step))
    latest: dict[int, Hashable] = {}  # by lane

    def look(batches: int) -> None:
        for position in chain.from_iterable(islice(coming, batches)):
            pick = plan.pick(position)
            if latest.get(lane := position % plan.lanes) != pick.stretch:
                latest[lane] = pick.stretch
                fetcher.fetch_stretch(pick, lane)

    with Fetcher(mixture, pool) as fetcher:
        look(math.ceil(plan.lanes / step + SAMPLES_AHEAD / size))  # decoding is a round early
        for batch in batches:
            look(1)
            fetcher.tell_workers()
            yield batch
