"""Footage that the episode list does not locate. It fails when it is read, as a missing video does."""

from dataclasses import dataclass

import numpy as np

from cotrain.errors import DataFault
from cotrain.media.footage import EpisodeRows, Footage, Frames


@dataclass(frozen=True)
class Unlocated(Footage):
    cause: str
    advice: str

    def read(self, rows: np.ndarray, episode: EpisodeRows) -> Frames:
        raise DataFault(self.cause, self.advice).about(file=str(self.file))
