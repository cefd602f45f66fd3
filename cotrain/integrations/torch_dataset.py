"""The stream as a plain torch dataset, for trainers that bring their own DataLoader."""

from functools import partial
from typing import Any

from torch.utils.data import Dataset

from cotrain.mixture.mixture import BoundMixture
from cotrain.recipe.loading import MixtureLike, load_mixture
from cotrain.samples.assembly import Sample
from cotrain.samples.collator import CotrainCollator, collator_for
from cotrain.stream.faults import FaultLog
from cotrain.stream.requests import lone_sample
from cotrain.stream.training import TrainingSamples


class CotrainDataset(Dataset[Sample]):
    """Training samples by index, for a stock `DataLoader` or `transformers.Trainer`.

    A sampler may ask for any index at any time, so windows are independent and share no decoding.

    Args:
        recipe: A recipe file, a dataset folder, or the recipe's keys.
        length: Samples in an epoch; by default as many as the mixture has windows.
        overrides: Top-level recipe keys.
    """

    def __init__(self, recipe: MixtureLike | None = None, *, length: int | None = None, **overrides: Any) -> None:
        loaded = load_mixture(recipe, overrides)
        self.recipe = loaded.with_changes(sampling=loaded.sampling.with_changes(windows_per_visit=1))
        mixture = BoundMixture.open(self.recipe)
        mixture.probe_cameras()
        self._samples = TrainingSamples(mixture, mixture.plan(self.recipe.sampling.order, lanes=1))
        self._faults = FaultLog(mixture)
        self._length = sum(dataset.training.count for dataset in mixture.datasets) if length is None else length
        self._epoch = 0

    def collator(self) -> CotrainCollator:
        """The collator that the recipe describes."""
        return collator_for(self.recipe)

    def set_epoch(self, epoch: int) -> None:
        """Move on to fresh samples. Without this, each epoch repeats the first, augmentation included."""
        self._epoch = epoch

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Sample:
        position = self._epoch * self._length + range(self._length)[index]
        return lone_sample(self.recipe, partial(self._samples.describe, position), self._faults)
