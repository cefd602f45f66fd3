"""Make the next batch on a thread while the loop trains.

This is for remote datasets, whose tables may keep a reader waiting. It would slow a loop that keeps Python busy by
more than it saves, so data on a disk goes without it.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any, ClassVar, TypeVar

import torch

from cotrain.storage.retrying import waiting_while

Item = TypeVar("Item")

_THREAD_NAME = "cotrain-batch"
_HEAD_START_S = 0.001  # for the caller, which would otherwise lose the GIL before it has its batch


class Background:
    """The thread and the user's own threads share the workers, so they run cotrain's code in turns."""

    _all: ClassVar["weakref.WeakSet[Background]"] = weakref.WeakSet()

    def __init__(self) -> None:
        self._running: tuple[int, Future[Any]] | None = None  # with the process that it runs in
        self._turns: dict[int, threading.RLock] = {}  # by process, as a fork may inherit one that is held
        self._all.add(self)

    @classmethod
    def settle_all(cls) -> None:
        """Before a fork, whose child would wait for ever for a lock that the thread held."""
        if not threading.current_thread().name.startswith(_THREAD_NAME):  # a user's transform may fork
            for background in list(cls._all):
                background._settle()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """For using anything that another thread may."""
        with self._turns.setdefault(os.getpid(), threading.RLock()):
            self._settle()
            yield

    def _settle(self) -> None:
        if (running := self._running) and running[0] == os.getpid():
            wait([running[1]])
        if self._running is running:  # another thread may fork while the loop moves on
            self._running = None

    def one_ahead(
        self, items: Iterator[Item], is_ready: Callable[[], bool], *, uses_cuda: bool
    ) -> Generator[Item, None, None]:
        """The endless `items`, each to be taken in a `turn`.

        Unless one `is_ready`, it is left to the caller, whose wait Ctrl-C can end.
        """
        dropped = threading.Event()

        def early() -> Item | None:
            time.sleep(_HEAD_START_S)
            with waiting_while(lambda: not dropped.is_set() and threading.main_thread().is_alive()):
                return next(items) if is_ready() else None

        # A new thread would pin memory through the first GPU, whichever is this rank's.
        device = (torch.cuda.set_device, (torch.cuda.current_device(),)) if uses_cuda else (None, ())
        thread, item = ThreadPoolExecutor(1, _THREAD_NAME, *device), None
        try:
            while True:
                item = item or next(items)
                self._running = os.getpid(), (made := thread.submit(copy_context().run, early))
                yield item
                item = made.result()
        finally:
            dropped.set()
            thread.shutdown(wait=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=Background.settle_all)
