"""Memory for decoded frames, and for a batch's images or text embeddings, which is used again once no tensor views it.

Fresh memory costs a page fault for each page, which is dearer than writing it.
"""

import errno
import mmap
import os
import tempfile
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from math import ceil, prod
from typing import Any, ClassVar

import numpy as np

from cotrain.errors import Outage

_IDLE_SAMPLES = 8  # one more batch is kept beside these


class Buffer:
    """Shared memory has no name, so it needs no room in /dev/shm and goes with the last process that maps it."""

    _keys: ClassVar = count()
    forks: ClassVar = 0  # of this process, so far

    def __init__(self, size: int, *, shared: bool = True, descriptor: int | None = None) -> None:
        """With a `descriptor`, it is the memory that another process has shared."""
        self.key, self.size, self.forks_before = next(self._keys), size, Buffer.forks
        with naming_shortages("making shared memory"):
            self.descriptor = descriptor or (_nameless_file() if shared else -1)
            if shared:
                weakref.finalize(self, os.close, self.descriptor)
                os.ftruncate(self.descriptor, size)
            self.memory = mmap.mmap(self.descriptor, size, access=mmap.ACCESS_WRITE if shared else mmap.ACCESS_COPY)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is empty."""
        return Buffer, (self.size,)


@dataclass(frozen=True)
class Lease:
    buffer: Buffer
    array: np.ndarray  # uint8, not cleared. The lease lasts as long as any view of it


class Buffers:
    def __init__(self, *, shared: bool) -> None:
        self._shared = shared
        self._idle: deque[Buffer] = deque(maxlen=_IDLE_SAMPLES + 1)
        self.alive: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()

    def lease(self, shape: tuple[int, ...]) -> Lease:
        """`shape` begins with the batch's samples."""
        while len(self._idle) > ceil(_IDLE_SAMPLES / shape[0]) + 1:
            self._idle.popleft()
        buffer = self._idle.pop() if self._idle else None
        # After a fork, the other process may still hold a batch that lies in it.
        if buffer is None or buffer.size < prod(shape) or buffer.forks_before != Buffer.forks:
            buffer = Buffer(prod(shape), shared=self._shared)
            self.alive[buffer.key] = buffer
        array = np.ndarray(shape, np.uint8, buffer.memory)
        weakref.finalize(array, _put_back, weakref.ref(self._idle), buffer).atexit = False
        return Lease(buffer, array)

    def free_idle(self) -> None:
        """And each buffer that is leased now, once its lease ends."""
        self._idle = deque(maxlen=_IDLE_SAMPLES + 1)


@contextmanager
def naming_shortages(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise
        raise Outage(
            f"{doing.capitalize()} failed ({error.strerror}).",
            "Raise the limit on open files (`ulimit -n`), keep fewer batches, or lower `num_workers` or "
            "`frame_cache_mb`.",
        ) from error


def _put_back(idle: weakref.ref[deque[Buffer]], buffer: Buffer) -> None:
    if (buffers := idle()) is not None:
        buffers.append(buffer)


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("cotrain")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _count_fork() -> None:
    Buffer.forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)
