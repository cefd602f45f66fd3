"""Footage in a range of a video's frames, where no table says what the rows are."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from cotrain.errors import DataFault
from cotrain.media.alignment import Alignment
from cotrain.media.decoding import find_frames, read_frames
from cotrain.media.footage import EpisodeRows, Footage, Frames
from cotrain.media.timeline import REORDERED_FRAMES, Timeline
from cotrain.storage.file import RESTORE

TIE_S = 1e-6  # halfway between two frames the later is taken, however the times were rounded


@dataclass(frozen=True)
class VideoRange(Footage):
    """Row k shows frame `first` + k or, with `row_s`, the frame nearest to k × `row_s` seconds after `first`."""

    first: int
    stop: int  # one past the last frame
    row_s: float | None = None

    @property
    def place(self) -> tuple[object, ...]:
        return self.first, self.stop, self.row_s

    def read(self, rows: np.ndarray, episode: EpisodeRows) -> Frames:
        return read_frames(self.file, partial(self._align, rows))

    def fetch(self, rows: np.ndarray, episode: EpisodeRows) -> None:
        find_frames(self.file, partial(self._align, rows))

    def examine(self, episode: EpisodeRows) -> str | None:
        ending = np.arange(max(0, episode.length - REORDERED_FRAMES - 1), episode.length)
        return find_frames(self.file, partial(self._align, ending)).adjustment

    def _align(self, rows: np.ndarray, timeline: Timeline) -> Alignment:
        if len(timeline) < self.stop:
            raise DataFault(f"it holds {len(timeline)} frames, and had {self.stop} at set-up.", RESTORE, file=self.file)
        frames = rows
        if self.row_s is not None:
            seconds = timeline.seconds(slice(self.first, self.stop)) - timeline.seconds(self.first)
            frames = np.searchsorted((seconds[:-1] + seconds[1:]) / 2, rows * self.row_s + TIE_S)
        return Alignment(self.first + frames, np.ones(len(rows), bool), None)
