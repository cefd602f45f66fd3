"""Decode chosen frames of a video, and no more of it than they depend on."""

import contextlib
import mmap
from collections.abc import Callable, Iterator

import av
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter
from av.video.stream import VideoStream

from cotrain import limits
from cotrain.errors import CotrainError, DataFault
from cotrain.media.clip import Clip, YuvMatrix
from cotrain.media.footage import Frames
from cotrain.media.orientation import Orientation, orientation_of
from cotrain.media.timeline import Alignment, Timeline
from cotrain.media.video_files import packets, seek, timeline_of, with_video
from cotrain.storage.file import RESTORE, File

# Kr and Kb by FFmpeg's AVColorSpace. An untagged video is BT.601, as it is to FFmpeg and to every other loader.
_LUMA_WEIGHTS = {1: (0.2126, 0.0722), 4: (0.30, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593), 10: (0.2627, 0.0593)}
_BT601 = (0.299, 0.114)
_FULL_RANGE = 2
_IDR_SLICE = 5

Packets = list[tuple[int, av.Packet]]  # presentation time and packet, in decoding order


class _UnevenFrames(Exception):
    """The header promised evenly spaced frames, and the packets disagree."""


def read_frames(file: File, align: Callable[[Timeline], Alignment]) -> Frames:
    """The frames that `align` picks from the file's timeline."""

    def read(stream: VideoStream) -> Frames:
        alignment, ticks, needed = _located(file, stream, align)
        wanted, order = np.unique(ticks, return_inverse=True)
        clip, upright = _store(file, _decode(stream, needed, set(wanted.tolist())), wanted.tolist())
        return Frames(clip.take(order), alignment.real, alignment.adjustment, upright)

    return with_video(file, read)


def find_frames(file: File, align: Callable[[Timeline], Alignment]) -> Alignment:
    """As `read_frames`, but stopping short of decoding: it shows that the frames' bytes are there."""
    return with_video(file, lambda stream: _located(file, stream, align)[0])


def _located(
    file: File, stream: VideoStream, align: Callable[[Timeline], Alignment], *, trust_header: bool = True
) -> tuple[Alignment, np.ndarray, Packets]:
    """The alignment, each of its frames' time in ticks, and the packets that they need."""
    timeline = timeline_of(file, stream, trust_header=trust_header)
    alignment = align(timeline)
    ticks = timeline.ticks(alignment.frames)
    try:
        return alignment, ticks, _read_packets(file, stream, timeline, np.unique(ticks).tolist())
    except _UnevenFrames:
        return _located(file, stream, align, trust_header=False)


def allocate_frames(file: File, count: int, frame_bytes: int) -> np.ndarray:
    if count * frame_bytes > limits.CLIP_BYTES:
        raise CotrainError(
            f"{count} frames of this size are past the limit of {limits.CLIP_BYTES >> 30} GiB for one read.",
            "Scale the videos down, or use a shorter window.",
            file=file,
        )
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.empty((count, frame_bytes), np.uint8)
    # Straight from the system: malloc would keep the gaps that visits of different sizes leave, a third as much again.
    memory = mmap.mmap(-1, count * frame_bytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without huge pages is only slower
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8).reshape(count, frame_bytes)


def _read_packets(file: File, stream: VideoStream, timeline: Timeline, wanted: list[int]) -> Packets:
    """From a keyframe shown no later than the first wanted frame, up to the last wanted packet."""
    second = max(1, round(1 / timeline.tick_s))
    target, retreat = wanted[0], second
    while True:
        seek(stream, target)
        following = packets(stream)
        head = next(following, None)
        if head and head[1].is_keyframe and head[0] <= wanted[0]:
            break
        # Containers seek by decoding time, which can land after a frame that is shown earlier.
        if target < timeline.first:
            raise DataFault("the file is cut, or does not start with a keyframe.", RESTORE, file=file)
        target, retreat = max(target - retreat, timeline.first - 1), 2 * retreat

    found: Packets = []
    missing = set(wanted)
    while head and missing:
        tick, packet = head
        if timeline.listed is None and ((tick - timeline.first) % timeline.step or packet.is_discard):
            raise _UnevenFrames
        if packet.is_corrupt or (packet.dts is not None and packet.dts > wanted[-1] + second):
            break
        found.append(head)
        missing.discard(tick)
        head = next(following, None) if missing else None
    if missing:
        seconds = (min(missing) - timeline.first) * timeline.tick_s
        raise DataFault(f"the file is cut or corrupt; it has no frame at {seconds:.2f} s.", RESTORE, file=file)
    return found


