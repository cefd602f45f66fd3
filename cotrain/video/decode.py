"""Footage in a video file: decode chosen frames, and no more of it than they depend on."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter

from cotrain.errors import DataFault
from cotrain.storage.base import RESTORE, File
from cotrain.video.align import REORDERED_FRAMES, Alignment, Segment, Timeline, align
from cotrain.video.container import ENCODE_AGAIN, OpenVideo
from cotrain.video.frame_index import FrameIndex, open_indexed
from cotrain.video.frames import (
    Clip,
    EpisodeRows,
    Footage,
    Frames,
    Orientation,
    allocate_frames,
)
from cotrain.video.nal_units import NalUnits
from cotrain.video.pixel_formats import converted_to_rgb, copy_planes, orientation_of, yuv_matrix

_NO_FIRST_KEYFRAME = "the file is cut, or does not start with a keyframe."
_CHANGES_MIDWAY = "its frames change size or colour format midway."
_FAR_FRAMES = 600  # twice the longest usual distance between keyframes
_PREDICTED = (PictureType.P, PictureType.B)

Packets = list[tuple[int, av.Packet]]  # presentation time in ticks and packet, in decoding order

TIE_S = 1e-6  # halfway between two frames the later is taken, however the times were rounded


class _StartedTooLate(Exception):
    """Intra-refresh had not made the picture whole by the first wanted frame."""


def read_frames(file: File, align: Callable[[Timeline], Alignment]) -> Frames:
    """The frames that `align` picks from the file's timeline."""
    with open_indexed(file) as (video, frame_index):
        alignment = align(frame_index.timeline)
        frames, order = np.unique(alignment.frames, return_inverse=True)
        first, *others = _clusters(frame_index.timeline, frames)
        clip, upright = _read(video, frame_index, first)
    for wanted in others:
        with open_indexed(file) as (video, frame_index):
            clip = _joined(file, clip, _read(video, frame_index, wanted)[0])
    return Frames(clip.take(order), alignment.real, alignment.adjustment, upright)


def find_frames(file: File, align: Callable[[Timeline], Alignment]) -> Alignment:
    """As `read_frames`, but stopping short of decoding: it shows that the frames' bytes are there."""
    with open_indexed(file) as (video, frame_index):
        alignment = align(frame_index.timeline)
        for wanted in _clusters(frame_index.timeline, np.unique(alignment.frames)):
            _read_packets(video, frame_index, wanted, wanted[0])
    return alignment


def _clusters(timeline: Timeline, frames: np.ndarray) -> list[list[int]]:
    """The frames' times, split where so much lies between two that it is not read, as before a distant goal."""
    return [timeline.ticks[one].tolist() for one in np.split(frames, np.flatnonzero(np.diff(frames) > _FAR_FRAMES) + 1)]


def _joined(file: File, clip: Clip, later: Clip) -> Clip:
    if (later.height, later.width, later.yuv) != (clip.height, clip.width, clip.yuv):
        raise DataFault(_CHANGES_MIDWAY, ENCODE_AGAIN, file=file)
    pixels = allocate_frames(file, len(clip) + len(later), clip.pixels.shape[1])
    return replace(clip, pixels=np.concatenate([clip.pixels, later.pixels], out=pixels), order=np.arange(len(pixels)))


