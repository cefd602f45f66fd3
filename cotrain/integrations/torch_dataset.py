"""The stream as a plain torch dataset, for trainers that bring their own DataLoader."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch.utils.data import Dataset

from cotrain.errors import CotrainError
from cotrain.loader.distributed import Ranks
from cotrain.loader.frame_cache import FrameCache
from cotrain.loader.metrics import FaultLog
from cotrain.loader.prefetch import frame_cache_for
from cotrain.loader.sample import SampleLoader
from cotrain.loader.validation import held_out_samples, nothing_held_out
from cotrain.mixture.fine_tuning import load_recipe
from cotrain.mixture.mixture import BoundMixture
from cotrain.recipe.loading import MixtureLike
from cotrain.samples.assembly import Sample
from cotrain.samples.collate import CotrainCollator
from cotrain.sampling.sampler import SampleIndex
from cotrain.stores.recipe_stores import Stores

if TYPE_CHECKING:
    from transformers import TrainerCallback

log = logging.getLogger(__name__)

_EPOCH, _SERVED = range(2)  # what a dataset shares with its copies in a DataLoader's workers
_UNTOLD = -1
_FIX = "Call dataset.set_epoch(n) before each epoch; under transformers.Trainer, pass callbacks=[dataset.callback()]."


class CotrainDataset(Dataset[Sample]):
    """Samples by index, for a stock `DataLoader` or `transformers.Trainer`.

    Sample `i` of epoch 0 is the stream's at position `i`.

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
        self.recipe = load_recipe(recipe, overrides)
        if self.recipe.batching == "by_shape":
            raise CotrainError(
                "`batching: by_shape` needs cotrain to make the batches.",
                "Use CotrainStream, CotrainDataModule or CotrainTrainer.",
            )
        self._mixture = mixture = BoundMixture.open(self.recipe)
        self._stores = Stores.open(mixture)
        if self._stores.text or self._stores.latents:
            self._stores.check(mixture, self.collator().tokenizer)
        mixture = self._stores.served(mixture)
        self._loader = SampleLoader(mixture, self._stores.latents)
        self._sampler, self._faults = mixture.sampler(), FaultLog(mixture)
        if split == "train":
            self._loader.frame_cache = frame_cache_for(self._loader, Ranks.of_process(), mixture.mean_shares)
        self._held_out = _held_out_windows(mixture) if split == "validation" else []
        windows = len(self._held_out) or sum(starts.count for starts in mixture.training_starts)
        self._length = windows if length is None else length
        self._shared = torch.tensor([_UNTOLD, 0]).share_memory_()
        self._world_size = Ranks.of_process().world_size
        if split == "train" and any(entry.schedule for entry in self.recipe.datasets):
            log.warning(
                "A `schedule` follows the index, so under a shuffling sampler, such as transformers.Trainer's, it "
                "moves only from one epoch of %d samples to the next. Use CotrainTrainer, a sampler that does not "
                "shuffle (the samples are shuffled already), or a short `length`.",
                self._length,
            )

    def collator(self) -> CotrainCollator:
        """The collator that the recipe describes."""
        collator = self._stores.collator(self.recipe)
        self._mixture.check_templates(collator.tokenizer)
        return collator

    def callback(self) -> "TrainerCallback":
        """Calls `set_epoch` for `transformers.Trainer`, which does not on several ranks or after a resume."""
        from cotrain.integrations.transformers.trainer import EpochCallback  # slow to import

        return EpochCallback(self.set_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Move on to fresh samples, in running workers too. A second epoch without this is an error."""
        self._shared[:] = torch.tensor([epoch, 0])

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Sample:
        index = range(self._length)[index]
        position = max(int(self._shared[_EPOCH]), 0) * self._length + index
        window = self._held_out[index] if self._held_out else self._sampler[position]
        return self._faults.checked(self._loader.load_sample(window))

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        """What a DataLoader calls."""
        if not self._held_out:
            self._refuse_repeats(len(indices))
        return [self[index] for index in indices]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._shared.share_memory_()  # a plain pickle makes a private copy
        self._loader.frame_cache = FrameCache()  # only forked workers share one, and each would take the whole budget

    def _refuse_repeats(self, samples: int) -> None:
        epoch, served = self._shared.tolist()
        self._shared[_SERVED] += samples
        if epoch == _UNTOLD and not served:  # a resumed run cannot be told from a new one
            log.warning("CotrainDataset was not told the epoch, so it serves epoch 0. %s", _FIX)
        # A look at the loader takes some samples twice, and a sampler fills each rank's share up to whole batches.
        share = self._length / self._world_size + samples if epoch == _UNTOLD else self._length
        if served + samples > 1.5 * min(share, self._length):
            raise CotrainError(f"CotrainDataset would repeat epoch {max(epoch, 0)}, augmentation included.", _FIX)


def _held_out_windows(mixture: BoundMixture) -> list[SampleIndex]:
    windows = [index for number in range(len(mixture.datasets)) for index in held_out_samples(mixture, [number])]
    if not windows:
        raise nothing_held_out()
    return windows
