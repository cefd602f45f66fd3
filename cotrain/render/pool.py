"""Where shots are rendered: in worker processes, or with none in the calling thread."""

import math
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import cycle

import numpy as np

from cotrain.media.footage import Track
from cotrain.render import messages
from cotrain.render.memory import Buffers, Lease
from cotrain.render.process import UNPICKLABLE, Job, WorkerProcess
from cotrain.render.stretches import KeptStretches
from cotrain.samples.shot import Shot, Shown, Stretch

Promise = Callable[[], Shown]  # waits until the canvas is painted, or raises what prevented that

_MOST_AHEAD = 128  # samples: at batch size 1 each takes two file descriptors, of the usual 1,024


class InProcess:
    """Renders a shot when it is asked for."""

    samples_ahead = 0

    def __init__(self, budget_bytes: float) -> None:
        self.buffers, self._kept = Buffers(shared=False), KeptStretches(budget_bytes)

    def submit(self, shot: Shot, lease: Lease, row: int, *, urgent: bool = False) -> Promise:
        return partial(self._render, shot, lease, row)

    def forget(self) -> None:
        self._kept.release(math.inf)

    def close(self) -> None:
        self.forget()
        self.buffers.free_idle()

    def _render(self, shot: Shot, lease: Lease, row: int) -> Shown:
        from cotrain.render.renderer import render  # numba, which a process with workers never needs

        try:
            return render(shot, lease.array, row, self._kept)
        finally:
            if shot.stretch:
                self._kept.release(shot.position)


class WorkerPool:
    """A lane stays with one worker, so that its visits are decoded once."""

    def __init__(self, workers: int, budget_bytes: float) -> None:
        self.buffers = Buffers(shared=True)
        self.samples_ahead = min(max(8, 3 * workers), _MOST_AHEAD)
        self._workers = [WorkerProcess(budget_bytes / workers) for _ in range(workers)]
        self._owners: dict[int, WorkerProcess] = {}
        self._in_turn = cycle(self._workers)

    def submit(self, shot: Shot, lease: Lease, row: int, *, urgent: bool = False) -> Promise:
        worker = self._owner(shot.stretch.lane) if shot.stretch else self._least_busy()
        worker.collect(wait=False)  # a burst's answers cost less together than one in each step
        worker.unmap_all_but(self.buffers.alive)
        worker.submit(job := Job(shot, lease, row, messages.URGENT if urgent else messages.IN_TURN))
        return partial(_outcome, worker, job)

    def decode_ahead(self, stretch: Stretch) -> None:
        """In whatever time its worker has to spare."""
        with suppress(*UNPICKLABLE):  # its first window reports that
            self._owner(stretch.lane).tell(messages.DecodeAhead(pickle.dumps(stretch)))

    def fetch(self, track: Track, rows: np.ndarray, lane: int | None, at_once: int) -> None:
        """On the lane's worker, which then knows the file when it comes to decode. `at_once` is for all of them."""
        worker = next(self._in_turn) if lane is None else self._owner(lane)
        with suppress(*UNPICKLABLE):  # its first window reports that
            call = pickle.dumps(partial(track.fetch, rows))
            worker.start()
            worker.tell(messages.Fetch(call, math.ceil(at_once / len(self._workers))))

    def has_painted(self, memory: np.ndarray) -> bool:
        """Whether no worker has any more to do for this batch."""
        for worker in self._workers:
            worker.collect(wait=False)
        return not any(job.lease.array is memory for worker in self._workers for job in worker.jobs.values())

    def forget(self) -> None:
        self._owners.clear()
        for worker in self._workers:
            worker.tell(messages.Forget())

    def close(self) -> None:
        """End the processes. They start again if more is asked for."""
        for worker in self._workers:
            worker.stop()
            worker.jobs.clear()
        self.buffers.free_idle()

    def _owner(self, lane: int) -> WorkerProcess:
        return self._owners.setdefault(lane, self._workers[len(self._owners) % len(self._workers)])

    def _least_busy(self) -> WorkerProcess:
        for worker in self._workers:
            worker.collect(wait=False)
        return min(self._workers, key=lambda worker: len(worker.jobs))


Pool = InProcess | WorkerPool


def _outcome(worker: WorkerProcess, job: Job) -> Shown:
    while job.outcome is None:
        if id(job) not in worker.jobs:  # the pool was closed, or this process is a fork
            worker.submit(job)
        worker.collect(wait=True)
    if isinstance(job.outcome, Exception):
        raise job.outcome
    return job.outcome
