"""The stream as a plain torch dataset, for trainers that bring their own DataLoader."""

from typing import Any

import numpy as np
from torch.utils.data import Dataset

from cotrain.loading.corpus import Corpus
from cotrain.loading.excerpts import OpenVisits
from cotrain.loading.faults import FaultLog
from cotrain.loading.samples import training_sample
from cotrain.recipe.loading import MixtureLike, load_mixture
from cotrain.recipe.mixture import Mixture
from cotrain.sampling.plan import Plan
from cotrain.text.tokenizer import Tokenizer, load_tokenizer
from cotrain.transforms.assembly import Sample
from cotrain.transforms.collator import CotrainCollator


def collator_for(recipe: Mixture, tokenizer: Tokenizer | None = None) -> CotrainCollator:
    return CotrainCollator(
        tokenizer or load_tokenizer(recipe.tokenizer),
        has_real_action_as_column=recipe.has_real_action_as_column,
        trim_padding=recipe.window.short == "trim",
    )


def empty_canvas(recipe: Mixture) -> np.ndarray:
    return np.empty((recipe.window.frames, recipe.video.height, recipe.video.width, 3), np.uint8)


def lone_sample(corpus: Corpus, plan: Plan, position: int, faults: FaultLog) -> Sample:
    """The training sample at a position, read on its own."""
    built = training_sample(corpus, plan, OpenVisits(0), position, empty_canvas(corpus.recipe))
    faults.record(built.incidents)
    assert built.sample  # the fault log raises before a chain of stand-ins gives up
    return built.sample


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
        self._corpus = Corpus.open(self.recipe)
        self._corpus.probe_cameras()
        self._plan, self._faults = self._corpus.plan(lanes=1), FaultLog(self._corpus)
        self._length = sum(source.training.count for source in self._corpus.sources) if length is None else length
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
        return lone_sample(self._corpus, self._plan, position, self._faults)
