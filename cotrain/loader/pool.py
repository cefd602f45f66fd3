"""Call functions in worker processes, or with none in the caller's thread. A worker that dies or hangs is replaced."""

import logging
import os
import signal
import socket
import struct
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, ClassVar

from cotrain.cached_property import cached_property
from cotrain.errors import CotrainError
from cotrain.loader.worker import Call, Done, Job, Logged, Parcel, send_descriptor, socket_of
from cotrain.render.memory import Buffers, Lease, naming_shortages

log = logging.getLogger(__name__)

_MOST_FAILURES = 4  # of workers in a row, with no job done between them
_EXIT_WAIT_S = 5.0  # a process that is stuck in a mount cannot even be killed
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class WorkersFailed(CotrainError):
    """One worker after another died or hung on the same job."""


class Pool:
    """Each worker is a fresh program with a copy of `context`, so no script needs a `__main__` guard.

    Args:
        time_limit_s: How long a worker that is waited for may be silent. It doubles for a replacement, so that work
            which is only slow gets done.
    """

    def __init__(self, context: object, workers: int, time_limit_s: float) -> None:
        self.context, self.time_limit_s, self.buffers = context, time_limit_s, Buffers(shared=workers > 0)
        self.workers = [_WorkerProcess(self) for _ in range(workers)]
        weakref.finalize(self, _drop, self.workers)

    @cached_property
    def parcel(self) -> Parcel:
        return Parcel(self.context)

    def submit(
        self,
        function: Callable[..., Any],
        lease: Lease | None,
        *arguments: Any,
        early: Callable[..., None] | None = None,
    ) -> "Future":
        """`function(context, memory, *arguments)`. `early(context, *arguments)` is called as it is queued."""
        future = Future(self.context, Call(function, arguments, early), lease)
        if self.workers:
            future.worker = min(self.workers, key=lambda worker: len(worker.futures))
            future.worker.submit(future)
        elif early:
            early(self.context, *arguments)
        return future

    def collect(self) -> None:
        """Take the answers that have come, so that new work goes to the workers that are really the least busy."""
        for worker in self.workers if len(self.workers) > 1 else ():
            worker.collect(wait=False)

    def close(self) -> None:
        """End the processes, and drop their jobs."""
        _drop(self.workers)
        self.buffers.free_idle()


@dataclass(eq=False)
class Future:
    context: object
    call: Call
    lease: Lease | None  # held until the worker has answered, so that nobody else is given memory that it may yet write
    worker: "_WorkerProcess | None" = None
    done: Done | None = None
    is_dropped: bool = False  # set it, and the worker is told with its next job

    @property
    def memory(self) -> Any:
        return self.lease and self.lease.array

    def result(self) -> Any:
        """Waits for it, or with no workers computes it."""
        if self.done is None and self.worker is None:
            self.done = Done(0, self.call.function(self.context, self.memory, *self.call.arguments))
        while self.done is None:
            assert self.worker
            if id(self) not in self.worker.futures:  # this process is a fork
                self.worker.submit(self)
            self.worker.collect(wait=True)
        if self.done.error:
            raise self.done.error
        return self.done.result


