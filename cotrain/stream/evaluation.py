"""The batches of held-out episodes."""

from collections.abc import Iterator
from functools import partial

from cotrain.mixture.mixture import BoundMixture
from cotrain.samples.collator import Batch
from cotrain.samples.describing import Description, describe, describe_filler
from cotrain.samples.reading import WindowReader
from cotrain.sampling.batches import evaluation_batches
from cotrain.stream.prefetch import Prefetcher
from cotrain.stream.ranks import Consumer
from cotrain.stream.resources import worker_count


class EvaluationLoader:
    """Fixed windows of one dataset's held-out episodes, each on exactly one rank.

    Ranks get equally many batches, so that none waits for another. Where that would leave a batch empty, or a window
    is bad, a filler stands in: every mask false, and `position` -1.
    """

    def __init__(
        self,
        mixture: BoundMixture,
        prefetcher: Prefetcher,
        consumer: Consumer,
        dataset: int,
        batch_size: int | None = None,
    ) -> None:
        recipe, ranks = mixture.recipe, consumer.ranks
        self._mixture, self._prefetcher, self._consumer = mixture, prefetcher, consumer
        self.dataset_index, self.name = dataset, mixture.datasets[dataset].name
        self.batch_size = batch_size or recipe.rank_batch_size(ranks.world_size)
        self.num_workers = worker_count(recipe, ranks.on_this_machine)
        self._windows = mixture.datasets[dataset].validation.evenly(recipe.validation.max_windows)
        self._batches = evaluation_batches(len(self._windows), ranks.rank, ranks.world_size, self.batch_size)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Batch]:
        self._consumer.ranks.check_current()
        batches = ([partial(self._describe, window) for window in windows or [None]] for windows in self._batches)
        return (delivery.batch for delivery in self._prefetcher.deliveries(batches, self._consumer))

    def in_batches_of(self, size: int) -> "EvaluationLoader":
        return EvaluationLoader(self._mixture, self._prefetcher, self._consumer, self.dataset_index, size)

    def close(self) -> None:
        """End the worker processes. They start again if more is asked for."""
        self._prefetcher.close()

    def _describe(self, window: int | None, attempt: int) -> Description:
        if window is None or attempt:
            return describe_filler(self._mixture, self.dataset_index)
        episode, start = self._windows[window]
        reader = WindowReader(self._mixture.datasets[self.dataset_index], episode)
        return describe(self._mixture, self.dataset_index, reader, start, position=window)
