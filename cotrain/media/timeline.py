"""When each frame of a video file is shown, and which of them are one episode's."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cotrain.lazy import cached_property

REORDERED_FRAMES = 16  # the most by which a codec stores a frame out of order


@dataclass(frozen=True)
class Timeline:
    tick_s: float
    ticks: np.ndarray  # int64 [frames], strictly rising: presentation times
    lead_in: int = 0  # frames shown before the first keyframe, which a cut may have left undecodable
    decodes_from_zero: bool = True  # then a first time above zero is only the delay that B-frames need

    def __len__(self) -> int:
        return len(self.ticks)

    @cached_property
    def step(self) -> float:
        """The usual number of ticks from one frame to the next."""
        return float(np.median(np.diff(self.ticks))) if len(self) > 1 else 1.0

    @property
    def pause_s(self) -> float:
        """Before the first frame. It may be the clock's offset, or frames that were dropped."""
        return 0.0 if self.decodes_from_zero else float(self.ticks[0] * self.tick_s)

    def seconds(self, frames: int | slice) -> np.ndarray:
        """Since the first frame."""
        return np.asarray((self.ticks[frames] - self.ticks[0]) * self.tick_s)

    def first_from(self, seconds: float) -> int:
        """The frame nearest this time or, in a gap, the next. Past the end it is the number of frames."""
        tick = self.ticks[0] + seconds / self.tick_s - self.step / 2
        return len(self) if tick >= self.ticks[-1] else int(np.searchsorted(self.ticks, math.floor(tick), "right"))


@dataclass(frozen=True)
class Segment:
    """Where metadata puts an episode in a file that it shares. Times are seconds."""

    start_s: float
    stop_s: float = math.nan  # NaN if not given
    stop_is_last_frame: bool = False  # rather than one past it
    next_start_s: float = math.inf  # of the following episode in the file
    file_start_s: float = 0.0  # of the file's first episode
    file_stop_s: float = math.nan  # one frame past the file's last episode; NaN if not known, or if there is only one
    rows_before: int = 0  # of the file's earlier episodes
    file_rows: int = 0  # of all its episodes


class Extent(NamedTuple):
    """An episode's frames in its file."""

    first: int
    stop: int  # one past the last
    late_s: float = 0.0  # from the episode's start to its first frame
    surplus: int = 0  # frames by which the whole file outlasts its episodes; negative if it falls short


def extent_of(timeline: Timeline, segment: Segment | None, length: int) -> Extent:
    if segment is None:
        has_rows_for_lead_in = length > len(timeline) - timeline.lead_in
        return Extent(0 if has_rows_for_lead_in else timeline.lead_in, len(timeline))
    # Times count from the first frame, unless the file's first episode shows that they are the stream's own.
    first_s, frame_s = timeline.ticks[0] * timeline.tick_s, timeline.step * timeline.tick_s
    origin_s = first_s if abs(segment.file_start_s - first_s) < frame_s / 2 else 0.0
    surplus = 0
    if len(timeline) > 1 and not math.isnan(segment.file_stop_s):
        surplus = round((float(timeline.seconds(-1)) + origin_s - segment.file_stop_s) / frame_s + 1)
    if surplus and len(timeline) == segment.file_rows:  # every frame is there, and only the clocks differ
        return Extent(segment.rows_before, min(segment.rows_before + length, len(timeline)))
    if surplus < 0 and not origin_s and round(timeline.pause_s / frame_s) == -surplus:  # its first frames were dropped
        origin_s, surplus = first_s, 0

    first, stop = (timeline.first_from(seconds - origin_s) for seconds in (segment.start_s, segment.next_start_s))
    if segment.stop_s > segment.start_s:
        stated = timeline.first_from(segment.stop_s - origin_s)
        # What follows is the surer guide; the stated end matters where an episode was removed from the metadata.
        stop = stop if stop - stated <= 1 else stated + segment.stop_is_last_frame
    late_s = float(timeline.seconds(first)) + origin_s - segment.start_s if first < stop else 0.0
    return Extent(first, stop, late_s if late_s > frame_s / 2 else 0.0, surplus)
