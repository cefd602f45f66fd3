"""Bring a remote file's bytes into the block cache before they are read. What goes wrong here is met again then."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from cotrain.limits import MIB
from cotrain.parallel import map_ahead
from cotrain.storage.base import File
from cotrain.storage.retry import without_waiting

_GAP_BYTES = 128 << 10  # between two ranges that are fetched as one
_LONGEST_BYTES = 8 * MIB
_REQUESTS_AT_ONCE = 8


class FetchThreads:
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


def fetch_ranges(file: File, ranges: Iterable[tuple[int, int]]) -> None:
    """From each start to its stop. It does not wait for an outage to pass."""
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if joined and start - joined[-1][1] <= _GAP_BYTES and stop - joined[-1][0] <= _LONGEST_BYTES:
            start = joined.pop()[0]
        joined.append((start, stop))
    deque(map_ahead(partial(_fetch, file), joined, _REQUESTS_AT_ONCE), 0)


def _fetch(file: File, bounds: tuple[int, int]) -> None:
    with without_waiting(), file.open() as content:
        content.seek(bounds[0])
        content.read(bounds[1] - bounds[0])