def _read(video: OpenVideo, frame_index: FrameIndex, wanted: list[int]) -> tuple[Clip, Orientation]:
    decoder, first = video.stream.codec_context, int(frame_index.timeline.ticks[0])
    units = NalUnits.of(decoder)
    if units and decoder.extradata:
        decoder.extradata = units.trimmed_header(decoder.extradata)
    # Strict H.264 decoding fails on sound streams: at an open group, or a vendor's message. `_decode` checks instead.
    decoder.options = decoder.options | {"err_detect": "crccheck" if decoder.name == "h264" else "crccheck+explode"}
    start = wanted[0]
    while True:
        found = _read_packets(video, frame_index, wanted, start)
        head, keyframe = found[0]
        is_gradual = bool(units and first < head <= start and units.refreshes_gradually(keyframe))
        # A sweep of intra-refresh lasts until about the next keyframe.
        if is_gradual and not any(packet.is_keyframe and tick <= wanted[0] for tick, packet in found[1:]):
            start = head - 1
            continue
        if units and is_gradual:
            _prime(video, frame_index, units, head)
        try:
            return _store(video.file, _decode(video, units, found, wanted, is_gradual=is_gradual), wanted)
        except _StartedTooLate:
            decoder.flush_buffers()
            start = max(first, head - (wanted[0] - head) // 2 - 1)


def _prime(video: OpenVideo, frame_index: FrameIndex, units: NalUnits, sweep: int) -> None:
    """Decode the reference frame before a sweep of intra-refresh, whatever comes of it.

    With none, FFmpeg loses the sweep's first frame if its number is 0, and still calls the later ones whole.
    """
    earlier = (
        units.bare_reference(packet) for _, packet in _read_packets(video, frame_index, [sweep], sweep - 1)[-2::-1]
    )
    if reference := next(filter(None, earlier), None):
        with suppress(av.error.InvalidDataError):
            video.stream.codec_context.decode(reference)


def _read_packets(video: OpenVideo, frame_index: FrameIndex, wanted: list[int], start: int) -> Packets:
    """From a keyframe shown no later than `start`, or else the file's first, up to the last wanted packet."""
    timeline, first = frame_index.timeline, int(frame_index.timeline.ticks[0])
    video.fetch(start, wanted[-1])
    target, retreat = start, max(1, round(timeline.step))
    while True:
        video.seek(target)
        following = frame_index.timed_packets(video)
        # A container that is wrong about its keyframes lands before one, or between two.
        head = next((one for one in following if one[1].is_keyframe or one[0] > wanted[-1]), None)
        if head and head[1].is_keyframe and (head[0] <= start or target < first):
            break
        # Containers seek by decoding time, which can land after a frame that is shown earlier.
        if target < first:
            raise DataFault(_NO_FIRST_KEYFRAME, RESTORE, file=video.file)
        target, retreat = first - 1 if target == first else max(target - retreat, first), 4 * retreat

    found: Packets = []
    missing, later = set(wanted), 0
    while head and not head[1].is_corrupt and later <= 2 * REORDERED_FRAMES:
        found.append(head)
        missing.discard(head[0])
        if not missing:
            return found
        later += head[0] > wanted[-1]
        head = next(following, None)
    if found and min(missing) < found[0][0]:
        raise DataFault(_NO_FIRST_KEYFRAME, RESTORE, file=video.file)
    seconds = (min(missing) - first) * timeline.tick_s
    raise DataFault(f"the file is cut or corrupt; it has no frame at {seconds:.2f} s.", RESTORE, file=video.file)


def _runs(found: Packets, wanted: set[int], units: NalUnits | None) -> list[Packets]:
    """The stretches that must be decoded. With close keyframes, whole groups of frames fall between them."""
    keyframes: list[int] = []
    bounds: list[tuple[int, int]] = []
    for index, (tick, packet) in enumerate(found):
        if packet.is_keyframe and not (index and units and units.refreshes_gradually(packet)):
            keyframes.append(index)
        if tick in wanted:
            # In an open group, a frame shown before its keyframe also needs the group before.
            start = next((keyframe for keyframe in reversed(keyframes) if found[keyframe][0] <= tick), 0)
            while bounds and start <= bounds[-1][1] + 1:
                start = min(start, bounds.pop()[0])
            bounds.append((start, index))
    return [found[start : last + 1] for start, last in bounds]


def _decode(
    video: OpenVideo, units: NalUnits | None, found: Packets, wanted: list[int], *, is_gradual: bool
) -> Iterator[av.VideoFrame]:
    """`is_gradual` says that `found` starts with a sweep of intra-refresh."""
    decoder, shown = video.stream.codec_context, set(wanted)
    for run in _runs(found, shown, units):
        fed = [units.trimmed(packet, is_shown=tick in shown) if units else packet for tick, packet in run]
        # H.264 may mark the start of a sweep. Any other decoder, started at a false keyframe, gives grey or fails.
        keyframes = {tick for tick, packet in run if packet.is_keyframe and decoder.name != "h264"}
        decoded: set[int] = set()
        for packet in [*(packet for packet in fed if packet is not None), None]:
            if packet is None and decoder.name == "mpeg4" and not decoder.has_b_frames:
                break  # nothing is held back, and FFmpeg 7 would make up a frame for a last packet that has none
            for frame in decoder.decode(packet):
                if frame.pts in keyframes and not frame.key_frame and frame.pict_type in _PREDICTED:
                    raise DataFault("it lists a keyframe that is not one.", ENCODE_AGAIN, file=video.file)
                if frame.pts is not None:
                    decoded.add(frame.pts)
                    yield frame
        decoder.flush_buffers()
        whole_from = run[0][0]
        if is_gradual and run[0] is found[0]:
            whole_from = min(decoded, default=wanted[-1] + 1)
            if whole_from > min(tick for tick, _ in run if tick in shown):
                raise _StartedTooLate
        # The H.264 decoder passes over a frame that it cannot parse, and builds the next ones on a stand-in.
        due = {tick for (tick, _), packet in zip(run, fed, strict=True) if packet and not packet.is_discard}
        if decoder.name == "h264" and any(tick >= whole_from for tick in due - decoded):
            raise DataFault("a frame is corrupt.", RESTORE, file=video.file)


def _store(file: File, decoded: Iterator[av.VideoFrame], wanted: list[int]) -> tuple[Clip, Orientation]:
    """Keep the wanted frames: as they are if 8-bit 4:2:0, else as RGB."""
    indices: dict[int | None, int] = {tick: index for index, tick in enumerate(wanted)}
    clip: Clip | None = None
    reformatter = VideoReformatter()
    for frame in decoded:
        if frame.is_corrupt:
            raise DataFault("a frame is corrupt.", RESTORE, file=file)
        if (index := indices.pop(frame.pts, None)) is None:
            continue
        height, width, yuv = frame.height, frame.width, yuv_matrix(frame)
        if clip is None:
            pixels = allocate_frames(file, len(wanted), height * width * 3 // (2 if yuv else 1))
            clip = Clip(pixels, height, width, np.arange(len(wanted)), yuv)
            upright = orientation_of(frame)
        if (height, width, yuv) != (clip.height, clip.width, clip.yuv):
            raise DataFault(_CHANGES_MIDWAY, ENCODE_AGAIN, file=file)
        if yuv:
            copy_planes(frame, clip.pixels[index])
        else:
            clip.pixels[index] = converted_to_rgb(frame, reformatter).reshape(-1)
    if clip is None or indices:
        raise DataFault(f"the file is corrupt; {len(indices)} frame(s) did not decode.", RESTORE, file=file)
    return clip, upright


@dataclass(frozen=True)
class Video(Footage):
    """A video file that holds one episode, or with `segment` several. Row k shows the episode's k-th frame."""

    segment: Segment | None = None
    # Reads each row's time, as float64 [length] in seconds. Without it, rows are 1 / fps apart.
    timestamps: Callable[[EpisodeRows], np.ndarray] | None = None

    @property
    def place(self) -> tuple[object, ...]:
        return (self.segment.start_s, self.segment.stop_s) if self.segment else ()

    def bounds(self, first: int, last: int, episode: EpisodeRows) -> str:
        start_s = self.segment.start_s if self.segment else 0
        return f"{start_s + first / episode.fps:.2f} to {start_s + last / episode.fps:.2f} s"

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

    def bounds(self, first: int, last: int, episode: EpisodeRows) -> str:
        if self.row_s:
            return f"{first * self.row_s:.2f} to {last * self.row_s:.2f} s after frame {self.first}"
        return f"frames {self.first + first} to {self.first + last}"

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
        return Alignment(self.first + self.frames_at(rows, timeline), np.ones(len(rows), bool), None)

    def frames_at(self, rows: np.ndarray, timeline: Timeline) -> np.ndarray:
        """int64, like `rows`: counted from `first`."""
        if self.row_s is None:
            return rows
        seconds = timeline.seconds(slice(self.first, self.stop)) - timeline.seconds(self.first)
        return np.searchsorted((seconds[:-1] + seconds[1:]) / 2, rows * self.row_s + TIE_S)
