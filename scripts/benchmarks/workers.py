"""Two workers against one, on the same samples.

Both streams stay open and take short turns, so that a shared machine's slow spells fall on both alike. A stream's
workers are suspended between its turns, or they would work ahead in the other's time.
"""

import time
from contextlib import ExitStack
from itertools import islice
from typing import NamedTuple

import numpy as np
import psutil

from cotrain import CotrainStream
from cotrain.recipe.mixture import Mixture

TURN, PARTS = 8, 8  # the samples in a turn; the parts of a run that give its standard error


class Speeds(NamedTuple):
    one: float  # samples a second
    two: float
    error: float  # of their ratio
    busy: float  # the cores that two workers and the training process keep busy
    training: float  # the training process's part of those, which on two cores the workers go without

    def __str__(self) -> str:
        speeds = f"{self.one:.1f} and {self.two:.1f} a second; {self.busy:.2f} cores busy"
        return f"{self.two / self.one:.2f} ± {self.error:.2f} ({speeds}, {self.training:.2f} in the training process)"


def two_against_one(recipe: Mixture, samples: int, warm_up: int) -> Speeds:
    with ExitStack() as stack:
        contenders = []
        for count in (1, 2):
            others = psutil.Process().children()
            stream = stack.enter_context(CotrainStream(recipe, rank=0, world_size=1, num_workers=count))
            take(stream, warm_up)
            workers = [one for one in psutil.Process().children() if one not in others and is_worker(one)]
            for worker in workers:
                worker.suspend()
            contenders.append((stream, workers))
        turns = np.array([[turn(*contender) for contender in contenders] for _ in range(samples // TURN)])
    (one_s, *_), (two_s, *cpu_s) = turns.sum(axis=0)
    ratios = [np.divide(*part[:, :, 0].sum(axis=0)) for part in np.array_split(turns, PARTS)]
    return Speeds(samples / one_s, samples / two_s, np.std(ratios, ddof=1) / PARTS**0.5, *np.divide(cpu_s, two_s))


def is_worker(process: psutil.Process) -> bool:
    return "cotrain.loader.worker" in process.cmdline()


def take(stream: CotrainStream, samples: int) -> None:
    for _ in islice(stream, samples // stream.batch_size):
        pass


def turn(stream: CotrainStream, workers: list[psutil.Process]) -> np.ndarray:
    """Seconds: by the clock, of CPU in all, and of CPU in the training process."""

    def clocks() -> np.ndarray:
        own = time.process_time()
        return np.array([time.perf_counter(), own + sum(sum(worker.cpu_times()[:2]) for worker in workers), own])

    before = clocks()
    for worker in workers:
        worker.resume()
    take(stream, TURN)
    for worker in workers:
        worker.suspend()
    return clocks() - before
