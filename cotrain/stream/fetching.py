"""Fetch the bytes of the coming windows of remote datasets into the block cache, before they are read."""

import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable
from contextlib import suppress
from functools import partial
from itertools import chain, count, islice
from typing import Self, TypeVar

import numpy as np

from cotrain.mixture.mixture import BoundMixture
from cotrain.render.pool import Pool
from cotrain.samples.reading import StretchReader, WindowReader
from cotrain.sampling.batches import rank_positions
from cotrain.sampling.plan import Pick, Plan
from cotrain.storage.retrying import without_waiting
from cotrain.stream.ranks import Ranks

Batch = TypeVar("Batch")

SAMPLES_AHEAD = 64  # of one rank: seven seconds at 9 samples a second


def reads_remotely(mixture: BoundMixture) -> bool:
    return any(dataset.reader.format.storage.is_remote for dataset in mixture.datasets)


class _Crew:
    """An executor would work off its whole queue as the program ends, and a daemon would die inside a library."""

    def __init__(self, most_threads: int) -> None:
        self.tasks: deque[Callable[[], object]] = deque()
        self._most_threads = most_threads
        self._threads: list[threading.Thread] = []

    def take(self, task: Callable[[], object]) -> None:
        self.tasks.append(task)
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) < self._most_threads:
            self._threads.append(threading.Thread(target=self._work, name="cotrain-fetch", daemon=False))
            self._threads[-1].start()

    def _work(self) -> None:
        with without_waiting():
            while self.tasks and threading.main_thread().is_alive():
                with suppress(Exception):
                    self.tasks.popleft()()


class Fetcher:
    """It only saves time: whatever goes wrong here is met again, and reported, when the window is read."""

    def __init__(self, mixture: BoundMixture) -> None:
        self._datasets = mixture.datasets
        self._is_remote = [dataset.reader.format.storage.is_remote for dataset in mixture.datasets]
        self._shows_frames = mixture.stored_set is None  # rather than stored latents
        self._crews: dict[type, _Crew] = {}  # by format

    def fetch_stretch(self, pick: Pick) -> None:
        if self._is_remote[pick.dataset]:
            reader = StretchReader(self._datasets[pick.dataset], pick, lane=0)
            self._fetch(reader, reader.number_rows, reader.frame_rows)

    def fetch_window(self, dataset: int, episode: int, start: int) -> None:
        if self._is_remote[dataset]:
            reader = WindowReader(self._datasets[dataset], episode)
            window = reader.window(start)
            self._fetch(reader, np.append(window.steps, window.history), reader.frames_of(window))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for crew in self._crews.values():
            crew.tasks.clear()

    def _fetch(self, reader: WindowReader, number_rows: np.ndarray, frame_rows: np.ndarray) -> None:
        def frames(camera: str) -> None:
            reader.dataset.reader.track(reader.episode, camera).fetch(frame_rows)

        kind = type(reader.dataset.reader.format)
        crew = self._crews.setdefault(kind, _Crew(kind.fetches_at_once))
        crew.take(partial(WindowReader.numbers, reader, number_rows))
        for camera in dict.fromkeys(filter(None, reader.dataset.robot.cameras)) if self._shows_frames else ():
            crew.take(partial(frames, camera))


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
                fetcher.fetch_stretch(pick)

    with Fetcher(mixture) as fetcher:
        look(math.ceil(plan.lanes / step + (pool.samples_ahead + SAMPLES_AHEAD) / size))  # decoding is a round early
        for batch in batches:
            look(1)  # once the batch is made, so that the threads do not hold it up
            yield batch
