"""A worker process, `python -m cotrain.loader.worker`, and what it and the training process say to each other."""

import io
import logging
import mmap
import os
import pickle
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import Queue, SimpleQueue
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from cotrain.errors import CotrainError, brief
from cotrain.render.memory import Buffer

_PARENT_CHECK_S = 0.5
_ALIGNMENT = 64


class Call(NamedTuple):
    """`function(context, memory, *arguments)`, in its turn. `early(context, *arguments)` is called as it arrives."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    early: Callable[..., None] | None


class Job(NamedTuple):
    number: int
    call: Call
    memory: tuple[int, tuple[int, ...]] | None  # its buffer's key, and its shape
    is_new: bool  # whether the buffer's descriptor follows
    freed: list[int]  # the keys of buffers to let go of
    dropped: list[int]  # the numbers of earlier jobs that are no longer wanted
    is_retry: bool  # whether an earlier worker died or hung while it had this job


class Done(NamedTuple):
    number: int
    result: Any
    error: Exception | None = None


class Logged(NamedTuple):
    logger: str
    level: int
    text: str


class Parcel:
    """A worker's context, pickled into shared memory. Its arrays are mapped, so all workers share one copy.

    cloudpickle carries the steps, transforms and formats that a script or a notebook defines.
    """

    def __init__(self, context: object) -> None:
        self.buffers: list[Buffer] = []  # the context's own, and then the parcel's
        arrays: list[pickle.PickleBuffer] = []
        pickler = cloudpickle.Pickler(pickled := io.BytesIO(), pickle.HIGHEST_PROTOCOL, arrays.append)
        pickler.persistent_id = self._reference
        try:
            pickler.dump(context)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise _cannot_travel("cannot be sent to a worker process", error) from None
        pieces = [pickled.getbuffer(), *(array.raw() for array in arrays)]
        header = memoryview(np.array([len(pieces), *map(len, pieces)], np.int64).tobytes())
        offsets = _offsets([len(header), *map(len, pieces)])
        self.buffers.append(buffer := Buffer(offsets[-1], shared=True))
        for offset, piece in zip(offsets, [header, *pieces], strict=False):
            buffer.memory[offset : offset + len(piece)] = piece

    @staticmethod
    def open(descriptor: int) -> Any:
        memory = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
        count = int(np.frombuffer(memory, np.int64, 1)[0])
        sizes = np.frombuffer(memory, np.int64, count, 8).tolist()
        offsets = _offsets([8 * (count + 1), *sizes])[1:]
        pickled, *arrays = (memory[offset : offset + size] for offset, size in zip(offsets, sizes, strict=False))
        unpickler = pickle.Unpickler(io.BytesIO(pickled), buffers=arrays)
        unpickler.persistent_load = lambda reference: Buffer(reference[0], descriptor=reference[1])  # type: ignore
        return unpickler.load()

    def _reference(self, value: object) -> tuple[int, int] | None:
        """A worker inherits a buffer's descriptor under the same number."""
        if not isinstance(value, Buffer):
            return None
        self.buffers.append(value)
        return value.size, value.descriptor


def _offsets(sizes: list[int]) -> list[int]:
    """Of pieces laid end to end, each aligned, and then of their end."""
    return np.cumsum([0, *(size + -size % _ALIGNMENT for size in sizes)]).tolist()


def _cannot_travel(how: str, error: Exception) -> CotrainError:
    return CotrainError(
        f"A step, transform or format {how} ({brief(error)}).",
        "Let it open files, locks and devices when it is first used, keep its module importable, "
        "or set `num_workers: 0`.",
    )


