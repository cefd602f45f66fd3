"""`cotrain bench`: how fast the loader is on a user's own data, and where the time goes."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np
import psutil

from cotrain.errors import DataFault
from cotrain.loader.sample import SampleLoader
from cotrain.loader.stream import CotrainStream
from cotrain.mixture.mixture import BoundMixture
from cotrain.progress import tracked
from cotrain.recipe.mixture import Mixture
from cotrain.samples.window import draft_sample

_SAMPLES_PROFILED = 32
_WARM_UP_SAMPLES = 8  # for each worker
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
    """Timed once every worker has started. The frame cache fills meanwhile, as it does in a run."""
    began = time.perf_counter()
    with CotrainStream(recipe, rank=0, world_size=1) as stream:
        next(stream)
        first_batch_s = time.perf_counter() - began
        warm_up, timed = (-(-count // stream.batch_size) for count in (_WARM_UP_SAMPLES * stream.num_workers, samples))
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
    """CPU milliseconds of one sample by stage, with no frame cache."""
    from cotrain.render.canvas import paint_canvas  # numba, which must not count towards the memory above

    mixture = BoundMixture.open(recipe)
    loader, sampler = SampleLoader(mixture), mixture.sampler()
    loader.load_sample(sampler[0])  # which loads the compiled code
    spent: Counter[str] = Counter()
    done, canvases = 0, dict[object, np.ndarray]()

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        began = time.thread_time_ns()
        yield
        spent[name] += time.thread_time_ns() - began

    for position in tracked(range(_SAMPLES_PROFILED), "Profiling", _SAMPLES_PROFILED):
        with suppress(DataFault):  # the timed run has reported it
            with stage("state, action and text"):
                index = sampler[position]
                draft = draft_sample(mixture, index, is_stored=False)
            assert draft.scene
            images = canvases.setdefault(mixture.shape_of(index), loader.new_canvases(index).images)
            with stage("decoding video"):
                clips, _, _ = loader.read_views(index, draft.scene, draft.rows[: len(draft.real_frames)])
            with stage("crop, resize, jitter and tiling"):
                paint_canvas(draft.scene, clips, images)
            done += 1
    return {name: nanoseconds / 1e6 / max(done, 1) for name, nanoseconds in spent.items()}
