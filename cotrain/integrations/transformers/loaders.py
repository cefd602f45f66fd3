"""The stream and the held-out episodes, in the shapes in which the Trainer takes them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from cotrain.loader.distributed import from_every_rank
from cotrain.loader.stream import CotrainStream
from cotrain.loader.validation import EvaluationLoader
from cotrain.samples.collator import Batch


class _Epoch(Dataset[Batch]):
    """Any indices give the stream's next batch, so those that are skipped cost nothing."""

    def __init__(self, stream: CotrainStream, samples: int) -> None:
        self._stream, self._samples = stream, samples

    def __len__(self) -> int:
        """Over all ranks, as the Trainer counts examples."""
        return self._samples

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        return next(self._stream)


def epoch_loader(stream: CotrainStream) -> DataLoader[Batch]:
    """A DataLoader is what the Trainer can skip into when it resumes mid-epoch.

    An epoch is rounded up to whole optimizer steps, as the Trainer would cut the last one short.
    """
    accumulation, world_size = stream.consumer.accumulation, stream.consumer.ranks.world_size
    samples = math.ceil(stream.batches_per_epoch / accumulation) * accumulation * stream.batch_size
    return DataLoader(
        _Epoch(stream, samples * world_size),
        batch_size=stream.batch_size,
        sampler=range(samples),
        collate_fn=lambda batch: batch,
        generator=torch.Generator(),  # or starting an epoch would draw from the model's
    )


class HeldOut:
    """One evaluation: this rank's batches of every dataset, and the scores that the model gave them."""

    def __init__(self, loaders: Sequence[EvaluationLoader]) -> None:
        self._loaders = loaders
        self._scores: list[tuple[str, int, dict[str, float]]] = []  # for each batch: its dataset, samples and scores
        self._latest = "", 0  # the dataset and the real samples of the batch last given

    def __len__(self) -> int:
        return sum(map(len, self._loaders))

    def __iter__(self) -> Iterator[Batch]:
        for loader in self._loaders:
            for batch in loader:
                real = batch["position"] >= 0
                self._latest = loader.name, int(real.sum())
                # A batch of fillers alone is still run, as a sharded model needs every rank in each forward pass.
                yield batch if real.all() or not real.any() else {key: value[real] for key, value in batch.items()}

    def record(self, loss: torch.Tensor, outputs: Any) -> None:
        """The latest batch's loss, and every other output that is a single number."""
        dataset, samples = self._latest
        if not samples:
            return
        named = outputs.items() if isinstance(outputs, Mapping) else ()
        scores = {name: value for name, value in named if isinstance(value, torch.Tensor) and value.ndim == 0}
        self._scores.append(
            (dataset, samples, {name: float(value) for name, value in (scores | {"loss": loss.mean()}).items()})
        )

    def means(self) -> tuple[dict[str, float], int]:
        """`SCORE` and `DATASET_SCORE`, and the number of samples. Every rank must call this."""
        batches = list(chain.from_iterable(from_every_rank(self._scores)))
        weighted = defaultdict(list)
        for dataset, samples, scores in batches:
            for name, value in scores.items():
                weighted[name].append((value, samples))
                weighted[f"{dataset}_{name}"].append((value, samples))
        means = {name: fmean(*zip(*pairs, strict=True)) for name, pairs in weighted.items()}
        return means, sum(samples for _, samples, _ in batches)
