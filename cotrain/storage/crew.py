"""Threads that fetch bytes before they are needed. Whatever goes wrong here is met again when they are read."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from cotrain.storage.retrying import without_waiting


class Crew:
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
