"""The stream in the shape of a DataLoader, which is what the Trainer can skip into when it resumes mid-epoch."""

import math
from collections.abc import Sequence

import torch
from torch.utils.data import DataLoader, Dataset

from cotrain.loader.stream import CotrainStream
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
    """An epoch is rounded up to whole optimizer steps, as the Trainer would cut the last one short."""
    accumulation, world_size = stream.consumer.accumulation, stream.consumer.ranks.world_size
    samples = math.ceil(stream.batches_per_epoch / accumulation) * accumulation * stream.batch_size
    return DataLoader(
        _Epoch(stream, samples * world_size),
        batch_size=stream.batch_size,
        sampler=range(samples),
        collate_fn=lambda batch: batch,
        generator=torch.Generator(),  # or starting an epoch would draw from the model's
    )