class _LogsToParent(logging.Handler):
    """At once, so that a wait for the storage is heard of while it lasts."""

    def __init__(self, send: Callable[[object], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(Logged(record.name, record.levelno, record.getMessage()))


class Worker:
    """One thread listens and one answers, so that neither this process nor the training process waits for the other."""

    def __init__(self, descriptor: int, parent: int, parcel: int) -> None:
        self._connection, self._parent = Connection(descriptor), parent
        self._buffers: dict[int, mmap.mmap] = {}
        self._jobs: SimpleQueue[tuple[Job, np.ndarray | None]] = SimpleQueue()
        self._wanted: set[int] = set()
        self._answers: Queue[bytes] = Queue()
        logging.getLogger("cotrain").addHandler(_LogsToParent(lambda said: self._answers.put(pickle.dumps(said))))
        logging.getLogger("cotrain").propagate = False  # a user's module may set up logging as it is imported
        try:
            self._context = Parcel.open(parcel)
        except Exception as error:  # noqa: BLE001 - it is the answer to every job
            self._context = _cannot_travel("cannot be rebuilt in a worker process", error)

    def run(self) -> None:
        for task in (self._listen, self._answer):
            threading.Thread(target=_or_exit, args=[task], daemon=True).start()
        while True:
            job, memory = self._jobs.get()
            if job.is_retry:  # Answers that died with this process would put the blame on an earlier job.
                self._answers.join()
            self._answers.put(self._done(job, memory))

    def _listen(self) -> None:
        while os.getppid() == self._parent:  # a fork of the parent may hold its end open
            if self._connection.poll(_PARENT_CHECK_S):
                self._take(self._connection.recv())

    def _answer(self) -> None:
        while True:
            self._connection.send_bytes(self._answers.get())
            self._answers.task_done()

    def _take(self, job: Job) -> None:
        self._wanted.add(job.number)
        self._wanted.difference_update(job.dropped)
        for key in job.freed:
            del self._buffers[key]
        key, shape = job.memory or (0, ())
        if job.is_new:
            descriptor = receive_descriptor(self._connection)
            self._buffers[key] = mmap.mmap(descriptor, 0)
            os.close(descriptor)
        if job.call.early:
            with suppress(Exception):  # the job itself meets it again
                job.call.early(self._context, *job.call.arguments)
        self._jobs.put((job, np.ndarray(shape, np.uint8, self._buffers[key]) if job.memory else None))

    def _done(self, job: Job, memory: np.ndarray | None) -> bytes:
        try:
            if isinstance(self._context, CotrainError):
                raise self._context
            is_wanted = job.number in self._wanted
            self._wanted.discard(job.number)
            result = job.call.function(self._context, memory, *job.call.arguments) if is_wanted else None
            return cloudpickle.dumps(Done(job.number, result), pickle.HIGHEST_PROTOCOL)
        except Exception as error:  # noqa: BLE001 - the training process raises it
            return cloudpickle.dumps(Done(job.number, None, _portable(error)))


def _portable(error: Exception) -> Exception:
    """A copy that is sure to unpickle, with the traceback as a note unless it is a message for the user."""
    trace = traceback.format_exc()
    try:
        copy = pickle.loads(cloudpickle.dumps(error))
    except Exception:  # noqa: BLE001 - an error's own class may raise anything
        copy = RuntimeError(repr(error))
    if not isinstance(copy, CotrainError):
        copy.add_note(f"In a worker process:\n{trace}")
    return copy


def _or_exit(task: Callable[[], None]) -> None:
    """The process has no use once either thread has ended."""
    try:
        with suppress(EOFError, ConnectionError):
            task()
    except Exception:  # noqa: BLE001 - the parent reports the death, and this is its cause
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def send_descriptor(connection: Connection, descriptor: int) -> None:
    with socket_of(connection) as channel:
        socket.send_fds(channel, [b"\0"], [descriptor])


def receive_descriptor(connection: Connection) -> int:
    with socket_of(connection) as channel:
        _, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
    if not descriptors:
        raise EOFError
    return descriptors[0]


def socket_of(connection: Connection) -> socket.socket:
    channel = socket.socket(fileno=os.dup(connection.fileno()))
    channel.setblocking(True)  # whatever socket.setdefaulttimeout says
    return channel


if __name__ == "__main__":
    from cotrain.loader import worker  # or the messages' classes would be those of `__main__`

    worker.Worker(*map(int, sys.argv[1:])).run()
