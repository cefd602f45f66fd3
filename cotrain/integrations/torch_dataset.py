"""The stream as a plain torch dataset, for trainers that bring their own DataLoader."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch.utils.data import Dataset

from cotrain.errors import CotrainError
from cotrain.mixture.mixture import BoundMixture
from cotrain.recipe.loading import MixtureLike, load_mixture
from cotrain.samples.assembly import Sample
from cotrain.samples.collator import CotrainCollator
from cotrain.samples.describing import Description, describe, describe_filler
from cotrain.samples.reading import WindowReader
from cotrain.stores.opening import Stores
from cotrain.stream.faults import FaultLog
from cotrain.stream.requests import lone_sample
from cotrain.stream.training import TrainingSamples

if TYPE_CHECKING:
    from transformers import TrainerCallback

log = logging.getLogger(__name__)

_EPOCH, _SERVED, _WARNINGS = range(3)  # what a dataset shares with its copies in a DataLoader's workers
_UNTOLD = -1
_FIX = "Call dataset.set_epoch(n) before each epoch; under transformers.Trainer, pass callbacks=[dataset.callback()]."


class CotrainDataset(Dataset[Sample]):
    """Samples by index, for a stock `DataLoader` or `transformers.Trainer`.

    A sampler may ask for any index at any time, so windows are independent and share no decoding.

    Args:
        recipe: A recipe file, a dataset folder, or the recipe's keys.
        split: "validation" gives the fixed windows of the held-out episodes, dataset after dataset.
        length: Samples in a training epoch; by default as many as the mixture has windows.
        overrides: Top-level recipe keys.
    """

    def __init__(
        self,
        recipe: MixtureLike | None = None,
        *,
        split: Literal["train", "validation"] = "train",
        length: int | None = None,
        **overrides: Any,
    ) -> None:
        if split not in ("train", "validation"):
            raise CotrainError(f"There is no split {split!r}.", "Choose 'train' or 'validation'.")
        if split == "validation" and length is not None:
            raise CotrainError("`length` is for the training split.", "Set validation.max_windows instead.")
        loaded = load_mixture(recipe, overrides)
        self.recipe = loaded.with_changes(sampling=loaded.sampling.with_changes(windows_per_visit=1))
        self._mixture = mixture = BoundMixture.open(self.recipe)
        self._stores = Stores.open(mixture)
        if self._stores.text or self._stores.latents:
            self._stores.check(mixture, self.collator().tokenizer)
        self._stores.serve(mixture)
        self._samples = TrainingSamples(mixture, mixture.plan(self.recipe.sampling.order, lanes=1))
        self._faults = FaultLog(mixture)
        self._held_out = _held_out_windows(mixture) if split == "validation" else []
        windows = len(self._held_out) or sum(starts.count for starts in mixture.training_starts)
        self._length = windows if length is None else length
        self._shared = torch.tensor([_UNTOLD, 0, 0]).share_memory_()
        if split == "train" and any(entry.schedule for entry in self.recipe.datasets):
            log.warning(
                "A `schedule` follows the index, so under a shuffling sampler, such as transformers.Trainer's, it "
                "moves only from one epoch of %d samples to the next. Use CotrainTrainer, a sampler that does not "
                "shuffle (the samples are shuffled already), or a short `length`.",
                self._length,
            )

    def collator(self) -> CotrainCollator:
        """The collator that the recipe describes."""
        return self._stores.collator(self.recipe)

    def callback(self) -> "TrainerCallback":
        """Calls `set_epoch` for `transformers.Trainer`, which does not on several ranks or after a resume."""
        from cotrain.integrations.transformers.epochs import EpochCallback  # slow to import

        return EpochCallback(self.set_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Move on to fresh samples, in running workers too. Without this, each epoch repeats the first."""
        if epoch != self._shared[_EPOCH]:
            self._shared[:] = torch.tensor([epoch, 0, 0])

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Sample:
        index = range(self._length)[index]
        if self._held_out:
            return lone_sample(
                self.recipe, partial(self._describe_held_out, *self._held_out[index]), self._faults, self._stores
            )
        position = max(int(self._shared[_EPOCH]), 0) * self._length + index
        return lone_sample(self.recipe, partial(self._samples.describe, position), self._faults, self._stores)

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        """What a DataLoader calls."""
        if not self._held_out:
            self._warn_of_repeats(len(indices))
        return [self[index] for index in indices]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._shared.share_memory_()  # a plain pickle makes a private copy

    def _warn_of_repeats(self, samples: int) -> None:
        epoch, served, warnings = self._shared.tolist()
        self._shared[_SERVED] += samples
        if served >= self._length and warnings < 2:
            self._shared[_WARNINGS] = 2
            log.warning("CotrainDataset is repeating epoch %d, augmentation included. %s", max(epoch, 0), _FIX)
        elif epoch == _UNTOLD and not warnings:  # a resumed run cannot be told from a new one
            self._shared[_WARNINGS] = 1
            log.warning("CotrainDataset was not told the epoch, so a later or resumed one repeats epoch 0. %s", _FIX)

    def _describe_held_out(self, dataset: int, position: int, episode: int, start: int, attempt: int) -> Description:
        if attempt:
            return describe_filler(self._mixture, dataset)
        reader = WindowReader(self._mixture.datasets[dataset], episode)
        return describe(self._mixture, dataset, reader, start, position=position)


def _held_out_windows(mixture: BoundMixture) -> list[tuple[int, int, int, int]]:
    """Each as its dataset, its place among that dataset's windows, its episode and its start."""
    windows = [
        (index, position, episode, start)
        for index, dataset in enumerate(mixture.datasets)
        if dataset.validation.count
        for position, (episode, start) in enumerate(dataset.validation.evenly(mixture.recipe.validation.max_windows))
    ]
    if not windows:
        raise CotrainError("No episode is held out to evaluate.", "Set validation.fraction, or `validation_episodes`.")
    return windows
