"""Where an episode's frames are, and how they are read."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, TypeVar

import numpy as np

from cotrain.errors import DataFault
from cotrain.media.clip import Clip
from cotrain.media.orientation import Orientation
from cotrain.storage.file import File

Result = TypeVar("Result")


@dataclass(frozen=True)
class Frames:
    """One camera's pictures for the rows asked for."""

    clip: Clip
    real: np.ndarray  # bool [rows]: false where the frame is missing and the one before stands in
    adjustment: str | None = None  # what had to be tolerated, worded alike for every file that needs it
    upright: Orientation = field(default_factory=Orientation)  # what the file asks for; `clip` is as stored

    def take(self, indices: np.ndarray) -> Self:
        return replace(self, clip=self.clip.take(indices), real=self.real[indices])


class EpisodeRows(NamedTuple):
    """What the index knows of the rows that the frames belong to."""

    length: int
    fps: float
    first_row: int  # in the table's file
    trusts_video_times: bool = False  # where a shared video's frames do not add up to its episodes' rows


@dataclass(frozen=True)
class Footage(ABC):
    """One camera's frames for one episode. Its methods raise `DataFault` for a bad file."""

    file: File

    @abstractmethod
    def read(self, rows: np.ndarray, episode: EpisodeRows) -> Frames:
        """`rows` is int64, strictly rising."""

    def fetch(self, rows: np.ndarray, episode: EpisodeRows) -> None:
        """Read the bytes of a remote file that `read` will, so that they are cached. It need decode nothing."""
        self.read(rows, episode)

    @property
    def place(self) -> tuple[object, ...] | None:
        """Numbers or texts that say which of the file's pictures these are. A change makes stored latents stale.

        With None, the episode's number stands in.
        """
        return None

    def examine(self, episode: EpisodeRows) -> str | None:
        """Check cheaply that the frames are there to the episode's end. Returns any `Frames.adjustment`."""
        return self.read(np.array([episode.length - 1]), episode).adjustment


class Track(NamedTuple):
    """Footage, with all that it takes to read it."""

    footage: Footage
    episode: EpisodeRows

    def read(self, rows: np.ndarray) -> Frames:
        """`rows` is int64, and may repeat."""
        distinct, indices = np.unique(rows, return_inverse=True)
        return self._twice(lambda: self.footage.read(distinct, self.episode)).take(indices)

    def fetch(self, rows: np.ndarray) -> None:
        self.footage.fetch(np.unique(rows), self.episode)

    def examine(self) -> str | None:
        return self._twice(lambda: self.footage.examine(self.episode))

    def _twice(self, read: Callable[[], Result]) -> Result:
        """A decoder may report a failed allocation as invalid data. Bad bytes are bad twice, and a shortage passes."""
        try:
            return self.footage.file.reading(read)
        except DataFault:
            pass  # leaving the handler frees the first try's frames
        return self.footage.file.reading(read)
