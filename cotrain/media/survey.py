"""Learn once when each frame of a video file is shown, and remember it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import av
import numpy as np

from cotrain import limits
from cotrain.cache import Arrays, cached, digest
from cotrain.errors import DataFault
from cotrain.media import mp4
from cotrain.media.memory import check_memory
from cotrain.media.timeline import Timeline
from cotrain.media.video_files import OpenVideo, open_video
from cotrain.storage.file import RESTORE, File, Identity

REORDERED_FRAMES = 16  # the most by which a codec stores a frame out of order

_VERSION = 1  # of a cached survey
_WORTH_CACHING_BYTES = 16 * limits.MIB  # a smaller file is read through about as fast as a cache entry is made
_REMEMBERED_BYTES = 32 * limits.MIB  # in one process: 4 million frames, or 10,000 short files
_ENTRY_BYTES = 1024
_MAY_REORDER_LATE = ("h264", "hevc")


@dataclass(frozen=True)
class Survey:
    timeline: Timeline
    is_plain_mp4: bool  # as `open_video` takes it
    # int64 [2, packets]: rising byte offsets, and each one's time. Only where the container's times will not do.
    retimed: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        return _ENTRY_BYTES + self.timeline.ticks.nbytes + (0 if self.retimed is None else self.retimed.nbytes)

    def timed_packets(self, video: OpenVideo) -> Iterator[tuple[int, av.Packet]]:
        """Each packet from the current position on, with the time that its frame will carry."""
        for packet in video.packets():
            if self.retimed is not None:
                offsets, ticks = self.retimed
                packet.pts = int(ticks[np.searchsorted(offsets, packet.pos or 0, side="right") - 1])
            if packet.pts is not None:
                yield packet.pts, packet


class _Remembered:
    """The surveys in use lately, in two generations. It needs no lock, which a fork could inherit held."""

    def __init__(self) -> None:
        self._recent: dict[object, Survey] = {}
        self._older: dict[object, Survey] = {}
        self._recent_bytes = 0

    def get(self, key: object) -> Survey | None:
        return self._recent.get(key) or self._older.get(key)

    def keep(self, key: object, survey: Survey) -> None:
        if key in self._recent:
            return
        if self._recent_bytes + survey.nbytes > _REMEMBERED_BYTES / 2:
            self._older, self._recent, self._recent_bytes = self._recent, {}, 0
        self._recent[key] = survey
        self._recent_bytes += survey.nbytes


_remembered = _Remembered()


@contextmanager
def surveyed(file: File) -> Iterator[tuple[OpenVideo, Survey]]:
    identity = file.identity()
    survey = _remembered.get(key := (str(file), identity))
    with open_video(file, is_plain_mp4=bool(survey and survey.is_plain_mp4)) as video:
        survey = survey or _from_header(video) or _from_packets(video, identity, key)
        yield video, survey
    _remembered.keep(key, survey)


def _from_header(video: OpenVideo) -> Survey | None:
    if not _is_mp4(video):
        return None
    with video.raw_bytes() as content:
        samples = mp4.listed_samples(content, video.stream.frames)
    first = next(video.packets(), None)
    if samples is None or first is None or first.pts is None or _order_is_doubtful(video, *samples):
        return None
    ticks = np.sort(samples.ticks)
    timeline = Timeline(_tick_s(video), ticks + first.pts, _lead_in(ticks, samples.ticks[samples.keyframes]))
    return Survey(timeline, _is_plain(video)) if np.diff(ticks).all() else None


def _from_packets(video: OpenVideo, identity: Identity | None, key: object) -> Survey:
    file = video.file
    if identity and (
        identity.size >= _WORTH_CACHING_BYTES or video.stream.codec_context.has_b_frames or _is_avi(video)
    ):
        arrays = cached("surveys", digest(_VERSION, str(file), identity), lambda: _scan(file))
    else:
        arrays = _scan(file)
    timeline = Timeline(float(arrays["tick_s"]), arrays["ticks"], int(arrays["lead_in"]))
    survey = Survey(timeline, False, arrays.get("retimed"))
    _remembered.keep(key, survey)  # at once, or a file with a bad frame would be read through for every window
    return survey


def _scan(file: File) -> Arrays:
    with open_video(file) as video:
        is_avi, tick_s = _is_avi(video), _tick_s(video)
        offsets, stamps, is_keyframe, is_hidden = _list_packets(video)
        shown = np.flatnonzero(is_hidden == 0)
        keyframes = np.flatnonzero(is_keyframe)
        must_decode = _order_is_doubtful(video, stamps, keyframes)
    order, delay = _decoded_order(file, shown) if must_decode else (shown[np.argsort(stamps[shown], kind="stable")], 0)
    ticks = np.sort(stamps[order])
    if is_avi and 0 < delay < len(ticks):
        # AVI keeps decoding times, in which a pause comes as many frames late as the decoder holds back.
        steps = np.diff(ticks)
        ticks = ticks[0] + np.cumsum([0, *steps[delay:], *[int(np.median(steps))] * delay])
    counting = np.arange(len(ticks))
    ticks = np.maximum.accumulate(ticks - counting) + counting  # frames that share a time are set a tick apart
    times = np.full(len(offsets), ticks[0] - 1)
    times[order] = ticks
    arrays = {"ticks": ticks, "tick_s": np.array(tick_s), "lead_in": np.array(_lead_in(ticks, times[keyframes]))}
    if is_avi or (stamps[order] != ticks).any():
        arrays["retimed"] = np.stack([offsets, times])[:, np.argsort(offsets)]
    return arrays


def _lead_in(ticks: np.ndarray, keyframe_ticks: np.ndarray) -> int:
    return int(np.searchsorted(ticks, keyframe_ticks[0])) if len(keyframe_ticks) else 0


def _list_packets(video: OpenVideo) -> np.ndarray:
    """int64 [4, packets], in decoding order: byte offset, time, is a keyframe, is hidden by an edit list."""
    is_avi = _is_avi(video)
    found = [
        (packet.pos or 0, stamp or 0, packet.is_keyframe, packet.is_discard or stamp is None, packet.is_corrupt)
        for packet in video.packets()
        for stamp in [packet.dts if is_avi else packet.pts]
    ]
    columns = np.array(found, np.int64).reshape(-1, 5).T
    # A header's count proves nothing alone: it includes what an edit list leaves out, and AVI's empty chunks.
    lacks_frames = len(found) < video.stream.frames and _is_mp4(video) and mp4.is_cut(video.content)
    if lacks_frames or columns[3].all() or columns[4].any():
        raise DataFault(f"the file is cut; it ends after {len(found)} frames.", RESTORE, file=video.file)
    return columns[:4]


def _order_is_doubtful(video: OpenVideo, stamps: np.ndarray, keyframes: np.ndarray) -> bool:
    """Whether frames may be stored out of order although their times, in decoding order, do not say so."""
    decoder = video.stream.codec_context
    if _is_avi(video):
        return len(keyframes) < len(stamps) and bool(decoder.has_b_frames or decoder.name in _MAY_REORDER_LATE)
    # A group of two frames, as LeRobot writes them, has no room for a B-frame.
    return bool(decoder.has_b_frames) and 2 * len(keyframes) < len(stamps) and bool((np.diff(stamps) >= 0).all())


def _decoded_order(file: File, shown: np.ndarray) -> tuple[np.ndarray, int]:
    """The packets' numbers in the order that their frames are shown, and how many frames the decoder holds back."""
    numbers: list[int | None] = []
    is_damaged = False
    with open_video(file) as video:
        decoder = video.stream.codec_context
        decoder.options = decoder.options | {"skip_loop_filter": "all"}  # the pixels are not looked at
        for number, packet in enumerate(video.packets()):
            packet.pts = number
            try:
                numbers += [frame.pts for frame in decoder.decode(packet)]
            except av.FFmpegError as error:
                if isinstance(error, MemoryError):
                    raise
                is_damaged = True
        held_back = [frame.pts for frame in decoder.decode(None)]
        order = np.array([number for number in dict.fromkeys(numbers + held_back) if number is not None], np.int64)
        lost = np.setdiff1d(shown, order)
        if len(lost):
            check_memory(decoder.height * decoder.width)
        # A stream may start with frames that cannot be decoded, and MPEG-4 has packets that hold no frame.
        is_damaged |= decoder.name != "mpeg4" and bool((lost > REORDERED_FRAMES).any())
    if (np.diff(order) > 0).all():
        return shown, len(held_back)
    if is_damaged:
        raise DataFault("the file is corrupt, and has no times to put its other frames in order.", RESTORE, file=file)
    return order, len(held_back)


def _is_plain(video: OpenVideo) -> bool:
    decoder = video.stream.codec_context
    return not decoder.has_b_frames and decoder.name in ("h264", "hevc", "libdav1d")


def _tick_s(video: OpenVideo) -> float:
    return float(video.stream.time_base or 0)


def _is_avi(video: OpenVideo) -> bool:
    return video.container.format.name == "avi"


def _is_mp4(video: OpenVideo) -> bool:
    return "mp4" in video.container.format.name
