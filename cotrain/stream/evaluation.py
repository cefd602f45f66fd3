"""The batches of held-out episodes."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, groupby, islice
from pathlib import PurePath

from cotrain.mixture.mixture import BoundMixture
from cotrain.samples.collator import Batch
from cotrain.samples.describing import Description, describe, describe_filler
from cotrain.samples.reading import WindowReader
from cotrain.sampling.batches import evaluation_batches
from cotrain.spacing import evenly
from cotrain.stream.fetching import SAMPLES_AHEAD, Fetcher
from cotrain.stream.prefetch import Delivery, Prefetcher
from cotrain.stream.ranks import Consumer
from cotrain.stream.requests import Candidates
from cotrain.stream.resources import worker_count


class EvaluationLoader:
    """Fixed windows of some datasets' held-out episodes, each on exactly one rank.

    Ranks get equally many batches, so that none waits for another. Where that would leave a batch empty, or a window
    is bad, a filler stands in: every mask false, and `position` -1.

    Attributes:
        name: Of its dataset, or under `validation.loaders: entry` of its entry in the recipe.
        dataset_index: Of its first dataset.
    """

    def __init__(
        self,
        mixture: BoundMixture,
        prefetcher: Prefetcher,
        consumer: Consumer,
        name: str,
        datasets: Sequence[int],
        batch_size: int | None = None,
    ) -> None:
        recipe, ranks = mixture.recipe, consumer.ranks
        self._mixture, self._prefetcher, self._consumer, self._datasets = mixture, prefetcher, consumer, datasets
        self.name, self.dataset_index = name, datasets[0]
        self.batch_size = batch_size or recipe.rank_batch_size(ranks.world_size)
        self.num_workers = worker_count(recipe, ranks.on_this_machine)
        most = recipe.validation.max_windows
        windows = [(at, *window) for at in datasets for window in mixture.datasets[at].validation.evenly(most)]
        self._windows = [windows[nth] for nth in evenly(len(windows), most)]
        self._batches = evaluation_batches(len(self._windows), ranks.rank, ranks.world_size, self.batch_size)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Batch]:
        self._consumer.ranks.check_current()
        deliveries = self._prefetcher.deliveries(self._candidates(), self._consumer)

        def following() -> Delivery | None:
            with self._prefetcher.turn():
                return next(deliveries, None)

        return (delivery.batch for delivery in iter(following, None))

    def in_batches_of(self, size: int) -> "EvaluationLoader":
        return EvaluationLoader(self._mixture, self._prefetcher, self._consumer, self.name, self._datasets, size)

    def close(self) -> None:
        """End the worker processes. They start again if more is asked for."""
        self._prefetcher.close()

    def _candidates(self) -> Iterator[list[Candidates]]:
        coming = chain.from_iterable(self._batches)
        with Fetcher(self._mixture, self._prefetcher.pool(self._consumer)) as fetcher:
            for number, windows in enumerate(self._batches):
                for window in islice(coming, len(windows) + (0 if number else SAMPLES_AHEAD)):
                    fetcher.fetch_window(*self._windows[window])
                fetcher.tell_workers()
                yield [partial(self._describe, window) for window in windows or [None]]

    def _describe(self, window: int | None, attempt: int) -> Description:
        if window is None or attempt:
            return describe_filler(self._mixture, self.dataset_index)
        dataset, episode, start = self._windows[window]
        reader = WindowReader(self._mixture.datasets[dataset], episode)
        return describe(self._mixture, dataset, reader, start, position=window)


def validation_groups(mixture: BoundMixture) -> dict[str, list[int]]:
    """By name, the datasets of each validation loader."""
    held = [index for index, dataset in enumerate(mixture.datasets) if dataset.validation.count]
    if mixture.recipe.validation.loaders == "dataset":
        return {mixture.datasets[index].name: [index] for index in held}
    groups: dict[str, list[int]] = {}
    for number, indices in groupby(held, lambda index: mixture.datasets[index].entry.group):
        members, entry = list(indices), mixture.recipe.datasets[number]
        first = mixture.datasets[members[0]]
        # A glob is called after the last folder before its pattern.
        folder = PurePath(re.split(r"[*?[]", entry.path)[0] + "x").parent.name
        name = first.name if first.entry.path == entry.path else entry.name or folder
        groups[f"{name}-{number}" if name in groups else name] = members
    return groups
