"""Read a video through for its frames' times and order, and decode it where its container cannot be believed."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

import av
import numpy as np

from cotrain.cache import Arrays
from cotrain.errors import DataFault
from cotrain.media import mp4
from cotrain.media.memory import check_memory
from cotrain.media.timeline import REORDERED_FRAMES
from cotrain.media.video_files import OpenVideo, open_video
from cotrain.storage.file import RESTORE, File

_MAY_REORDER_LATE = ("h264", "hevc")
_PROBED_FRAMES = 3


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
