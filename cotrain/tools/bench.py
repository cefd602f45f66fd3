"""`cotrain bench`: how fast the loader is on a user's own data, and where the time goes."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import numpy as np
import psutil

from cotrain.clip import Clip
from cotrain.datasets.protocol import Columns, Frames
from cotrain.errors import DataFault
from cotrain.loading.corpus import Corpus
from cotrain.loading.dataset import collator_for, empty_canvas
from cotrain.loading.excerpts import Excerpt, SharedExcerpt
from cotrain.loading.samples import window_sample
from cotrain.progress import tracked
from cotrain.recipe.mixture import Mixture
from cotrain.sampling.plan import lane_count
from cotrain.training.datamodule import CotrainDataModule
from cotrain.video.canvas import paint_canvas
from cotrain.video.look import Look

_VISITS_PROFILED = 8


@dataclass(frozen=True)
class Speed:
    samples: int
    workers: int
    samples_per_second: float
    cpu_ms_per_sample: float  # of all threads
    first_batch_s: float  # from making the data module
    peak_memory_mb: float
    open_files: int


def measure_speed(recipe: Mixture, samples: int) -> Speed:
    """Times whole rounds of visits, once every lane has its first, so that decoding is paid for in full."""
    batch_size = recipe.rank_batch_size(world_size=1)
    lanes = lane_count(recipe.sampling.lanes, batch_size)
    round_size = lanes * recipe.sampling.windows_per_visit
    warm_up, timed = (-(-count // batch_size) for count in (2 * lanes, -(-samples // round_size) * round_size))
    process = psutil.Process()

    began = time.perf_counter()
    data = CotrainDataModule(recipe.model_dump(mode="json", exclude_unset=True), batches_per_epoch=10**9)
    loader = data.train_dataloader()
    batches = iter(loader)
    next(batches)
    first_batch_s = time.perf_counter() - began
    for _ in islice(batches, warm_up):
        pass

    peak, cpu, wall = 0, time.process_time(), time.perf_counter()
    for _ in tracked(islice(batches, timed), "Loading", timed):
        peak = max(peak, process.memory_info().rss)
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    open_files = len(process.open_files())
    loader.close()
    count = timed * batch_size
    return Speed(count, loader.num_workers, count / wall, 1000 * cpu / count, first_batch_s, peak / 2**20, open_files)


class _OnePixel(Excerpt):
    """An excerpt's numbers with frames of one pixel, to time all of a sample that is not video."""

    def __init__(self, real: Excerpt) -> None:
        super().__init__(real.source, real.episode)
        self._real = real

    def numbers(self, rows: np.ndarray) -> Columns:
        return self._real.numbers(rows)

    def frames(self, camera: str, rows: np.ndarray) -> Frames:
        pixel = Clip.from_rgb(np.zeros((1, 1, 1, 3), np.uint8))
        return Frames(pixel.take(np.zeros(len(rows), np.int64)), np.ones(len(rows), bool))


def measure_stages(recipe: Mixture) -> dict[str, float]:
    """CPU milliseconds of one sample by stage, from a few visits run one stage at a time."""
    corpus = Corpus.open(recipe)
    plan, collator, canvas = corpus.plan(lanes=1), collator_for(recipe), empty_canvas(recipe)
    canvas.fill(0)
    speck = np.empty((recipe.window.frames, 32, 32, 3), np.uint8)
    spent: Counter[str] = Counter()
    windows, done = recipe.sampling.windows_per_visit, 0

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        began = time.thread_time_ns()
        yield
        spent[name] += time.thread_time_ns() - began

    for position in tracked(range(0, _VISITS_PROFILED * windows, windows), "Profiling", _VISITS_PROFILED):
        visit = plan.visit(plan.turn(position))
        source, starts = corpus.sources[visit.dataset], visit.starts.tolist()
        excerpt = SharedExcerpt(source, visit.episode, starts)
        rows = [excerpt.window(start)[0] for start in starts]
        blind = _OnePixel(excerpt)
        try:
            with stage("reading tables"):
                excerpt.numbers(rows[0])
            with stage("decoding video"):
                stride = recipe.window.frame_stride
                clips = [
                    [excerpt.frames(camera, some[::stride]).clip if camera else None for camera in source.robot.cameras]
                    for some in rows
                ]
        except DataFault:
            continue  # the timed run has reported it
        for start, views in zip(starts, clips, strict=True):
            look = Look.draw(np.random.default_rng(done)) if recipe.video.augment else Look()
            with stage("crop, resize, jitter and tiling"):
                paint_canvas(source.robot.embodiment, views, look, recipe.video.crop, canvas)
            with stage("state, action, text and collating"):
                sample = window_sample(corpus, visit.dataset, blind, start, speck).sample
                if sample:
                    collator([sample])
            done += 1
    return {name: nanoseconds / 1e6 / max(done, 1) for name, nanoseconds in spent.items()}
