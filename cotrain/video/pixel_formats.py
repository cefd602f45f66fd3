"""From FFmpeg's frames to ours: their colours, planes and orientation."""

import math
from functools import cache
from typing import Any

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import Colorspace, VideoReformatter

from cotrain.video.frames import Orientation, YuvMatrix

# Kr and Kb by FFmpeg's AVColorSpace. An untagged video is BT.601, as it is to FFmpeg and to every other loader.
_LUMA_WEIGHTS = {1: (0.2126, 0.0722), 4: (0.30, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593), 10: (0.2627, 0.0593)}
_BT601 = (0.299, 0.114)
_FULL_RANGE = 2
# Later PyAVs start a thread for each core, for every read. Where that fails, FFmpeg's error would blame the file.
_ONE_THREAD: dict[str, Any] = {"threads": 1} if "threads" in str(VideoReformatter.reformat.__doc__) else {}


def orientation_of(frame: av.VideoFrame) -> Orientation:
    """From the display matrix, to the nearest quarter turn."""
    try:
        # Not `frame.side_data`, whose reference cycle would keep the frame until the next garbage collection.
        matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    except ValueError:  # PyAV 15 lists no side data if one is of a kind that it has no name for
        return Orientation(round(-frame.rotation / 90) % 4)
    if matrix is None:
        return Orientation()
    # The matrix takes a step to the right to (a, b) and a step down to (c, d).
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    is_mirrored = a * d < b * c
    angle = math.atan2(-b, -a) if is_mirrored else math.atan2(b, a)
    return Orientation(round(angle / (math.pi / 2)) % 4, (1,) if is_mirrored else ())


def yuv_matrix(frame: av.VideoFrame) -> YuvMatrix | None:
    """None unless the frame can be kept as it is: 8-bit 4:2:0 with even sides."""
    layout = frame.format.name
    if layout not in ("yuv420p", "yuvj420p") or frame.height % 2 or frame.width % 2:
        return None
    return _matrix(frame.colorspace, is_full_range=_is_full_range(layout, frame.color_range))


@cache  # so that its gains are worked out once
def _matrix(colorspace: int, *, is_full_range: bool) -> YuvMatrix:
    return YuvMatrix(*_LUMA_WEIGHTS.get(colorspace, _BT601), is_full_range)


def _is_full_range(layout: str, color_range: int) -> bool:
    return layout.startswith("yuvj") or color_range == _FULL_RANGE


def copy_planes(frame: av.VideoFrame, out: np.ndarray) -> None:
    start = 0
    for plane in frame.planes:
        shape = plane.height, plane.width
        rows = np.ndarray(shape, np.uint8, plane, 0, (plane.line_size, 1))  # type: ignore[arg-type]
        np.ndarray(shape, np.uint8, out, start)[...] = rows
        start += rows.size


def converted_to_rgb(frame: av.VideoFrame, reformatter: VideoReformatter) -> np.ndarray:
    # PyAV 15 heeds a frame's matrix and range only if they are spelt out, and the target's matrix is another.
    matrix = frame.colorspace if frame.colorspace in _LUMA_WEIGHTS else Colorspace.ITU601
    converted = reformatter.reformat(
        frame,
        format="rgb24",
        src_colorspace=matrix,
        dst_colorspace=Colorspace.ITU709 if matrix == Colorspace.ITU601 else Colorspace.ITU601,
        src_color_range=_FULL_RANGE if _is_full_range(frame.format.name, frame.color_range) else 0,
        dst_color_range=_FULL_RANGE,
        **_ONE_THREAD,
    )
    return converted.to_ndarray()
