"""Open a video file safely, and move about in it."""

import errno
import io
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from operator import attrgetter

import av
import av.logging
from av.container import InputContainer
from av.video.stream import VideoStream

from cotrain import limits
from cotrain.errors import DataFault
from cotrain.storage.base import RESTORE, File
from cotrain.video.frames import check_memory

# Playlists and concat scripts would make FFmpeg open other files or URLs, so only plain containers are allowed.
_CONTAINERS = "mov,mp4,matroska,webm,avi"
_REFUSED_CONTAINERS = "mpegts,mpeg,flv,asf,ogg,gif,ivf,h264,hevc,m4v"  # opened only to be named
# One thread, as samples are what is spread over cores.
_DECODER_OPTIONS = {"threads": "1", "max_pixels": str(limits.FRAME_PIXELS)}
_WITHOUT_DECODER = {"codec_whitelist": "none", "probesize": "32"}
_BUFFER_BYTES = 32 << 10  # PyAV's, which FFmpeg fills past the last packet
_FETCH_BYTES = 32 * limits.MIB

ENCODE_AGAIN = "Encode the video again, or leave its episodes out with `exclude_episodes`."


@dataclass(frozen=True)
class OpenVideo:
    file: File
    content: io.RawIOBase
    container: InputContainer
    stream: VideoStream

    @property
    def tick_s(self) -> float:
        return float(self.stream.time_base or 0)

    @property
    def is_avi(self) -> bool:
        return self.container.format.name == "avi"

    @property
    def is_mp4(self) -> bool:
        return "mp4" in self.container.format.name

    def packets(self) -> Iterator[av.Packet]:
        """From the current position on, in decoding order."""
        try:
            yield from filter(attrgetter("size"), self.container.demux(self.stream))
        except IndexError:  # PyAV's way to say that a damaged file grew a new stream
            return

    def seek(self, tick: int) -> None:
        """Go to a keyframe near or before this time, or else to the first."""
        try:
            self.container.seek(tick, stream=self.stream, backward=True)
        except av.error.PermissionError:  # FFmpeg's plain -1
            try:
                self.container.seek(tick, stream=self.stream, backward=False)
            except av.error.PermissionError as error:
                raise DataFault("it lists no keyframe to seek to.", ENCODE_AGAIN, file=self.file) from error

    def fetch(self, first_tick: int, last_tick: int) -> None:
        """Get a remote MP4's packets for these times in one go, as FFmpeg asks for a little at a time."""
        entries = getattr(self.stream, "index_entries", None)  # older releases of PyAV have none
        if not (self.file.storage.is_remote and entries and "mp4" in self.container.format.name):
            return
        first = entries[max(entries.search_timestamp(first_tick), 0)]
        last = entries[max(entries.search_timestamp(last_tick, any_frame=True), 0)]
        stop = last.pos + last.size + _BUFFER_BYTES
        with self.raw_bytes() as content:
            for start in range(max(first.pos, 0), min(stop, content.seek(0, io.SEEK_END)), _FETCH_BYTES):
                content.seek(start)
                content.read(min(_FETCH_BYTES, stop - start))

    @contextmanager
    def raw_bytes(self) -> Iterator[io.RawIOBase]:
        """The file itself, which is then put back where FFmpeg left it."""
        offset = self.content.tell()
        yield self.content
        self.content.seek(offset)


@contextmanager
def open_video(file: File, *, is_plain_mp4: bool = False, decodes: bool = True) -> Iterator[OpenVideo]:
    """FFmpeg probes the container, and decodes the first frames to learn how far they are reordered.

    That is most of the cost, and is left out for a file known to be a plain MP4, whose frames are stored in order.

    A failed read is raised only on leaving the block, so nothing learnt inside may be kept before then.
    """
    pixels = 0
    with file.open(av.FFmpegError, UnicodeDecodeError) as content:
        try:
            with _container(
                content, "mp4" if is_plain_mp4 else None, decodes=decodes and not is_plain_mp4
            ) as container:
                stream = next(iter(container.streams.video), None)
                if stream is None or stream.codec_context is None or not stream.time_base:
                    raise DataFault("holds no video that FFmpeg can decode.", RESTORE, file=file)
                video, decoder = OpenVideo(file, content, container, stream), stream.codec_context
                height, width = (decoder.height, decoder.width) if decoder.width else _stated_size(video)
                check_frame_size(file, height, width)
                pixels, decoder.thread_count, decoder.options = height * width, 1, dict(_DECODER_OPTIONS)
                yield video
        except (DataFault, av.FFmpegError) as error:
            check_memory(pixels)
            if isinstance(error, av.FFmpegError) and error.errno == errno.EINVAL:
                _refuse_other_containers(file, content)
            raise


def check_frame_size(where: object, height: int, width: int) -> None:
    if height * width > limits.FRAME_PIXELS:
        raise DataFault(
            f"frames of {height}×{width} are past the limit of {limits.FRAME_PIXELS:,} pixels.",
            "Scale them down.",
            file=where,
        )


def _container(content: io.RawIOBase, format: str | None, *, decodes: bool, among: str = _CONTAINERS) -> InputContainer:
    # Given `options`, PyAV 15 crashes on a container whose streams show only as it is probed, as FLV's do.
    options, limit = (_DECODER_OPTIONS, {}) if decodes else ({}, _WITHOUT_DECODER)
    own = {"format_whitelist": among, "protocol_whitelist": "none"} | limit
    # FFmpeg logs an error for each decoder that it is kept from, and torchvision turns that log on.
    with nullcontext() if decodes else av.logging.Capture():
        return av.open(content, "r", format, options=options, container_options=own, metadata_errors="ignore")


def _refuse_other_containers(file: File, content: io.RawIOBase) -> None:
    content.seek(0)
    with suppress(av.FFmpegError), _container(content, None, decodes=False, among=_REFUSED_CONTAINERS) as container:
        raise DataFault(
            f"it is stored as {container.format.long_name}, and only MP4, MOV, Matroska, WebM and AVI are read.",
            "Convert it, as with `ffmpeg -i OLD NEW.mp4`.",
            file=file,
        )


def _stated_size(video: OpenVideo) -> tuple[int, int]:
    """The header's height and width. A decoder that refuses a size forgets it."""
    with video.raw_bytes() as content:
        content.seek(0)
        with _container(content, None, decodes=False) as container:
            decoder = container.streams.video[0].codec_context
            return decoder.height, decoder.width
