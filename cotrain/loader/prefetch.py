"""Keep the workers busy ahead of the training loop, and collate what they finish."""

import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import torch

from cotrain.loader.distributed import DistributedConfig, Ranks, frame_cache_bytes, worker_count
from cotrain.loader.frame_cache import FrameCache
from cotrain.loader.metrics import FaultLog
from cotrain.loader.pool import Future, Pool, WorkersFailed
from cotrain.loader.sample import Loaded, SampleLoader, fetch_row, load_row, memory_shape, split_memory, with_pictures
from cotrain.samples.assembly import Sample
from cotrain.samples.collate import Batch, CotrainCollator
from cotrain.sampling.sampler import SampleIndex
from cotrain.storage.addresses import lend_credentials
from cotrain.stores.text import TextStore

_MOST_HELD = 32  # batches in shared memory that the user keeps, each of which takes two file descriptors
_MOST_AHEAD = 128  # samples: at batch size 1 each takes two file descriptors, of the usual 1,024
_FETCHED_AHEAD = 16  # samples at least, where their bytes come from a bucket or a store
_ANSWER_S = 20.0  # for a worker to start and load a sample, beside any wait for the storage


class Delivery(NamedTuple):
    batch: Batch
    samples: list[Sample]
    replaced: int  # samples whose data was bad


class Prefetcher:
    """Training and validation share one, and so its workers and its memory. Each uses it only under its `lock`."""

    def __init__(self, loader: SampleLoader, collator: CotrainCollator, text: TextStore | None) -> None:
        self.loader, self.faults, self._collator, self._text = loader, FaultLog(loader.mixture), collator, text
        self._pool: Pool | None = None
        self._locks: dict[int, threading.RLock] = {}  # by process, as a fork may inherit one that is held

    def lock(self) -> threading.RLock:
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def deliveries(
        self, batches: Iterable[Sequence[SampleIndex]], distributed: DistributedConfig
    ) -> Iterator[Delivery]:
        """A deque of futures, a few batches long."""
        coming, waiting = iter(batches), deque[list[Future]]()
        pool = self._running_pool(distributed)
        while True:
            if pool is not self._pool:  # it was closed between two batches
                pool = self._running_pool(distributed)
                queued = [[future.call.arguments[0] for future in futures] for futures in waiting]
                coming, waiting = chain(queued, coming), deque()
            pool.collect()
            while not waiting or sum(map(len, islice(waiting, 1, None))) < samples_ahead(pool):
                indices = next(coming, None)
                if indices is None:
                    break
                waiting.append(self._submitted(pool, indices))
            if not waiting:
                return
            try:
                yield self._delivery(pool, waiting.popleft(), waiting[0] if waiting else [], distributed)
            except BaseException:  # an error, or the caller has moved on
                for future in chain.from_iterable(waiting):
                    future.is_dropped = True
                raise

    def close(self) -> None:
        """End the workers and free the frame cache."""
        with self.lock():
            if self._pool:
                self._pool.close()
            self._pool, self.loader.frame_cache = None, FrameCache()

    def __getstate__(self) -> dict[str, Any]:
        """Another process starts workers of its own."""
        return vars(self) | {"_pool": None, "_locks": {}}

    def _running_pool(self, distributed: DistributedConfig) -> Pool:
        self._pool = self._pool or pool_for(self.loader, distributed.ranks, self.loader.mixture.mean_shares)
        return self._pool

    def _submitted(self, pool: Pool, indices: Sequence[SampleIndex]) -> list[Future]:
        lease = pool.buffers.lease(memory_shape(self.loader.mixture, indices))
        paths = {self.loader.mixture.datasets[index.dataset].entry.path for index in indices if pool.workers}
        early = partial(fetch_row, borrow=lend_credentials(paths))
        return [pool.submit(load_row, lease, index, row, early=early) for row, index in enumerate(indices)]

    def _delivery(
        self, pool: Pool, futures: list[Future], following: list[Future], distributed: DistributedConfig
    ) -> Delivery:
        memory, recipe = futures[0].memory, self.loader.mixture.recipe
        results = [self._result(future) for future in futures]
        if self._text:
            self._expect_prompts(self._text, following)
        samples = [self.faults.checked(loaded) for loaded in results]
        is_stacked = all(sample.get(recipe.video.key, ...) is None for sample in samples)  # no transform made others
        samples = [
            with_pictures(sample, self.loader.canvases(memory, row), recipe) for row, sample in enumerate(samples)
        ]
        is_crowded = bool(pool.workers) and len(pool.buffers.alive) > _MOST_HELD + samples_ahead(pool)
        # Pinning would initialise CUDA, which a look at the loader before training must not.
        pins = distributed.pinned and (recipe.pin_memory is True or torch.cuda.is_initialized())
        copies = not is_stacked or (is_crowded and not pins)
        images = split_memory(memory, recipe.window.context_frames)[0]
        batch = self._collator(samples, images=None if copies else torch.from_numpy(images))
        if pins:
            # A copy: only torch's own pinned memory knows when a transfer on any CUDA stream has finished with it.
            batch = {key: value if isinstance(value, list) else value.pin_memory() for key, value in batch.items()}
        return Delivery(batch, samples, sum(bool(loaded.faults) for loaded in results))

    def _result(self, future: Future) -> Loaded:
        try:
            return future.result()
        except WorkersFailed:
            with self.loader.blaming(future.call.arguments[0]):
                raise

    def _expect_prompts(self, text: TextStore, futures: list[Future]) -> None:
        """Begin to read the next batch's embeddings."""
        for future in futures:
            with suppress(Exception):  # raised when that batch is due
                text.expect(future.result().sample["text"])


def pool_for(loader: SampleLoader, ranks: Ranks, shares: Sequence[float]) -> Pool:
    """Workers that share a new frame cache. `shares` say how often each dataset's frames will be asked for."""
    recipe, loader.frame_cache = loader.mixture.recipe, frame_cache_for(loader, ranks, shares)
    return Pool(loader, worker_count(recipe, ranks.on_this_machine), _ANSWER_S + 2 * recipe.on_error.retry_seconds)


def frame_cache_for(loader: SampleLoader, ranks: Ranks, shares: Sequence[float]) -> FrameCache:
    budget = 0 if loader.latents else frame_cache_bytes(loader.mixture.recipe, ranks.on_this_machine)
    return FrameCache(loader.mixture.datasets, shares, budget)


def samples_ahead(pool: Pool) -> int:
    """How many to keep queued, beside those that are due."""
    loader = pool.context
    assert isinstance(loader, SampleLoader)
    fetched = _FETCHED_AHEAD if loader.latents or loader.mixture.reads_remotely else 0
    return max(fetched, min(max(8, 3 * len(pool.workers)), _MOST_AHEAD) if pool.workers else 0)
