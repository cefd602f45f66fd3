"""Learn when each frame of a video file is shown: from its header, or else by reading it through."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

import av
import numpy as np

from cotrain import limits
from cotrain.cache import Arrays, cached, digest
from cotrain.errors import DataFault
from cotrain.storage.base import RESTORE, File, FileInfo
from cotrain.video import mp4
from cotrain.video.align import REORDERED_FRAMES, Timeline
from cotrain.video.container import OpenVideo, open_video
from cotrain.video.frames import check_memory

_MAY_REORDER_LATE = ("h264", "hevc")
_PROBED_FRAMES = 3

_VERSION = 2  # of a cached frame_index
_WORTH_CACHING_BYTES = 16 * limits.MIB  # a smaller file is read through about as fast as a cache entry is made
_REMEMBERED_BYTES = 32 * limits.MIB  # in one process: 4 million frames, or 10,000 short files
_ENTRY_BYTES = 1024


class _Decoded(NamedTuple):
    """Packets go by their number in decoding order."""

    order: np.ndarray  # int64: those that gave a frame, in the order that the frames came
    dependent: np.ndarray  # int64: those whose frame is no keyframe
    delay: int  # how many frames the decoder holds back
    is_damaged: bool


def scan(file: File) -> Arrays:
    """The fields of a `Survey` and of its `Timeline`."""
    with open_video(file) as video:
        is_avi, tick_s = video.is_avi, video.tick_s
        first = next(video.packets(), None)
        offsets, stamps, is_keyframe, is_hidden = _list_packets(video, first)
        shown, keyframes = np.flatnonzero(is_hidden == 0), np.flatnonzero(is_keyframe)
        doubts_order = order_is_doubtful(video, stamps, keyframes)
        doubts_keyframes = keyframes_are_doubtful(video, stamps, keyframes)
    order, delay = shown[np.argsort(stamps[shown], kind="stable")], 0
    if doubts_order or doubts_keyframes:
        decoded = _decode_through(file, shown)
        if doubts_order:
            order, delay = _decoded_order(file, decoded, shown), decoded.delay
        if doubts_keyframes:
            keyframes = np.setdiff1d(keyframes, decoded.dependent)

    ticks = _rising_ticks(stamps[order], delay if is_avi else 0)
    times = np.full(len(offsets), ticks[0] - 1)
    times[order] = ticks
    arrays = {
        "ticks": ticks,
        "tick_s": np.array(tick_s),
        "lead_in": np.array(lead_in(ticks, times[keyframes])),
        "decodes_from_zero": np.array(bool(first and first.dts == 0)),
    }
    if is_retimed := is_avi or (stamps[order] != ticks).any():
        arrays["retimed"] = np.stack([offsets, times])[:, np.argsort(offsets)]
    return arrays | {"keyframes": np.sort((times if is_retimed else stamps)[keyframes])}


def lead_in(ticks: np.ndarray, keyframe_ticks: np.ndarray) -> int:
    return int(np.searchsorted(ticks, keyframe_ticks[0])) if len(keyframe_ticks) else 0


def order_is_doubtful(video: OpenVideo, stamps: np.ndarray, keyframes: np.ndarray) -> bool:
    """Whether the packets' times, in decoding order, may not give the order of their frames."""
    decoder = video.stream.codec_context
    if video.is_avi:
        return len(keyframes) < len(stamps) and bool(decoder.has_b_frames or decoder.name in _MAY_REORDER_LATE)
    if (np.diff(stamps) >= 0).all():
        # A group of two frames, as LeRobot writes them, has no room for a B-frame.
        return bool(decoder.has_b_frames) and 2 * len(keyframes) < len(stamps)
    # A clock that was set back moves frames of a stream that has no B-frames, or moves them farther than B-frames do.
    moves = np.argsort(stamps, kind="stable") - np.arange(len(stamps))
    return not decoder.has_b_frames or int(np.abs(moves).max()) > 2 * REORDERED_FRAMES


def keyframes_are_doubtful(video: OpenVideo, stamps: np.ndarray, keyframes: np.ndarray) -> bool:
    """An MP4 whose writer listed no keyframes says that every frame is one. Its first few show whether that is so."""
    decoder = video.stream.codec_context
    if len(keyframes) < len(stamps) or decoder.codec.intra_only:
        return False
    if decoder.name == "h264":  # whose packets say what they are
        return False
    with open_video(video.file) as again:
        return any(frame and not frame.key_frame for frame in islice(_frames(again), _PROBED_FRAMES))


