"""When each frame of a video file is shown, and which frame belongs to each row of an episode."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cotrain.errors import DataFault

_SAME_RATE = 0.02  # 29.97 and 30 fps are one rate


@dataclass(frozen=True)
class Timeline:
    """Presentation times in the stream's ticks: evenly spaced, or listed one by one."""

    tick_s: float
    count: int
    first: int
    step: int = 0
    listed: np.ndarray | None = None  # int64 [count], rising

    def ticks(self, frames: np.ndarray) -> np.ndarray:
        return self.first + frames * self.step if self.listed is None else self.listed[frames]

    def nearest(self, seconds: np.ndarray) -> np.ndarray:
        """The frames nearest these times since the first frame; `count` for a time past the end."""
        ticks = np.asarray(seconds) / self.tick_s
        if self.listed is None:
            return np.clip(np.floor(ticks / self.step + 0.5), 0, self.count).astype(np.int64)
        last_step = np.diff(self.listed[-2:]).sum() or 1
        times = np.append(self.listed, self.listed[-1] + last_step) - self.first
        return np.searchsorted((times[:-1] + times[1:]) / 2, ticks, side="right")

    def seconds_between(self, frame: int, later: int) -> float:
        return float(np.diff(self.ticks(np.array([frame, later])))[0]) * self.tick_s


@dataclass(frozen=True)
class Segment:
    """Where metadata puts an episode in a file that it shares. Times are seconds."""

    start_s: float
    stop_s: float = math.nan  # NaN if not given
    stop_is_last_frame: bool = False  # rather than one past it
    next_start_s: float = math.inf  # of the following episode in the file
    file_start_s: float = 0.0  # of the file's first episode


@dataclass(frozen=True)
class Alignment:
    frames: np.ndarray  # int64 [rows], never falling: frame numbers in the file
    real: np.ndarray  # bool [rows]
    adjustment: str | None


def align(
    timeline: Timeline,
    segment: Segment | None,
    *,
    rows: np.ndarray,
    length: int,
    fps: float,
    timestamps: Callable[[], np.ndarray],
) -> Alignment:
    """Row k shows the episode's k-th frame, unless the video really runs at another rate than the table."""
    first, stop = _episode_frames(timeline, segment) if segment else (0, timeline.count)
    count = stop - first
    ratio = (count - 1) / timeline.seconds_between(first, stop - 1) / fps if count > 1 else 1.0
    if abs(ratio - 1) > _SAME_RATE and abs(count - length * ratio) < abs(count - length) and count != length - 1:
        seconds = timestamps()
        if not (np.isfinite(seconds).all() and (np.diff(seconds) > 0).all()):
            raise DataFault(f"it runs at {ratio * fps:.4g} fps, not {fps:g}, and the table's timestamps do not rise.")
        since_start = timeline.seconds_between(0, first) + seconds - seconds[0]
        frames, last_needed = timeline.nearest(since_start[rows]), timeline.nearest(since_start[-2:])[0]
        adjustment: str | None = "the video's rate differs from the table's, so frames are matched by timestamp"
        if ratio < 1:  # a slower video's last frame lasts through several rows
            lasts_until = timeline.seconds_between(0, stop - 1) + 1 / (ratio * fps)
            frames = np.where(since_start[rows] < lasts_until, np.minimum(frames, stop - 1), frames)
            last_needed -= 1
    else:
        frames, last_needed = first + rows, first + length - 2
        adjustment = None
        if count > length:
            adjustment = "the video is longer than the table; its extra frames are ignored"
        elif count < length:
            adjustment = "the video is one frame short; the frame before stands in, with frame_mask false"
    if count < 1 or last_needed >= stop:
        raise DataFault(f"it holds {max(count, 0)} frames for an episode of {length} rows.")
    return Alignment(np.minimum(frames, stop - 1), frames < stop, adjustment)


def _episode_frames(timeline: Timeline, segment: Segment) -> tuple[int, int]:
    """The episode's first frame, and one past its last."""
    # Times count from the first frame, unless the file's first episode shows that they are the stream's own.
    first_s = timeline.first * timeline.tick_s
    frame_s = timeline.seconds_between(0, min(1, timeline.count - 1))
    origin_s = first_s if abs(segment.file_start_s - first_s) < frame_s / 2 else 0.0
    first, limit = timeline.nearest(np.array([segment.start_s, segment.next_start_s]) - origin_s).tolist()
    if not segment.stop_s > segment.start_s:
        return first, limit
    stop = int(timeline.nearest(np.array(segment.stop_s - origin_s)))
    # What follows is the surer guide; the stated end matters where an episode was removed from the metadata.
    return first, limit if limit - stop <= 1 else stop + segment.stop_is_last_frame
