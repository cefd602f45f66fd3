"""The iterables that a training loop consumes.

They are not DataLoaders, because Lightning replaces a DataLoader's sampler under DDP. They have a length, because
without one Lightning reads a batch ahead, which a resumed run would skip.
"""

import time
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from cotrain.loading.corpus import Corpus
from cotrain.loading.cursor import Cursor
from cotrain.loading.excerpts import Excerpt, OpenVisits
from cotrain.loading.faults import FaultLog
from cotrain.loading.prefetch import Canvases, prefetched
from cotrain.loading.ranks import Ranks
from cotrain.loading.samples import Built, filler_sample, training_sample, window_sample
from cotrain.loading.threads import worker_count
from cotrain.sampling.plan import evaluation_batches, rank_positions
from cotrain.transforms.assembly import Sample
from cotrain.transforms.collator import Batch, CotrainCollator

INSTANCE_FLAGS = {
    "cotrain": "is_cotrain_instance",
    "lapa": "is_lapa_instance",
    "dream": "is_dream_instance",
    "real_action": "has_real_action",
}


@dataclass
class Tally:
    """What one rank has handed to training so far. Kept on the host, so that reading it never waits for a GPU."""

    datasets: Counter[int] = field(default_factory=Counter)
    instances: Counter[str] = field(default_factory=Counter)
    skips: int = 0
    waiting_s: float = 0.0

    def count(self, samples: Sequence[Sample]) -> None:
        self.datasets.update(int(sample["dataset_index"]) for sample in samples)
        self.instances.update(kind for sample in samples for kind, key in INSTANCE_FLAGS.items() if sample[key])


class _Loader:
    def __init__(
        self, corpus: Corpus, collator: CotrainCollator, faults: FaultLog, ranks: Ranks, *, pinned: bool
    ) -> None:
        self._corpus, self._collator, self._faults, self._ranks = corpus, collator, faults, ranks
        self._canvases = Canvases(corpus.recipe, pinned=pinned)
        self._running: weakref.WeakSet[Generator[Batch, None, None]] = weakref.WeakSet()
        self.batch_size = corpus.recipe.rank_batch_size(ranks.world_size)
        self.num_workers = worker_count(corpus.recipe.num_workers, ranks.on_this_machine)

    def __iter__(self) -> Iterator[Batch]:
        self._ranks.check_current()
        self._running.add(batches := self._batches())
        return batches

    def close(self) -> None:
        """End the threads of unfinished iterations. Leaving a `for` loop does this too."""
        for batches in list(self._running):
            batches.close()

    def _batches(self) -> Generator[Batch, None, None]:
        raise NotImplementedError

    def _collated(self, samples: Sequence[Sample], images: torch.Tensor) -> Batch:
        batch = self._collator(samples, images=images)
        return {key: value.pin_memory() for key, value in batch.items()} if self._canvases.pinned else batch


class TrainLoader(_Loader):
    """Each iteration gives the next `batches_per_epoch` batches of one endless stream."""

    def __init__(
        self,
        corpus: Corpus,
        collator: CotrainCollator,
        faults: FaultLog,
        ranks: Ranks,
        *,
        pinned: bool,
        cursor: Cursor,
        tally: Tally,
        unfinished_batches: Callable[[], int],
        watch_trainer: Callable[[], Callable[[], bool] | None] = lambda: None,
    ) -> None:
        super().__init__(corpus, collator, faults, ranks, pinned=pinned)
        self._cursor, self._tally, self._unfinished_batches = cursor, tally, unfinished_batches
        self._watch_trainer = watch_trainer
        self._visits = OpenVisits(corpus.recipe.visit_memory_mb * 2**20)
        self._expected = (cursor.position, cursor.lanes)  # where the open visits belong

    def __len__(self) -> int:
        return self._corpus.recipe.batches_per_epoch

    def state_dict(self) -> dict[str, Any]:
        """The same place that the data module saves. Lightning warns about a loader without this."""
        return self._cursor.state_dict(self._unfinished_batches)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._cursor.load_state_dict(state)

    def close(self) -> None:
        super().close()
        self._visits.clear()

    def _batches(self) -> Generator[Batch, None, None]:
        cursor, left = self._cursor, len(self)
        claim = partial(cursor.claim, object(), self._watch_trainer)
        claim()
        step = self.batch_size * self._ranks.world_size
        while left:  # goes round again only if the cursor is moved from outside: by a state, or another iteration
            if self._expected != (cursor.position, cursor.lanes):
                self._expected = (cursor.position, cursor.lanes)
                self._visits.clear()
            build = partial(training_sample, self._corpus, self._corpus.plan(cursor.lanes), self._visits)
            firsts, lanes = range(cursor.position, cursor.position + left * step, step), cursor.lanes
            jobs = (rank_positions(first, self._ranks.rank, self.batch_size) for first in firsts)
            with closing(prefetched(jobs, build, self._canvases, self.num_workers)) as ready:
                for first in firsts:
                    if (first, lanes) != (cursor.position, cursor.lanes):
                        break
                    left -= 1
                    yield self._handed_over(ready, step)
                    if left:
                        claim()

    def _handed_over(self, ready: Iterator[tuple[list[Built], torch.Tensor]], step: int) -> Batch:
        began = time.perf_counter()
        built, images = next(ready)
        self._tally.skips += sum(self._faults.record(one.incidents) > 0 for one in built)
        samples = [one.sample for one in built if one.sample]
        assert len(samples) == len(built)  # the fault log raises before a chain of stand-ins gives up
        batch = self._collated(samples, images)
        self._cursor.position += step
        self._expected = (self._cursor.position, self._expected[1])
        self._visits.close_before(self._cursor.position)
        self._tally.count(samples)
        self._tally.waiting_s += time.perf_counter() - began
        return batch


class EvaluationLoader(_Loader):
    """Fixed windows of one dataset's held-out episodes, each on exactly one rank.

    Ranks get equally many batches, so that none waits for another. Where that would leave a batch empty, or a window
    is bad, a filler stands in: every mask false, and `position` -1.
    """

    def __init__(
        self, corpus: Corpus, collator: CotrainCollator, faults: FaultLog, ranks: Ranks, *, pinned: bool, dataset: int
    ) -> None:
        super().__init__(corpus, collator, faults, ranks, pinned=pinned)
        self.dataset_index, self.name = dataset, corpus.sources[dataset].name
        self._windows = corpus.sources[dataset].validation.evenly(corpus.recipe.validation.max_windows)
        self._jobs = evaluation_batches(len(self._windows), ranks.rank, ranks.world_size, self.batch_size)

    def __len__(self) -> int:
        return len(self._jobs)

    def _batches(self) -> Generator[Batch, None, None]:
        jobs: list[Sequence[int | None]] = [places or [None] for places in self._jobs]
        with closing(prefetched(jobs, self._build, self._canvases, self.num_workers)) as ready:
            for built, images in ready:
                self._faults.record(incident for one in built for incident in one.incidents)
                yield self._collated([one.sample for one in built if one.sample], images)

    def _build(self, place: int | None, canvas: np.ndarray) -> Built:
        built = Built(None, [])
        if place is not None:
            episode, start = self._windows[place]
            excerpt = Excerpt(self._corpus.sources[self.dataset_index], episode)
            built = window_sample(self._corpus, self.dataset_index, excerpt, start, canvas, position=place)
        return Built(built.sample or filler_sample(self._corpus, self.dataset_index, canvas), built.incidents)
