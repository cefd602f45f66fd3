"""Learn once when each frame of a video file is shown, and remember it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import av
import numpy as np

from cotrain import limits
from cotrain.cache import cached, digest
from cotrain.media import mp4
from cotrain.media.scanning import keyframes_are_doubtful, lead_in, order_is_doubtful, scan
from cotrain.media.timeline import Timeline
from cotrain.media.video_files import OpenVideo, open_video
from cotrain.storage.file import File, Identity

_VERSION = 2  # of a cached survey
_WORTH_CACHING_BYTES = 16 * limits.MIB  # a smaller file is read through about as fast as a cache entry is made
_REMEMBERED_BYTES = 32 * limits.MIB  # in one process: 4 million frames, or 10,000 short files
_ENTRY_BYTES = 1024


@dataclass(frozen=True)
class Survey:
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
    return Survey(timeline, _is_plain(video)) if np.diff(ticks).all() else None


def _from_packets(video: OpenVideo, identity: Identity | None, key: object) -> Survey:
    file = video.file
    if identity and (identity.size >= _WORTH_CACHING_BYTES or video.stream.codec_context.has_b_frames or video.is_avi):
        arrays = cached("surveys", digest(_VERSION, str(file), identity), lambda: scan(file))
    else:
        arrays = scan(file)
    timeline = Timeline(
        float(arrays["tick_s"]), arrays["ticks"], int(arrays["lead_in"]), bool(arrays["decodes_from_zero"])
    )
    survey = Survey(timeline, False, arrays.get("retimed"), arrays["keyframes"])
    _remembered.keep(key, survey)  # at once, or a file with a bad frame would be read through for every window
    return survey


def _is_plain(video: OpenVideo) -> bool:
    decoder = video.stream.codec_context
    return not decoder.has_b_frames and decoder.name in ("h264", "hevc", "libdav1d")
