"""Tile a sample's views into one canvas: which pixels go where, with which weights, for the kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise

import numpy as np

from cotrain.render.kernel import SHIFTS, VECTOR, FrameLayout, JitterOperations, Resize, paint
from cotrain.samples.canvas_spec import Augmentation, Box, CanvasSpec, slot_box
from cotrain.video.frames import Clip

_RGB = np.empty(0, np.int32)
_WHOLE_VECTORS = 64  # columns


@dataclass(frozen=True)
class Placement:
    """`source` of a view is resized to fill `target` of the canvas, each pixel `repeat` times across."""

    source: Box
    target: Box
    repeat: int = 1


def fit(
    height: int, width: int, slot: Box, *, repeat: int, mode: str, crop: float, augmentation: Augmentation
) -> Placement:
    """Fit a view of this size into its slot, keeping `crop` of each side."""
    slot_width = slot.width // repeat
    usable = Box(0, 0, height, width)
    if mode == "center_crop":
        usable = _largest_inside(height, width, aspect=slot_width / slot.height)
    kept = [max(1, int(side * crop + 1e-9)) for side in (usable.height, usable.width)]
    top = usable.top + augmentation.offset(0, usable.height - kept[0])
    left = usable.left + augmentation.offset(1, usable.width - kept[1])

    filled = Box(0, 0, slot.height, slot_width)
    if mode == "pad":
        filled = _largest_inside(slot.height, slot_width, aspect=width / height)
    target = Box(slot.top + filled.top, slot.left + filled.left * repeat, filled.height, filled.width * repeat)
    return Placement(Box(top, left, *kept), target, repeat)


def _largest_inside(height: int, width: int, *, aspect: float) -> Box:
    inner_height = max(1, min(height, round(width / aspect)))
    inner_width = max(1, min(width, round(height * aspect)))
    return Box((height - inner_height) // 2, (width - inner_width) // 2, inner_height, inner_width)


def paint_canvas(scene: CanvasSpec, clips: Sequence[Clip | None], canvas: np.ndarray) -> tuple[bool, ...]:
    """Fill every pixel of a contiguous uint8 canvas [T, H, W, 3], or of one for each view, [V, T, H, W, 3].

    Returns whether each view is shown, and not black.
    """
    shown = scene.shows([clip is not None for clip in clips])
    canvases = canvas if canvas.ndim == 5 else canvas[None]
    painted: list[list[Box]] = [[] for _ in canvases]
    for number, (view, clip, is_shown) in enumerate(zip(scene.views, clips, shown, strict=False)):
        if clip is None or not is_shown:
            continue
        clip = clip.oriented(quarter_turns=view.quarter_turns, flip_axes=view.flip_axes)
        whole = slot_box(view.region, clip.height, clip.width) if view.region else Box(0, 0, clip.height, clip.width)
        placement = fit(
            whole.height,
            whole.width,
            view.slot,
            repeat=view.repeat,
            mode=view.resize,
            crop=scene.crop,
            augmentation=scene.augmentation,
        )
        if view.region:
            crop = placement.source
            placement = replace(placement, source=replace(crop, top=crop.top + whole.top, left=crop.left + whole.left))
        own = number if canvas.ndim == 5 else 0
        paint_clip(clip, placement, scene.augmentation, canvases[own])
        painted[own].append(placement.target)
    for boxes, one in zip(painted, canvases, strict=True):
        _blacken_around(boxes, one)
    return shown


def _blacken_around(painted: list[Box], canvas: np.ndarray) -> None:
    """Touch only what was not painted: clearing the whole canvas would cost a tenth of the sample."""
    rows = sorted({0, canvas.shape[1], *(edge for box in painted for edge in (box.rows.start, box.rows.stop))})
    columns = sorted({0, canvas.shape[2], *(edge for box in painted for edge in (box.columns.start, box.columns.stop))})
    for top, bottom in pairwise(rows):
        for left, right in pairwise(columns):
            if not any(box.top <= top < box.rows.stop and box.left <= left < box.columns.stop for box in painted):
                canvas[:, top:bottom, left:right] = 0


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
    jitter = JitterOperations(
        np.array([operation for operation, _ in augmentation.jitter], np.int64),
        np.array([factor for _, factor in augmentation.jitter], np.float32),
    )
    pixels, order = clip.pixels.view(), np.ascontiguousarray(clip.order, np.int64)
    pixels.flags.writeable = False  # numba would compile again for each kind of array
    rows = canvas.reshape(*canvas.shape[:2], -1)
    paint(pixels, order, source, resize, jitter, rows, target.top, target.left, placement.repeat)


def compile_kernel() -> None:
    """Or load it from numba's cache, which the first picture would otherwise wait for."""
    whole, picture = Box(0, 0, 2, 2), np.zeros((1, 2, 2, 3), np.uint8)
    paint_clip(Clip.from_rgb(picture), Placement(whole, whole), Augmentation(), np.empty_like(picture))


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
    band = np.zeros((len(starts), (shifts.max() // SHIFTS + 1) * SHIFTS, VECTOR), np.float32)
    band[group[outputs], shifts, within[outputs]] = weights[outputs, taps]
    return starts, band
