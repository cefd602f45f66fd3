"""`cotrain bench`: how fast the loader is on a user's own data, and where the time goes."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np
import psutil
import torch

from cotrain.errors import DataFault
from cotrain.mixture.mixture import BoundMixture
from cotrain.progress import tracked
from cotrain.recipe.mixture import Mixture
from cotrain.samples.collator import collator_for
from cotrain.samples.describing import describe
from cotrain.samples.reading import StretchReader
from cotrain.samples.shot import Shown
from cotrain.samples.transforms import Transforms
from cotrain.stream.requests import memory_shape
from cotrain.stream.stream import CotrainStream

_VISITS_PROFILED = 8
_MEMORY_PROBES = 8


@dataclass(frozen=True)
class Speed:
    samples: int
    workers: int
    samples_per_second: float
    cpu_ms_per_sample: float  # of this process and its workers
    training_process_cpu_ms_per_sample: float
    first_batch_s: float  # from making the stream
    peak_memory_mb: float  # of all those processes, with shared pages counted once
    open_files: int


def measure_speed(recipe: Mixture, samples: int) -> Speed:
    """Times whole rounds of the lanes, once each has its first visit. They hold their full share of new visits."""
    began = time.perf_counter()
    with CotrainStream(recipe, rank=0, world_size=1) as stream:
        next(stream)
        first_batch_s = time.perf_counter() - began
        lanes = stream.cursor.lanes(stream.consumer)
        round_size = math.lcm(lanes, recipe.sampling.windows_per_visit)
        warm_up, timed = (
            -(-count // stream.batch_size) for count in (2 * lanes, -(-samples // round_size) * round_size)
        )
        for _ in islice(stream, warm_up):
            pass

        processes = [psutil.Process(), *psutil.Process().children()]
        before, wall = [_cpu_s(process) for process in processes], time.perf_counter()
        for _ in tracked(islice(stream, timed), "Loading", timed):
            pass
        wall = time.perf_counter() - wall
        count = timed * stream.batch_size
        cpu_ms = [1000 * (_cpu_s(process) - start) / count for process, start in zip(processes, before, strict=True)]
        # Apart from the timing, as looking at shared pages is slow.
        peak = max(sum(map(_memory_bytes, processes)) for _ in islice(stream, _MEMORY_PROBES)) / 2**20
        open_files = sum(len(process.open_files()) for process in processes)
        return Speed(count, stream.num_workers, count / wall, sum(cpu_ms), cpu_ms[0], first_batch_s, peak, open_files)


def _cpu_s(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))


def _memory_bytes(process: psutil.Process) -> int:
    memory = process.memory_full_info()
    return int(getattr(memory, "pss", memory.rss))  # only Linux shares pages out


def measure_stages(recipe: Mixture) -> dict[str, float]:
    """CPU milliseconds of one sample by stage, from a few visits run one stage at a time."""
    from cotrain.render.renderer import paint_shot, read_shot  # numba, which must not count towards the memory above
    from cotrain.render.stretches import KeptStretches

    mixture = BoundMixture.open(recipe)
    mixture.probe_cameras()
    plan = mixture.plan(recipe.sampling.order, lanes=1)
    readers: dict[object, StretchReader] = {}
    collator, transforms, kept = collator_for(recipe), Transforms.of(recipe.transforms), KeptStretches(float("inf"))
    memory = np.empty(memory_shape(recipe, 1), np.uint8)
    spent: Counter[str] = Counter()
    windows, done = recipe.sampling.windows_per_visit, 0

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        began = time.thread_time_ns()
        yield
        spent[name] += time.thread_time_ns() - began

    for position in tracked(range((_VISITS_PROFILED + 1) * windows), "Profiling", (_VISITS_PROFILED + 1) * windows):
        if position == windows:  # the first visit loaded the compiled code
            spent, done = Counter(), 0
        with suppress(DataFault):  # the timed run has reported it
            pick = plan.pick(position)
            if pick.stretch not in readers:
                readers[pick.stretch] = StretchReader(mixture.datasets[pick.dataset], pick, lane=0)
            reader, start, rng = readers[pick.stretch], pick.starts[0], plan.sample_generator(position)
            with stage("reading tables"):
                reader.numbers(np.array([start]))
            with stage("state, action, text and collating"):
                description = describe(
                    mixture, pick.dataset, reader, start, position=position, rng=rng, goal_draw=pick.goal_draws[0]
                )
            with stage("decoding video"):
                clips, real, _ = read_shot(description.shot, kept)
            with stage("crop, resize, jitter and tiling"):
                shown = Shown(real, paint_shot(description.shot, clips, memory, 0))
            with stage("state, action, text and collating"):
                sample = transforms(description.sample(shown, memory), description.transform_seed)
                collator([sample], images=torch.from_numpy(memory))
            done += 1
        kept.release(position)
    return {name: nanoseconds / 1e6 / max(done, 1) for name, nanoseconds in spent.items()}
