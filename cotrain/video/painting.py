"""Draw one clip onto a canvas: work out the resize weights and call the kernel."""

from functools import lru_cache

import numpy as np

from cotrain.clip import Clip
from cotrain.video import kernel
from cotrain.video.geometry import Box, Placement
from cotrain.video.look import Look

_RGB = np.empty(0, np.int32)


def paint_clip(clip: Clip, placement: Placement, look: Look, canvas: np.ndarray) -> None:
    """Write the clip into `placement.target` of a contiguous uint8 canvas [T, H, W, 3]."""
    source, target = placement.source, placement.target
    first_row, row_weights = _row_taps(source.height, target.height)
    first_column, column_weights = _column_taps(source.width, target.width // placement.repeat)
    pixels = clip.pixels.view()
    pixels.flags.writeable = False  # numba would compile again for each kind of array
    kernel.paint(
        pixels,
        np.ascontiguousarray(clip.order, np.int64),
        clip.height,
        clip.width,
        clip.yuv.fixed_point() if clip.yuv else _RGB,
        first_row + source.top,
        row_weights,
        first_column + np.uint64(source.left),
        column_weights,
        np.array([operation for operation, _ in look.jitter], np.int64),
        np.array([factor for _, factor in look.jitter], np.float32),
        canvas.reshape(*canvas.shape[:2], -1),
        target.top,
        target.left,
        placement.repeat,
    )


def to_rgb(clip: Clip) -> np.ndarray:
    """The clip's frames at their own size: uint8 [T, H, W, 3]."""
    whole = Box(0, 0, clip.height, clip.width)
    frames = np.empty((len(clip), clip.height, clip.width, 3), np.uint8)
    paint_clip(clip, Placement(whole, whole), Look(), frames)
    return frames


def _triangle_taps(size: int, new_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Bilinear weights, widened when shrinking: each output's first input [new_size] and weights [new_size, taps]."""
    scale = size / new_size
    reach = max(scale, 1.0)
    centres = (np.arange(new_size) + 0.5) * scale
    first = np.maximum(np.floor(centres - reach + 0.5), 0).astype(np.int64)
    inputs = first[:, None] + np.arange(2 * int(np.ceil(reach)))
    weights = np.maximum(1 - np.abs(inputs + 0.5 - centres[:, None]) / reach, 0) * (inputs < size)
    return first, weights / weights.sum(axis=1, keepdims=True)


@lru_cache(maxsize=256)
def _row_taps(size: int, new_size: int) -> tuple[np.ndarray, np.ndarray]:
    first, weights = _triangle_taps(size, new_size)
    return first, (weights / (1 << kernel.WEIGHT_BITS)).astype(np.float32)


@lru_cache(maxsize=256)
def _column_taps(size: int, new_size: int) -> tuple[np.ndarray, np.ndarray]:
    first, weights = _triangle_taps(size, new_size)
    # Rounding the running sum keeps each total exact, so flat colour stays flat.
    whole = np.diff(np.rint(weights.cumsum(axis=1) * (1 << kernel.WEIGHT_BITS)), axis=1, prepend=0)
    return first.astype(np.uint64), np.ascontiguousarray(whole.T, np.uint64)