def _runs(found: Packets, wanted: set[int]) -> list[Packets]:
    """The stretches that must be decoded. With close keyframes, whole groups of frames fall between them."""
    keyframes: list[int] = []
    bounds: list[tuple[int, int]] = []
    for index, (tick, packet) in enumerate(found):
        if packet.is_keyframe:
            keyframes.append(index)
        if tick in wanted:
            # In an open group, a frame shown before its keyframe also needs the group before.
            start = next(keyframe for keyframe in reversed(keyframes) if found[keyframe][0] <= tick)
            while bounds and start <= bounds[-1][1] + 1:
                start = min(start, bounds.pop()[0])
            bounds.append((start, index))
    return [found[start : last + 1] for start, last in bounds]


def _decode(stream: VideoStream, found: Packets, wanted: set[int]) -> Iterator[av.VideoFrame]:
    decoder = stream.codec_context
    # An H.264 frame that nothing refers to can be passed over. Other codecs make no such promise.
    may_skip = decoder.name == "h264" and decoder.has_b_frames
    runs = _runs(found, wanted)
    if decoder.name == "h264" and not all(_is_idr(run[0][1], decoder.extradata) for run in runs):
        # An open group names frames from before its keyframe, which is no damage. Damaged frames are still flagged.
        decoder.options = decoder.options | {"err_detect": "crccheck"}
    for run in runs:
        for tick, packet in run:
            if may_skip:
                decoder.skip_frame = "DEFAULT" if tick in wanted else "NONREF"
            yield from decoder.decode(packet)
        yield from decoder.decode(None)
        decoder.flush_buffers()


def _is_idr(keyframe: av.Packet, header: bytes | None) -> bool:
    """Whether an H.264 keyframe cuts every tie to the frames before it."""
    content = bytes(keyframe)
    if not header or len(header) < 5 or header[0] != 1:  # units follow start codes, not their lengths
        return any(unit and unit[0] & 0x1F == _IDR_SLICE for unit in content.split(b"\0\0\1")[1:])
    prefix, index = (header[4] & 3) + 1, 0
    while index + prefix < len(content):
        if content[index + prefix] & 0x1F == _IDR_SLICE:
            return True
        index += prefix + int.from_bytes(content[index : index + prefix])
    return False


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
        height, width, yuv = frame.height, frame.width, _yuv_matrix(frame)
        if clip is None:
            pixels = allocate_frames(file, len(wanted), height * width * 3 // (2 if yuv else 1))
            clip = Clip(pixels, height, width, np.arange(len(wanted)), yuv)
            upright = orientation_of(frame)
        if (height, width, yuv) != (clip.height, clip.width, clip.yuv):
            raise DataFault("its frames change size or colour format midway.", "Encode the video again.", file=file)
        if yuv:
            _copy_planes(frame, clip.pixels[index])
        else:
            clip.pixels[index] = _to_rgb(frame, reformatter).reshape(-1)
    if clip is None or indices:
        raise DataFault(f"the file is corrupt; {len(indices)} frame(s) did not decode.", RESTORE, file=file)
    return clip, upright


def _yuv_matrix(frame: av.VideoFrame) -> YuvMatrix | None:
    if frame.format.name not in ("yuv420p", "yuvj420p") or frame.height % 2 or frame.width % 2:
        return None
    return YuvMatrix(*_LUMA_WEIGHTS.get(frame.colorspace, _BT601), _is_full_range(frame))


def _is_full_range(frame: av.VideoFrame) -> bool:
    return frame.format.name.startswith("yuvj") or frame.color_range == _FULL_RANGE


def _copy_planes(frame: av.VideoFrame, out: np.ndarray) -> None:
    start = 0
    for plane in frame.planes:
        height, width = plane.height, plane.width
        rows = np.ndarray((height, width), np.uint8, plane, strides=(plane.line_size, 1))  # type: ignore[arg-type]
        out[start : start + height * width].reshape(height, width)[:] = rows
        start += height * width


def _to_rgb(frame: av.VideoFrame, reformatter: VideoReformatter) -> np.ndarray:
    # PyAV 15 heeds a frame's matrix and range only if they are spelt out, and the target's matrix is another.
    matrix = frame.colorspace if frame.colorspace in _LUMA_WEIGHTS else Colorspace.ITU601
    converted = reformatter.reformat(
        frame,
        format="rgb24",
        src_colorspace=matrix,
        dst_colorspace=Colorspace.ITU709 if matrix == Colorspace.ITU601 else Colorspace.ITU601,
        src_color_range=_FULL_RANGE if _is_full_range(frame) else 0,
        dst_color_range=_FULL_RANGE,
    )
    return converted.to_ndarray()