class _WorkerProcess:
    """The training process's hold on one worker, which starts with its first job."""

    _all: ClassVar["weakref.WeakSet[_WorkerProcess]"] = weakref.WeakSet()

    def __init__(self, pool: Pool) -> None:
        self._pool: Pool = weakref.proxy(pool)  # a cycle would keep the process until the garbage is collected
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._mapped: set[int] = set()
        self._failures = 0
        self.futures: dict[int, Future] = {}
        self._all.add(self)

    def submit(self, future: Future) -> None:
        self._start()
        self.futures[id(future)] = future
        self._send(future)

    def collect(self, *, wait: bool) -> None:
        """Take the answers that have come; with `wait`, the next answer or failure."""
        while self.futures:
            self._start()
            answer = None
            with self._talking() as connection:
                if not wait and not connection.poll():
                    return
                answer = connection.recv()
            if isinstance(answer, Logged):
                logging.getLogger(answer.logger).log(answer.level, "%s", answer.text)
                continue
            if answer:
                self._failures = 0
                self.futures.pop(answer.number).done = answer
            if wait:
                return

    def stop(self) -> int | None:
        """Returns the exit status, if it was running."""
        running, self._running, self._mapped = self._running, None, set()
        return _end(*running) if running else None

    @property
    def _time_limit_s(self) -> int:
        return int(min(self._pool.time_limit_s * 2**self._failures, 10**6))

    def _start(self) -> None:
        """Unless it is running. A replacement is sent the jobs that are still open."""
        while not self._running:
            descriptors = [buffer.descriptor for buffer in self._pool.parcel.buffers]
            with naming_shortages("starting a worker process"):
                ours, theirs = Pipe()
                with socket_of(ours) as channel:
                    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                        channel.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", self._time_limit_s, 0))
                with theirs:
                    arguments = map(str, (theirs.fileno(), os.getpid(), descriptors[-1]))
                    process = subprocess.Popen(
                        [sys.executable, "-P", "-m", "cotrain.loader.worker", *arguments],
                        stdin=subprocess.DEVNULL,
                        pass_fds=[theirs.fileno(), *descriptors],
                        env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                        process_group=0,  # Ctrl-C is for the training process to handle
                    )
            self._running = process, ours
            for future in list(self.futures.values()):
                self._send(future, is_retry=True)

    def _send(self, future: Future, *, is_retry: bool = False) -> None:
        if not self._running:  # it failed just now, and its replacement gets every job
            return
        lease = future.lease
        is_new = lease is not None and lease.buffer.key not in self._mapped
        freed = [key for key in self._mapped if key not in self._pool.buffers.alive]
        dropped = [number for number, queued in self.futures.items() if queued.is_dropped]
        memory = (lease.buffer.key, lease.array.shape) if lease else None
        job = Job(id(future), future.call, memory, is_new, freed, dropped, is_retry)
        self._mapped.difference_update(freed)
        # A worker that has died may have left answers. Collecting takes those first, and so blames the right job.
        with self._talking() as connection, suppress(BrokenPipeError, ConnectionResetError):
            connection.send(job)
            if lease and is_new:
                self._mapped.add(lease.buffer.key)
                with naming_shortages("handing memory to a worker process"):
                    send_descriptor(connection, lease.buffer.descriptor)

    @contextmanager
    def _talking(self) -> Iterator[Connection]:
        assert self._running
        try:
            yield self._running[1]
        except BlockingIOError:  # the socket's time limit
            self.stop()
            self._count_failure(f"gave no answer for {self._time_limit_s} s")
        except (EOFError, OSError):
            status = self.stop() or 0
            self._count_failure(f"ended ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})")
        except BaseException:  # such as Ctrl-C, which may have left half a message
            self.stop()
            raise

    def _count_failure(self, how: str) -> None:
        self._failures += 1
        if self._failures < _MOST_FAILURES:
            log.warning("A worker process %s. Another is doing its work again.", how)
            return
        self._failures = 0
        error = WorkersFailed(
            f"{_MOST_FAILURES} worker processes in a row failed. The last {how}.",
            "If memory ran out, lower `num_workers` or `frame_cache_mb`. If the storage is slow, raise "
            "`on_error.retry_seconds`. `num_workers: 0` shows any other cause.",
        )
        number = next(iter(self.futures))
        self.futures.pop(number).done = Done(number, None, error)

    @classmethod
    def disown_all(cls) -> None:
        """In a forked child, whose copies stand for its parent's workers."""
        for worker in cls._all:
            if worker._running:
                process, connection = worker._running
                connection.close()
                process.returncode = 0
            worker._running, worker._mapped, worker.futures = None, set(), {}


def _drop(workers: list[_WorkerProcess]) -> None:
    for worker in workers:
        worker.stop()
        worker.futures.clear()


def _end(process: "subprocess.Popen[bytes]", connection: Connection) -> int | None:
    process.kill()  # it has nothing to save
    connection.close()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_WAIT_S)
    return process.returncode


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_WorkerProcess.disown_all)
