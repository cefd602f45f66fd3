"""Which frame of a video each row of an episode shows. It depends on the whole episode, never on the rows asked for."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from cotrain.cached_property import cached_property
from cotrain.errors import DataFault

REORDERED_FRAMES = 16  # the most by which a codec stores a frame out of order

WRONG_TOTAL = (
    "the frames of a shared video do not add up to its episodes' rows, so its later episodes may be out of step"
)
_LONGER = "the video is longer than the table; its extra frames are ignored"
_ONE_SHORT = "the video is one frame short; the frame before stands in, with frame_mask false"
_OTHER_RATE = "the video's rate differs from the table's, so frames are matched by timestamp"
_DROPPED_FRAMES = "the video's times show dropped frames; the frame before stands in, with frame_mask false"
_DROPPED_ROWS = "the table's timestamps show dropped rows; their frames are passed over"

_SAME_RATE = 0.02  # 29.97 and 30 fps are one rate
_ON_THE_BEAT = 0.1  # in frames: how far a step may be from a whole number of them
_FEW_FRAMES = 5
_FARTHEST = 0.75  # in frames or rows, whichever last longer: how far a frame may be from the row that it belongs to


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


class FrameRange(NamedTuple):
    """An episode's frames in its file."""

    first: int
    stop: int  # one past the last
    late_s: float = 0.0  # from the episode's start to its first frame
    surplus: int = 0  # frames by which the whole file outlasts its episodes; negative if it falls short


def extent_of(timeline: Timeline, segment: Segment | None, length: int) -> FrameRange:
    if segment is None:
        has_rows_for_lead_in = length > len(timeline) - timeline.lead_in
        return FrameRange(0 if has_rows_for_lead_in else timeline.lead_in, len(timeline))
    # Times count from the first frame, unless the file's first episode shows that they are the stream's own.
    first_s, frame_s = timeline.ticks[0] * timeline.tick_s, timeline.step * timeline.tick_s
    origin_s = first_s if abs(segment.file_start_s - first_s) < frame_s / 2 else 0.0
    surplus = 0
    if len(timeline) > 1 and not math.isnan(segment.file_stop_s):
        surplus = round((float(timeline.seconds(-1)) + origin_s - segment.file_stop_s) / frame_s + 1)
    if surplus and len(timeline) == segment.file_rows:  # every frame is there, and only the clocks differ
        return FrameRange(segment.rows_before, min(segment.rows_before + length, len(timeline)))
    if surplus < 0 and not origin_s and round(timeline.pause_s / frame_s) == -surplus:  # its first frames were dropped
        origin_s, surplus = first_s, 0

    first, stop = (timeline.first_from(seconds - origin_s) for seconds in (segment.start_s, segment.next_start_s))
    if segment.stop_s > segment.start_s:
        stated = timeline.first_from(segment.stop_s - origin_s)
        # What follows is the surer guide; the stated end matters where an episode was removed from the metadata.
        stop = stop if stop - stated <= 1 else stated + segment.stop_is_last_frame
    late_s = float(timeline.seconds(first)) + origin_s - segment.start_s if first < stop else 0.0
    return FrameRange(first, stop, late_s if late_s > frame_s / 2 else 0.0, surplus)


@dataclass(frozen=True)
class Alignment:
    frames: np.ndarray  # int64 [rows], never falling: frame numbers in the file
    real: np.ndarray  # bool [rows]
    adjustment: str | None


@dataclass(frozen=True)
class _Beats:
    """Frames or rows, counted in steps of 1 / fps."""

    numbers: np.ndarray  # int64, strictly rising
    is_steady: bool = True  # every step is a whole number of beats, so a gap is no mere stall of a wall clock

    @property
    def span(self) -> int:
        return int(self.numbers[-1]) + 1

    @property
    def has_gaps(self) -> bool:
        return self.span > len(self.numbers)


def align(
    timeline: Timeline,
    segment: Segment | None,
    *,
    rows: np.ndarray,
    length: int,
    fps: float,
    timestamps: Callable[[], np.ndarray],
    trusts_times: bool = False,
) -> Alignment:
    """Row k shows the episode's k-th frame, unless gaps or another rate explain why their numbers differ."""
    first, stop, late_s, surplus = extent_of(timeline, segment, length)
    # Frames that are lost after the first episode leave it in step, but a discarded take may come before it.
    if segment and not trusts_times and (surplus > 0 or (surplus and segment.start_s > segment.file_start_s)):
        raise DataFault(
            f"it is {abs(surplus)} frame(s) {'longer than' if surplus > 0 else 'short of'} the episodes that share "
            "it, and its times do not show where, so they may be out of step.",
            "Correct from_timestamp in the list of episodes. If `cotrain preview` shows them in step, give the "
            "dataset `trust_video_times: true`.",
        )
    if stop <= first:
        raise _too_few(0, length)
    seconds = timeline.seconds(slice(first, stop)) - timeline.seconds(first)
    timestamps = cache(timestamps)  # read only if needed, and then once
    if not (first or late_s) and stop < length and timeline.pause_s > 0:
        late_s = _dropped_at_start(timeline.pause_s, float(seconds[-1]), length, fps, float(timestamps()[0]))
    seconds = seconds + late_s
    alignment = (
        _across_gaps(seconds, rows, length, fps, timestamps)
        or _by_timestamp(seconds, rows, length, fps, timestamps)
        or _in_order(len(seconds), rows, length)
    )
    return replace(
        alignment, frames=first + alignment.frames, adjustment=WRONG_TOTAL if surplus else alignment.adjustment
    )


