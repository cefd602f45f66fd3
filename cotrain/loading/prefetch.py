"""Build batches ahead of the training loop, on threads that paint straight into the batch."""

import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from typing import TypeVar

import numpy as np
import torch

from cotrain.loading.samples import Built
from cotrain.loading.threads import loader_threads
from cotrain.recipe.mixture import Mixture

Job = TypeVar("Job")

_FEWEST_AHEAD = 8  # samples; enough to cover the decoding of a new visit


class Canvases:
    """Memory for a batch's images. It is used again once every tensor that viewed it is gone.

    Fresh memory costs a page fault for each page, which is dearer than writing it.
    """

    def __init__(self, recipe: Mixture, *, pinned: bool) -> None:
        self._shape = (recipe.window.frames, recipe.video.height, recipe.video.width, 3)
        self._free: deque[np.ndarray] = deque(maxlen=2)
        self.pinned = pinned

    def take(self, samples: int) -> torch.Tensor:
        """uint8 [samples, T, H, W, 3], not cleared."""
        if self.pinned:  # torch recycles these itself, and knows when a copy to the GPU has finished
            return torch.empty((samples, *self._shape), dtype=torch.uint8, device="cpu", pin_memory=True)
        memory = self._free.pop() if self._free else None
        if memory is None or len(memory) != samples:
            memory = np.empty((samples, *self._shape), np.uint8)
        lease = memory.view()
        weakref.finalize(lease, self._free.append, memory)
        return torch.from_numpy(lease)


def prefetched(
    batches: Iterable[Sequence[Job]], build: Callable[[Job, np.ndarray], Built], canvases: Canvases, workers: int
) -> Generator[tuple[list[Built], torch.Tensor], None, None]:
    """Each batch's samples and images, in order. Closing the generator ends its threads."""
    if not workers:
        for jobs in batches:
            images = canvases.take(len(jobs))
            yield [build(job, canvas) for job, canvas in zip(jobs, images.numpy(), strict=True)], images
        return

    waiting: deque[tuple[list[Future[Built]], torch.Tensor]] = deque()

    def oldest() -> tuple[list[Built], torch.Tensor]:
        futures, images = waiting.popleft()
        return [future.result() for future in futures], images

    with loader_threads(workers) as pool:
        for jobs in batches:
            images = canvases.take(len(jobs))
            waiting.append(
                ([pool.submit(build, job, canvas) for job, canvas in zip(jobs, images.numpy(), strict=True)], images)
            )
            if (len(waiting) - 1) * len(jobs) >= max(_FEWEST_AHEAD, 2 * workers):
                yield oldest()
        while len(waiting) > 1:
            yield oldest()
        last = [oldest() for _ in range(len(waiting))]
    # After the threads have ended, as a loop that knows the length never asks again.
    yield from last
