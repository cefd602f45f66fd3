"""A worker process: `python -m cotrain.render.worker`. It imports neither torch nor the user's program."""

import logging
import math
import mmap
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from multiprocessing.connection import Connection
from queue import PriorityQueue
from typing import Any

import numpy as np

from cotrain.errors import CotrainError
from cotrain.render import messages
from cotrain.render.renderer import render
from cotrain.render.stretches import KeptStretches
from cotrain.samples.shot import Shown, Stretch
from cotrain.storage.crew import Crew

_PARENT_CHECK_S = 0.5


class _LogsToParent(logging.Handler):
    """At once, so that a wait for the storage is heard of while it lasts."""

    def __init__(self, send: Callable[[object], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(messages.Logged(record.name, record.levelno, record.getMessage()))


class Worker:
    """One thread listens, so that the training process never waits to send. Another decodes and paints."""

    def __init__(self, connection: Connection, parent: int, budget_bytes: float) -> None:
        self._connection, self._parent, self._kept = connection, parent, KeptStretches(budget_bytes)
        self._buffers: dict[int, mmap.mmap] = {}
        self._crews: dict[int, Crew] = {}  # by their size
        self._tasks: PriorityQueue[tuple[int, int, partial[Any]]] = PriorityQueue()
        self._arrivals, self._position, self._jumps = count(), -1, 0
        self._sending = threading.Lock()
        logging.getLogger("cotrain").addHandler(_LogsToParent(self._send))

    def run(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            self._tasks.get()[-1]()

    def _listen(self) -> None:
        try:
            while os.getppid() == self._parent:  # a fork of the parent may hold its end open
                if self._connection.poll(_PARENT_CHECK_S):
                    self._take(self._connection.recv())
        except (EOFError, ConnectionError):
            pass
        except Exception:  # noqa: BLE001 - the parent reports the death, and this is its cause
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def _take(self, message: object) -> None:
        match message:
            case messages.Paint():
                self._later(message.priority, partial(self._paint, message))
            case messages.DecodeAhead():
                self._later(messages.WHEN_IDLE, partial(self._plan_decoding, message.stretch, self._jumps))
            case messages.Fetch():
                crew = self._crews.setdefault(message.at_once, Crew(message.at_once))
                crew.take(lambda: pickle.loads(message.call)())
            case messages.Forget():
                self._jumps += 1
                for crew in self._crews.values():
                    crew.tasks.clear()
                self._later(messages.IN_TURN, partial(self._forget))
            case messages.Map():
                descriptor = messages.receive_descriptor(self._connection)
                self._buffers[message.buffer] = mmap.mmap(descriptor, message.size)
                os.close(descriptor)
            case messages.Unmap():
                del self._buffers[message.buffer]

    def _later(self, priority: int, task: partial[Any]) -> None:
        self._tasks.put((priority, next(self._arrivals), task))

    def _paint(self, job: messages.Paint) -> None:
        outcome: Shown | Exception
        try:
            outcome = self._rendered(job)
        except CotrainError as error:
            outcome = error
        except Exception as error:  # noqa: BLE001 - the training process raises it
            outcome = error if type(error).__module__ == "builtins" else RuntimeError(repr(error))  # it must unpickle
            outcome.add_note(f"In a worker process:\n{traceback.format_exc()}")
        self._send(messages.Painted(job.job, outcome))

    def _send(self, message: object) -> None:
        with self._sending, suppress(ConnectionError):  # the listener is about to end the process
            self._connection.send(message)

    def _rendered(self, job: messages.Paint) -> Shown:
        try:
            shot = pickle.loads(job.shot)
        except (AttributeError, ImportError) as error:
            raise CotrainError(
                f"a worker process cannot import a class of this dataset's footage or storage ({error}).",
                "Define the class in a module other than the script that is run, or set `num_workers: 0`.",
            ) from None
        try:
            return render(shot, np.ndarray(job.shape, np.uint8, self._buffers[job.buffer]), job.row, self._kept)
        finally:
            if shot.stretch:
                self._position = shot.position
                self._kept.release(shot.position)

    def _plan_decoding(self, pickled: bytes, jumps: int) -> None:
        """A view at a time, so that a job which is due waits for one at most."""
        with suppress(AttributeError, ImportError):  # the stretch's first window reports it
            stretch = pickle.loads(pickled)
            for view in range(len(stretch.tracks)):
                self._later(messages.WHEN_IDLE, partial(self._decode, stretch, view, jumps))

    def _decode(self, stretch: Stretch, view: int, jumps: int) -> None:
        if jumps == self._jumps and stretch.last_position > self._position:
            with suppress(Exception):  # the stretch's first window tries again, and reports it
                self._kept.decode(stretch, view)

    def _forget(self) -> None:
        self._position = -1
        self._kept.release(math.inf)


if __name__ == "__main__":
    Worker(Connection(int(sys.argv[1])), int(sys.argv[2]), float(sys.argv[3])).run()