def _dropped_at_start(pause_s: float, span_s: float, length: int, fps: float, first_row_s: float) -> float:
    """Seconds from the first row to the first frame, if they are just what the video lacks. Otherwise 0."""
    late_s = pause_s - first_row_s if 0 <= first_row_s <= pause_s + 0.5 / fps else pause_s
    is_whole = abs(late_s * fps - round(late_s * fps)) < _ON_THE_BEAT
    return late_s if is_whole and round((late_s + span_s) * fps) + 1 == length else 0.0


def _in_order(count: int, rows: np.ndarray, length: int) -> Alignment:
    if count < length - 1:
        raise _too_few(count, length)
    adjustment = None if count == length else _LONGER if count > length else _ONE_SHORT
    return Alignment(np.minimum(rows, count - 1), rows < count, adjustment)


def _across_gaps(
    seconds: np.ndarray, rows: np.ndarray, length: int, fps: float, timestamps: Callable[[], np.ndarray]
) -> Alignment | None:
    count = len(seconds)
    if count <= length and seconds[0] * fps < 0.5 and (np.diff(seconds) * fps < 1.5).all():
        return None  # the usual case, which needs no timestamps
    video = _beats(seconds * fps)
    if video is None or 4 * np.count_nonzero(np.abs(np.diff(seconds) * fps - 1) < 0.25) < count - 1:
        return None  # it runs at another rate
    plain_video, plain_table = _Beats(np.arange(count)), _Beats(np.arange(length))
    table = _table_beats(timestamps() * fps, video.span) or plain_table
    is_steady = video.is_steady and table.is_steady
    if count == length:
        choices = [(video, table)] if is_steady and video.span == table.span else []
    else:
        choices = [(video, table), (video, plain_table), (plain_video, table)]
        choices = [(frames, steps) for frames, steps in choices if frames.span == steps.span]
        # The end may be ragged as well, as it may without gaps.
        if is_steady and -1 <= video.span - table.span <= (_FEW_FRAMES if video.has_gaps else count):
            choices.append((video, table))
    if not choices or not any(side.has_gaps for side in choices[0]):
        return None
    video, table = choices[0]
    before = np.maximum(np.searchsorted(video.numbers, table.numbers, side="right") - 1, 0)
    real = video.numbers[before] == table.numbers
    adjustment = _DROPPED_FRAMES if not real.all() else _DROPPED_ROWS if count > length else None
    return Alignment(before[rows], real[rows], adjustment)


def _beats(times: np.ndarray) -> _Beats | None:
    """`times` are in beats. None if one is not finite or comes too soon, as with a clock that jitters widely."""
    with np.errstate(invalid="ignore"):
        steps = np.diff(times, prepend=-1)
    if not ((steps > 0.5) & (steps < 1e9)).all():
        return None
    whole = np.floor(steps + 0.5)
    return _Beats(np.cumsum(whole).astype(np.int64) - 1, bool((np.abs(steps - whole) < _ON_THE_BEAT).all()))


def _table_beats(times: np.ndarray, video_span: int) -> _Beats | None:
    """From the first row, unless the video also holds the rows that came before it. Clocks often start at 1 / fps."""
    from_zero = _beats(times)
    if from_zero and from_zero.is_steady and from_zero.numbers[0] > 1 and from_zero.span <= video_span:
        return from_zero
    return _beats(times - times[0]) if np.isfinite(times[0]) else None


def _by_timestamp(
    seconds: np.ndarray, rows: np.ndarray, length: int, fps: float, timestamps: Callable[[], np.ndarray]
) -> Alignment | None:
    count = len(seconds)
    if count in (1, length - 1, length):
        return None
    steps = np.diff(seconds)
    ratio = 1 / steps.mean() / fps
    if abs(ratio - 1) <= _SAME_RATE or abs(count - length * ratio) >= abs(count - length):
        return None
    times = timestamps()
    if not (np.isfinite(times).all() and (np.diff(times) > 0).all()):
        raise DataFault(f"it runs at {ratio * fps:.4g} fps, not {fps:g}, and the table's timestamps do not rise.")
    times, frame_s = times - times[0], float(np.median(steps))
    # A slower video's last frame lasts through several rows.
    ends_s = seconds[-1] + steps[-1] / 2 if ratio > 1 else seconds[-1] + max(steps[-1] / 2, frame_s)
    if length > 1 and times[-2] >= ends_s + (frame_s if ratio < 1 else 0):
        raise _too_few(count, length)
    times = times[rows]
    nearest = np.searchsorted((seconds[:-1] + seconds[1:]) / 2, times, side="right")
    is_near = np.abs(seconds[nearest] - times) <= _FARTHEST * max(frame_s, 1 / fps)
    real = np.where(times > seconds[-1], times < ends_s, is_near)
    before = np.maximum(np.searchsorted(seconds, times, side="right") - 1, 0)
    return Alignment(np.where(real, nearest, before), real, _OTHER_RATE)


def _too_few(count: int, length: int) -> DataFault:
    return DataFault(f"it holds {count} frames for an episode of {length} rows.")