def _rising_ticks(stamps: np.ndarray, delay: int) -> np.ndarray:
    """AVI keeps decoding times, in which a pause comes late by the `delay` frames that the decoder holds back."""
    ticks = np.sort(stamps)
    if 0 < delay < len(ticks):
        steps = np.diff(ticks)
        ticks = ticks[0] + np.cumsum([0, *steps[delay:], *[int(np.median(steps))] * delay])
    counting = np.arange(len(ticks))
    return np.maximum.accumulate(ticks - counting) + counting  # frames that share a time are set a tick apart


def _list_packets(video: OpenVideo, first: av.Packet | None) -> np.ndarray:
    """int64 [4, packets], in decoding order: byte offset, time, is a keyframe, is hidden by an edit list."""
    is_avi = video.is_avi
    found = [
        (packet.pos or 0, stamp or 0, packet.is_keyframe, packet.is_discard or stamp is None, packet.is_corrupt)
        for packet in (chain([first], video.packets()) if first else [])
        for stamp in [packet.dts if is_avi else packet.pts]
    ]
    columns = np.array(found, np.int64).reshape(-1, 5).T
    # A header's count proves nothing alone: it includes what an edit list leaves out, and AVI's empty chunks.
    lacks_frames = len(found) < video.stream.frames and video.is_mp4 and mp4.is_cut(video.content)
    if lacks_frames or columns[3].all() or columns[4].any():
        raise DataFault(f"the file is cut; it ends after {len(found)} frames.", RESTORE, file=video.file)
    return columns[:4]


def _frames(video: OpenVideo) -> Iterator[av.VideoFrame | None]:
    """Each with its packet's number for a time, and None for a packet that cannot be decoded."""
    decoder = video.stream.codec_context
    decoder.options = decoder.options | {"skip_loop_filter": "all"}  # the pixels are not looked at
    for number, packet in enumerate(video.packets()):
        packet.pts = number
        try:
            yield from decoder.decode(packet)
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            yield None


def _decode_through(file: File, shown: np.ndarray) -> _Decoded:
    with open_video(file) as video:
        decoder = video.stream.codec_context
        came = [(frame.pts, frame.key_frame) if frame else None for frame in _frames(video)]
        held_back = [(frame.pts, frame.key_frame) for frame in decoder.decode(None)]
        is_key = {one[0]: one[1] for one in [*came, *held_back] if one and one[0] is not None}
        order = np.array(list(is_key), np.int64)
        lost = np.setdiff1d(shown, order)
        if len(lost):
            check_memory(decoder.height * decoder.width)
        # A stream may start with frames that cannot be decoded, and MPEG-4 has packets that hold no frame.
        is_damaged = None in came or (decoder.name != "mpeg4" and bool((lost > REORDERED_FRAMES).any()))
    return _Decoded(order, order[~np.array(list(is_key.values()), bool)], len(held_back), is_damaged)


def _decoded_order(file: File, decoded: _Decoded, shown: np.ndarray) -> np.ndarray:
    if (np.diff(decoded.order) > 0).all():
        return shown
    if decoded.is_damaged:
        raise DataFault("the file is corrupt, and has no times to put its other frames in order.", RESTORE, file=file)
    return decoded.order


@dataclass(frozen=True)
class FrameIndex:
    timeline: Timeline
    is_plain_mp4: bool  # as `open_video` takes it
    # int64 [2, packets]: rising byte offsets, and each one's time. Only where the container's times will not do.
    retimed: np.ndarray | None = None
    # int64, rising: their times, as reading from the start showed them. After a seek, only the index would say.
    keyframes: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        arrays = self.timeline.ticks, self.retimed, self.keyframes
        return _ENTRY_BYTES + sum(array.nbytes for array in arrays if array is not None)

    def timed_packets(self, video: OpenVideo) -> Iterator[tuple[int, av.Packet]]:
        """Each packet from the current position on, with the time that its frame will carry."""
        for packet in video.packets():
            if self.retimed is not None:
                offsets, ticks = self.retimed
                packet.pts = int(ticks[np.searchsorted(offsets, packet.pos or 0, side="right") - 1])
            if packet.pts is None:
                continue
            if self.keyframes is not None and packet.is_keyframe:
                at = self.keyframes.searchsorted(packet.pts)
                packet.is_keyframe = packet.pts in self.keyframes[at : at + 1]
            yield packet.pts, packet


