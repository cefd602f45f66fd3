"""Draw one clip onto a canvas: work out the resize weights and call the kernel."""

from functools import lru_cache

import numpy as np

from cotrain.media.clip import Clip
from cotrain.render.geometry import Placement
from cotrain.render.kernel import FrameLayout, Jitter, Resize, paint
from cotrain.render.simd import VECTOR
from cotrain.samples.augmentation import Augmentation
from cotrain.samples.scene import Box

_RGB = np.empty(0, np.int32)
_WHOLE_VECTORS = 64  # columns


def paint_clip(clip: Clip, placement: Placement, augmentation: Augmentation, canvas: np.ndarray) -> None:
    """Write the clip into `placement.target` of a contiguous uint8 canvas [T, H, W, 3]."""
    crop, target = placement.source, placement.target
    fits = target.rows.stop <= canvas.shape[1] and target.columns.stop <= canvas.shape[2]
    if not (fits and canvas.flags.c_contiguous and len(clip) == len(canvas)):  # the kernel checks no bounds
        raise ValueError("the canvas must be contiguous, hold the target, and be as long as the clip")
    source, width = _layout_of(clip, crop), target.width // placement.repeat
    first_row, row_weights = _row_taps(crop.height, target.height)
    first_column, column_weights = _column_bands(crop.width, width)
    resize = Resize(first_row + crop.top, row_weights, width, first_column + crop.left - source.left, column_weights)
    jitter = Jitter(
        np.array([operation for operation, _ in augmentation.jitter], np.int64),
        np.array([factor for _, factor in augmentation.jitter], np.float32),
    )
    pixels, order = clip.pixels.view(), np.ascontiguousarray(clip.order, np.int64)
    pixels.flags.writeable = False  # numba would compile again for each kind of array
    rows = canvas.reshape(*canvas.shape[:2], -1)
    paint(pixels, order, source, resize, jitter, rows, target.top, target.left, placement.repeat)


def to_rgb(clip: Clip) -> np.ndarray:
    """The clip's frames at their own size: uint8 [T, H, W, 3]."""
    whole = Box(0, 0, clip.height, clip.width)
    frames = np.empty((len(clip), clip.height, clip.width, 3), np.uint8)
    paint_clip(clip, Placement(whole, whole), Augmentation(), frames)
    return frames


def _layout_of(clip: Clip, crop: Box) -> FrameLayout:
    """A few columns more than the crop's cost less than the ragged end of a vectorised loop."""
    columns = min(clip.width, -(-(crop.width + 1) // _WHOLE_VECTORS) * _WHOLE_VECTORS)
    left = min(crop.left // 2 * 2, clip.width - columns)
    return FrameLayout(clip.height, clip.width, clip.yuv.fixed_point if clip.yuv else _RGB, left, columns)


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
    return first, weights.astype(np.float32)


@lru_cache(maxsize=256)
def _column_bands(size: int, new_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The same weights, laid out as `Resize` describes."""
    first, weights = _triangle_taps(size, new_size)
    group, within = np.divmod(np.arange(new_size), VECTOR)
    starts = np.minimum.reduceat(first - within, np.arange(0, new_size, VECTOR))
    outputs, taps = np.nonzero(weights)
    shifts = (first - within - starts[group])[outputs] + taps
    band = np.zeros((len(starts), shifts.max() + 1, VECTOR), np.float32)
    band[group[outputs], shifts, within[outputs]] = weights[outputs, taps]
    return starts, band
