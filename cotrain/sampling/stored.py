"""The starts of a run that draws from stored windows, and not from every window."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from cotrain.sampling.windows import Starts

ROWS = 2**40  # a stored start is its row, plus so many for each number of its augmentation


class StoredSet(NamedTuple):
    every: int  # of a span's valid starts, every so many
    augmentations: int  # of each; with none, it is stored once, as evaluation shows it

    def __str__(self) -> str:
        each = f"{self.augmentations} augmentation(s) of each" if self.augmentations else "with no augmentation"
        return f"1 start in {self.every}, {each}"

    @property
    def numbers(self) -> np.ndarray:
        """int64: of each start's augmentations, where 0 is the evaluation view."""
        return np.arange(1, self.augmentations + 1) if self.augmentations else np.zeros(1, np.int64)


@dataclass(frozen=True)
class StoredStarts(Starts):
    """Each stored window counts as one step, so that a pass gives each once."""

    stored: StoredSet

    @classmethod
    def thinned(cls, starts: Starts, stored: StoredSet) -> Self:
        counts = -(-starts.valid_counts // stored.every) * len(stored.numbers)
        return cls(**vars(replace(starts, step_totals=counts.cumsum(), count=int(counts.sum()))), stored=stored)

    def windows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """int64 [count] each: episodes, starts and augmentations."""
        starts = np.concatenate([np.zeros(0, np.int64), *map(self._valid, range(len(self.episodes)))])
        return self.episodes.repeat(np.diff(self.step_totals, prepend=0)), starts % ROWS, starts // ROWS

    def by_phase(self, span: int) -> np.ndarray:
        return self._valid(span)

    def _valid(self, span: int) -> np.ndarray:
        return (super()._valid(span)[:: self.stored.every] + ROWS * self.stored.numbers[:, None]).ravel()
