"""Open a video file safely and learn when its frames are shown."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import TypeVar

import av
import numpy as np
from av.video.stream import VideoStream

from cotrain import limits
from cotrain.cache import Arrays, cached, digest
from cotrain.errors import DataFault
from cotrain.media.timeline import Timeline
from cotrain.storage.file import RESTORE, File, Identity

Result = TypeVar("Result")

# Playlists and concat scripts would make FFmpeg open other files or URLs, so only plain containers are allowed.
_CONTAINER_OPTIONS = {"format_whitelist": "mov,mp4,matroska,webm,avi", "protocol_whitelist": "none"}
_DECODER_OPTIONS = {"threads": "1", "max_pixels": str(limits.FRAME_PIXELS), "err_detect": "crccheck+explode"}
_WORTH_CACHING_BYTES = 16 * limits.MIB


def with_video(file: File, use: Callable[[VideoStream], Result]) -> Result:
    with (
        file.open(av.FFmpegError, UnicodeDecodeError) as content,
        av.open(content, "r", options=_CONTAINER_OPTIONS | _DECODER_OPTIONS, metadata_errors="ignore") as container,
    ):
        stream = next(iter(container.streams.video), None)
        if stream is None or stream.codec_context is None or not stream.time_base:
            raise DataFault("holds no video that FFmpeg can decode.", RESTORE, file=file)
        check_frame_size(file, stream.codec_context.height, stream.codec_context.width)
        stream.codec_context.thread_count = 1  # samples are what is spread over cores
        stream.codec_context.options = dict(_DECODER_OPTIONS)
        return use(stream)


def check_frame_size(where: object, height: int, width: int) -> None:
    if height * width > limits.FRAME_PIXELS:
        raise DataFault(
            f"frames of {height}×{width} are past the limit of {limits.FRAME_PIXELS:,} pixels.",
            "Scale them down.",
            file=where,
        )


def packets(stream: VideoStream) -> Iterator[tuple[int, av.Packet]]:
    """Each packet from the current position on, with its presentation time in ticks."""
    container = stream.container
    assert isinstance(container, av.container.InputContainer)
    try:
        for packet in container.demux(stream):
            if packet.size and packet.pts is not None:
                yield packet.pts, packet
    except IndexError:  # PyAV's way to say that a damaged file grew a new stream
        return


def seek(stream: VideoStream, tick: int) -> None:
    """Go to a keyframe near or before this time."""
    container = stream.container
    assert isinstance(container, av.container.InputContainer)
    container.seek(tick, stream=stream, backward=True)


def timeline_of(file: File, stream: VideoStream, *, trust_header: bool = True) -> Timeline:
    """From the header if that shows evenly spaced frames, which spares reading a long file; else from each packet."""
    if trust_header and (even := _even_timeline(stream)):
        return even
    return _listed_timeline(file, file.identity())


def _even_timeline(stream: VideoStream) -> Timeline | None:
    count, first, duration = stream.frames, stream.start_time, stream.duration
    if count < 2 or first is None or not duration or duration < 0 or duration % count:
        return None
    step = duration // count
    last = first + (count - 1) * step
    seek(stream, last)
    if any(tick > last for tick, _ in packets(stream)):  # a dropped frame, hidden by a last one of no duration
        return None
    return Timeline(float(stream.time_base or 0), count, first, step)


@lru_cache(maxsize=256)
def _listed_timeline(file: File, identity: Identity | None) -> Timeline:
    def scan(stream: VideoStream) -> Arrays:
        found = [(tick, packet.is_discard, packet.is_corrupt) for tick, packet in packets(stream)]
        ticks = np.sort(np.array([tick for tick, hidden, _ in found if not hidden], np.int64))
        if not len(ticks) or len(found) < stream.frames or any(corrupt for *_, corrupt in found):
            raise DataFault(
                f"the file is cut; {len(found)} of its {stream.frames} frames are there.", RESTORE, file=file
            )
        if not np.diff(ticks).all():
            raise DataFault("two frames have the same time.", "Encode the video again.", file=file)
        return {"ticks": ticks, "tick_s": np.array(float(stream.time_base or 0))}

    if identity is None or identity.size < _WORTH_CACHING_BYTES:
        arrays = with_video(file, scan)
    else:
        arrays = cached("timelines", digest(str(file), identity), lambda: with_video(file, scan))
    ticks = arrays["ticks"]
    return Timeline(float(arrays["tick_s"]), len(ticks), int(ticks[0]), listed=ticks)