class _Remembered:
    """The surveys in use lately, in two generations. It needs no lock, which a fork could inherit held."""

    def __init__(self) -> None:
        self._recent: dict[object, FrameIndex] = {}
        self._older: dict[object, FrameIndex] = {}
        self._recent_bytes = 0

    def get(self, key: object) -> FrameIndex | None:
        return self._recent.get(key) or self._older.get(key)

    def keep(self, key: object, frame_index: FrameIndex) -> None:
        if key in self._recent:
            return
        if self._recent_bytes + frame_index.nbytes > _REMEMBERED_BYTES / 2:
            self._older, self._recent, self._recent_bytes = self._recent, {}, 0
        self._recent[key] = frame_index
        self._recent_bytes += frame_index.nbytes


_remembered = _Remembered()


@contextmanager
def open_indexed(file: File) -> Iterator[tuple[OpenVideo, FrameIndex]]:
    identity = file.info()
    frame_index = _remembered.get(key := (str(file), identity))
    with open_video(file, is_plain_mp4=bool(frame_index and frame_index.is_plain_mp4)) as video:
        frame_index = frame_index or _from_header(video) or _from_packets(video, identity, key)
        yield video, frame_index
    _remembered.keep(key, frame_index)


def _from_header(video: OpenVideo) -> FrameIndex | None:
    if not video.is_mp4:
        return None
    with video.raw_bytes() as content:
        samples = mp4.listed_samples(content, video.stream.frames)
    first = next(video.packets(), None)
    if samples is None or first is None or first.pts is None:
        return None
    if order_is_doubtful(video, *samples) or keyframes_are_doubtful(video, *samples):
        return None
    ticks = np.sort(samples.ticks)
    before_keyframe = lead_in(ticks, samples.ticks[samples.keyframes])
    timeline = Timeline(video.tick_s, ticks + first.pts, before_keyframe, first.dts == 0)
    return FrameIndex(timeline, _is_plain(video)) if np.diff(ticks).all() else None


def _from_packets(video: OpenVideo, identity: FileInfo | None, key: object) -> FrameIndex:
    file = video.file
    if identity and (identity.size >= _WORTH_CACHING_BYTES or video.stream.codec_context.has_b_frames or video.is_avi):
        arrays = cached("surveys", digest(_VERSION, str(file), identity), lambda: scan(file))
    else:
        arrays = scan(file)
    timeline = Timeline(
        float(arrays["tick_s"]), arrays["ticks"], int(arrays["lead_in"]), bool(arrays["decodes_from_zero"])
    )
    frame_index = FrameIndex(timeline, False, arrays.get("retimed"), arrays["keyframes"])
    _remembered.keep(key, frame_index)  # at once, or a file with a bad frame would be read through for every window
    return frame_index


def _is_plain(video: OpenVideo) -> bool:
    decoder = video.stream.codec_context
    return not decoder.has_b_frames and decoder.name in ("h264", "hevc", "libdav1d")


def probe_video(file: File) -> tuple[Timeline, float]:
    """With the seconds before its first frame, in a player: the sound may start before the pictures."""
    with open_video(file, decodes=False) as video:
        timeline, start = _timeline(video), video.container.start_time
        start_s = start / av.time_base if start is not None and len(video.container.streams) > 1 else np.inf
    if timeline is None:
        with open_indexed(file) as (_, frame_index):
            timeline = frame_index.timeline
    return timeline, max(0.0, float(timeline.ticks[0] * timeline.tick_s - start_s))


def _timeline(video: OpenVideo) -> Timeline | None:
    """None where it takes a frame_index: the file is damaged, or its times are not to be believed."""
    container, samples = video.container.format.name, None
    if container == "avi":
        return None
    if "mp4" in container:
        with video.raw_bytes() as content:
            if mp4.is_cut(content):
                return None
            samples = mp4.listed_samples(content, video.stream.frames)
    if samples is None:
        shown = [(one.pts, one.is_keyframe, one.is_corrupt, one.is_discard) for one in video.packets()]
        if any(tick is None or is_corrupt for tick, _, is_corrupt, _ in shown):
            return None
        stamps = np.array([tick for tick, _, _, is_hidden in shown if not is_hidden], np.int64)
        keyframe = next((tick for tick, is_keyframe, _, _ in shown if is_keyframe), None)
    elif (first := next(video.packets(), None)) and first.pts is not None:
        stamps = samples.ticks + first.pts
        keyframe = stamps[samples.keyframes[0]] if len(samples.keyframes) else None
    else:
        return None
    ticks = np.sort(stamps)
    if keyframe is None or not len(ticks) or not np.diff(ticks).all():
        return None
    return Timeline(float(video.stream.time_base or 0), ticks, int(ticks.searchsorted(keyframe)))
