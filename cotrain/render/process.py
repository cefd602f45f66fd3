"""The training process's hold on one worker. A worker that dies is replaced, and its jobs are done again."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import ClassVar

from cotrain.errors import CotrainError, listing
from cotrain.render import messages
from cotrain.render.memory import Lease
from cotrain.samples.shot import Shot, Shown

log = logging.getLogger(__name__)

UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError)

_MOST_DEATHS = 5  # in a row, with no job done between them
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


@dataclass(eq=False)
class Job:
    shot: Shot
    lease: Lease  # held until the worker has answered, so that nobody else is given memory that it may yet paint
    row: int
    priority: int
    outcome: Shown | Exception | None = None


class WorkerProcess:
    """The process starts with its first work. It is a fresh program, so no script needs a `__main__` guard."""

    _all: ClassVar["weakref.WeakSet[WorkerProcess]"] = weakref.WeakSet()

    def __init__(self, budget_bytes: float) -> None:
        self._budget, self._deaths = budget_bytes, 0
        self._running: tuple[subprocess.Popen[bytes], Connection, weakref.finalize] | None = None
        self._mapped: set[int] = set()
        self.jobs: dict[int, Job] = {}
        self._all.add(self)

    def submit(self, job: Job) -> None:
        self.jobs[id(job)] = job
        if self._running:
            self._send_job(job)
        else:
            self.start()

    def tell(self, message: object) -> None:
        """Something that need not be said again to a replacement."""
        if self._running:
            with self._talking() as connection:
                connection.send(message)

    def unmap_all_but(self, buffers: Collection[int]) -> None:
        for key in [key for key in self._mapped if key not in buffers]:
            self._mapped.discard(key)
            self.tell(messages.Unmap(key))

    def collect(self, *, wait: bool) -> None:
        """Take the answers that have come; with `wait`, the next answer or death."""
        while self.jobs:
            self.start()
            answer = None
            with self._talking() as connection:
                if not wait and not connection.poll():
                    return
                answer = connection.recv()
            if isinstance(answer, messages.Logged):
                logging.getLogger(answer.logger).log(answer.level, "%s", answer.text)
                continue
            if answer is None:
                self._count_death()
            else:
                self._deaths, self.jobs.pop(answer.job).outcome = 0, answer.outcome
            if wait:
                return

    def stop(self) -> int | None:
        """Returns the exit status, if it was running."""
        running, self._running, self._mapped = self._running, None, set()
        return running[2]() if running else None

    def start(self) -> None:
        """Unless it is running."""
        if self._running:
            return
        ours, theirs = Pipe()
        with theirs:
            arguments = map(str, (theirs.fileno(), os.getpid(), self._budget))
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "cotrain.render.worker", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                process_group=0,  # Ctrl-C is for the training process to handle
            )
        self._running = process, ours, weakref.finalize(self, _end, process, ours)
        for job in list(self.jobs.values()):
            self._send_job(job)

    def _send_job(self, job: Job) -> None:
        buffer = job.lease.buffer
        try:
            shot = job.shot.pickled
        except UNPICKLABLE as error:
            self.jobs.pop(id(job)).outcome = CotrainError(
                f"its footage cannot be sent to a worker process ({error}).",
                "Build it from plain values and importable classes, or set `num_workers: 0`.",
            )
            return
        with self._talking() as connection:
            if buffer.key not in self._mapped:
                self._mapped.add(buffer.key)
                connection.send(messages.Map(buffer.key, buffer.size))
                messages.send_descriptor(connection, buffer.descriptor)
            connection.send(messages.Paint(id(job), shot, buffer.key, job.lease.array.shape, job.row, job.priority))

    @contextmanager
    def _talking(self) -> Iterator[Connection]:
        assert self._running
        try:
            with suppress(EOFError, ConnectionError):  # it has died, which shows when its answer is due
                yield self._running[1]
        except BaseException:  # such as Ctrl-C, which may have left half a message
            self.stop()
            raise

    def _count_death(self) -> None:
        status, self._deaths = self.stop() or 0, self._deaths + 1
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        if self._deaths < _MOST_DEATHS:
            log.warning("A worker process ended (%s). Another is doing its work again.", cause)
            return
        job, self._deaths = self.jobs.pop(next(iter(self.jobs))), 0
        job.outcome = CotrainError(
            f"{_MOST_DEATHS} worker processes in a row ended ({cause}) before they had read "
            f"{listing(track.footage.file for track in job.shot.tracks if track)}.",
            "If memory ran out, lower `num_workers` or `visit_memory_mb`. `num_workers: 0` shows any other cause.",
        )

    @classmethod
    def disown_all(cls) -> None:
        """In a forked child, whose copies stand for its parent's workers."""
        for worker in cls._all:
            if worker._running:
                process, connection, finalizer = worker._running
                finalizer.detach()
                connection.close()
                process.returncode = 0
            worker._running, worker._mapped, worker.jobs = None, set(), {}


def _end(process: "subprocess.Popen[bytes]", connection: Connection) -> int:
    process.kill()  # it has nothing to save
    connection.close()
    return process.wait()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=WorkerProcess.disown_all)
