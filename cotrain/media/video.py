"""Footage in a video file: an episode's frames, or a range of frames where no table says what the rows are."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from cotrain.errors import DataFault
from cotrain.media.alignment import Alignment, align
from cotrain.media.decoding import find_frames, read_frames
from cotrain.media.footage import EpisodeRows, Footage, Frames
from cotrain.media.timeline import REORDERED_FRAMES, Segment, Timeline
from cotrain.storage.file import RESTORE

TIE_S = 1e-6  # halfway between two frames the later is taken, however the times were rounded


@dataclass(frozen=True)
class Video(Footage):
    """A video file that holds one episode, or with `segment` several. Row k shows the episode's k-th frame."""

    segment: Segment | None = None
    # Reads each row's time, as float64 [length] in seconds. Without it, rows are 1 / fps apart.
    timestamps: Callable[[EpisodeRows], np.ndarray] | None = None

    @property
    def place(self) -> tuple[object, ...]:
        return (self.segment.start_s, self.segment.stop_s) if self.segment else ()

    def read(self, rows: np.ndarray, episode: EpisodeRows) -> Frames:
        return read_frames(self.file, partial(self._align, rows, episode))

    def fetch(self, rows: np.ndarray, episode: EpisodeRows) -> None:
        find_frames(self.file, partial(self._align, rows, episode))

    def examine(self, episode: EpisodeRows) -> str | None:
        # With B-frames, the last packet of a file is not its last frame's.
        ending = np.arange(max(0, episode.length - REORDERED_FRAMES - 1), episode.length)
        return find_frames(self.file, partial(self._align, ending, episode)).adjustment

    def _align(self, rows: np.ndarray, episode: EpisodeRows, timeline: Timeline) -> Alignment:
        def timestamps() -> np.ndarray:
            return self.timestamps(episode) if self.timestamps else np.arange(episode.length) / episode.fps

        try:
            if self.segment and math.isnan(self.segment.start_s):
                raise DataFault("the episode's from_timestamp is missing, or is another episode's too.")
            return align(
                timeline,
                self.segment,
                rows=rows,
                length=episode.length,
                fps=episode.fps,
                timestamps=timestamps,
                trusts_times=episode.trusts_video_times,
            )
        except DataFault as fault:
            if fault.file:  # the table's
                raise
            raise DataFault(fault.cause, fault.advice or RESTORE, file=self.file) from None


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
