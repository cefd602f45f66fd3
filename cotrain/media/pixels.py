"""Take the pixels out of a decoded frame, in the colours that its file states."""

import av
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter

from cotrain.media.clip import YuvMatrix

# Kr and Kb by FFmpeg's AVColorSpace. An untagged video is BT.601, as it is to FFmpeg and to every other loader.
_LUMA_WEIGHTS = {1: (0.2126, 0.0722), 4: (0.30, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593), 10: (0.2627, 0.0593)}
_BT601 = (0.299, 0.114)
_FULL_RANGE = 2


def yuv_matrix(frame: av.VideoFrame) -> YuvMatrix | None:
    if frame.format.name not in ("yuv420p", "yuvj420p") or frame.height % 2 or frame.width % 2:
        return None
    return YuvMatrix(*_LUMA_WEIGHTS.get(frame.colorspace, _BT601), _is_full_range(frame))


def _is_full_range(frame: av.VideoFrame) -> bool:
    return frame.format.name.startswith("yuvj") or frame.color_range == _FULL_RANGE


def copy_planes(frame: av.VideoFrame, out: np.ndarray) -> None:
    start = 0
    for plane in frame.planes:
        height, width = plane.height, plane.width
        rows = np.ndarray((height, width), np.uint8, plane, strides=(plane.line_size, 1))  # type: ignore[arg-type]
        out[start : start + height * width].reshape(height, width)[:] = rows
        start += height * width


def converted_to_rgb(frame: av.VideoFrame, reformatter: VideoReformatter) -> np.ndarray:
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
