"""Keep the renderers busy ahead of the training loop, and collate what they finish."""

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from cotrain.recipe.mixture import Mixture
from cotrain.render.memory import Lease
from cotrain.render.pool import InProcess, Pool, Promise, WorkerPool
from cotrain.samples.assembly import Sample
from cotrain.samples.collator import Batch, CotrainCollator
from cotrain.samples.describing import Description
from cotrain.samples.shot import split_memory
from cotrain.samples.transforms import Transforms
from cotrain.stores.opening import Stores
from cotrain.stream.background import Background
from cotrain.stream.bursts import in_bursts
from cotrain.stream.faults import FaultLog
from cotrain.stream.ranks import Consumer, Ranks
from cotrain.stream.requests import Candidates, Request, memory_shape
from cotrain.stream.resources import frame_budget_bytes, worker_count

_MOST_HELD = 32  # batches in shared memory that the user keeps, each of which takes two file descriptors
_STORED_AHEAD = 16  # samples whose latents are being fetched


class Delivery(NamedTuple):
    batch: Batch
    samples: list[Sample]
    replaced: int  # samples whose data was bad


class Prefetcher:
    """Training and validation share one, and so its workers and its memory. Each uses it only in a `turn`."""

    def __init__(self, recipe: Mixture, collator: CotrainCollator, faults: FaultLog, stores: Stores) -> None:
        self._recipe, self._collator, self._faults, self._stores = recipe, collator, faults, stores
        self._transforms = Transforms.of(recipe.transforms)
        self._pool: Pool | None = None
        self._background = Background()
        self.turn = self._background.turn

    def pool(self, consumer: Consumer) -> Pool:
        if self._pool is None:
            self._pool = pool_for(self._recipe, consumer.ranks)
        return self._pool

    def deliveries(
        self,
        batches: Iterable[Sequence[Candidates]],
        consumer: Consumer,
        *,
        burst: int = 1,
        in_background: bool = False,
    ) -> Generator[Delivery, None, None]:
        """Take each in a `turn`. `burst` batches are submitted at a time. `in_background` is for endless ones."""
        pool = self.pool(consumer)
        waiting: deque[tuple[list[Request], np.ndarray]] = deque()

        def delivered() -> Iterator[Delivery]:
            for requests, memory in in_bursts((self._requested(pool, one) for one in batches), burst):
                waiting.append((requests, memory))
                if len(waiting) > math.ceil(pool.samples_ahead / len(requests)):
                    yield self._delivery(*waiting.popleft(), consumer, is_crowded=_is_crowded(pool))
            while waiting:
                yield self._delivery(*waiting.popleft(), consumer, is_crowded=_is_crowded(pool))

        if in_background and isinstance(pool, WorkerPool):
            yield from self._background.one_ahead(
                delivered(), lambda: pool.has_painted(waiting[0][1]), uses_cuda=consumer.pinned
            )
        else:
            yield from delivered()

    def close(self) -> None:
        with self.turn():
            if self._pool:
                self._pool.close()

    def __getstate__(self) -> dict[str, Any]:
        """Another process starts workers of its own."""
        return vars(self) | {"_pool": None}

    def _requested(self, pool: Pool, candidates: Sequence[Candidates]) -> tuple[list[Request], np.ndarray]:
        lease = pool.buffers.lease(memory_shape(self._recipe, len(candidates)))
        submits = [partial(self._submit, pool, lease, row) for row in range(len(candidates))]
        return [Request(one, submits[row], lease.array, row) for row, one in enumerate(candidates)], lease.array

    def _submit(self, pool: Pool, lease: Lease, row: int, description: Description, urgent: bool) -> Promise:
        if self._stores.text:
            self._stores.text.expect(description.values["text"])
        if self._stores.latents:
            return self._stores.latents.submit(description)
        return pool.submit(description.shot, lease, row, urgent=urgent)

    def _delivery(
        self, requests: list[Request], memory: np.ndarray, consumer: Consumer, *, is_crowded: bool
    ) -> Delivery:
        samples = [request.sample(self._faults, self._transforms) for request in requests]
        images = split_memory(memory, self._recipe.window.frames)[0]
        # Unless a transform has made others, the samples' images are the batch's already.
        is_stacked = all(_is_same(sample.get("images"), own) for sample, own in zip(samples, images, strict=True))
        copies = not is_stacked or (is_crowded and not consumer.pinned)
        batch = self._collator(samples, images=None if copies else torch.from_numpy(images))
        if consumer.pinned:
            # A copy: only torch's own pinned memory knows when a transfer on any CUDA stream has finished with it.
            batch = {key: value.pin_memory() for key, value in batch.items()}
        return Delivery(batch, samples, sum(request.was_replaced for request in requests))


def pool_for(recipe: Mixture, ranks: Ranks) -> Pool:
    workers, budget = worker_count(recipe, ranks.on_this_machine), frame_budget_bytes(recipe, ranks.on_this_machine)
    if workers:
        return WorkerPool(workers, budget)
    pool = InProcess(budget)
    if recipe.precomputed.latents:
        pool.samples_ahead = _STORED_AHEAD
    return pool


def _is_same(value: object, array: np.ndarray) -> bool:
    return isinstance(value, np.ndarray) and value.__array_interface__ == array.__array_interface__


def _is_crowded(pool: Pool) -> bool:
    return isinstance(pool, WorkerPool) and len(pool.buffers.alive) > _MOST_HELD + 2 * pool.samples_ahead
