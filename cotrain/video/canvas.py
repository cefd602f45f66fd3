"""Tile a sample's views into one canvas, and cut a canvas back into views."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from cotrain.clip import Clip
from cotrain.errors import CotrainError
from cotrain.recipe.embodiment import Embodiment, Slot, View
from cotrain.video.geometry import Box, place
from cotrain.video.look import Look
from cotrain.video.painting import paint_clip

_FLIP_AXES = {None: (), "vertical": (0,), "horizontal": (1,)}


def slot_box(slot: Slot, height: int, width: int) -> Box:
    top, bottom = (min(round(edge * height), height) for edge in (slot.top, slot.top + slot.height))
    left, right = (min(round(edge * width), width) for edge in (slot.left, slot.left + slot.width))
    if bottom == top or right - left < 1 + slot.double_width:
        raise CotrainError(f"A canvas of {height}×{width} leaves a slot no pixels. Enlarge `video`, or the slot.")
    return Box(top, left, bottom - top, right - left)


def natural_size(embodiment: Embodiment, clip: Clip) -> tuple[int, int]:
    """The canvas on which the first view needs no resizing."""
    slot, is_turned = embodiment.slots[0], embodiment.listed_views[0].rotate % 180
    height, width = (clip.width, clip.height) if is_turned else (clip.height, clip.width)
    return round(height / slot.height), round(width * (1 + slot.double_width) / slot.width)


def paint_canvas(
    embodiment: Embodiment, clips: Sequence[Clip | None], look: Look, crop: float, canvas: np.ndarray
) -> None:
    """Fill every pixel of a contiguous uint8 canvas [T, H, W, 3]: the clips in their slots, and black elsewhere."""
    if not canvas.flags.c_contiguous or any(clip and len(clip) != len(canvas) for clip in clips):
        raise ValueError("the canvas must be contiguous, and as long as each clip")  # the kernel checks no bounds
    painted = []
    for view, slot, clip in zip(embodiment.listed_views, embodiment.slots, clips, strict=False):
        if clip is None:
            continue
        clip = clip.oriented(quarter_turns=view.rotate // 90, flip_axes=_FLIP_AXES[view.flip])
        box = slot_box(slot, *canvas.shape[1:3])
        repeat = 1 + slot.double_width
        placement = place(clip.height, clip.width, box, repeat=repeat, mode=view.resize, crop=crop, look=look)
        paint_clip(clip, placement, look, canvas)
        painted.append(placement.target)
    _blacken_around(painted, canvas)


def drop_exterior_view(views: Sequence[View], clips: Sequence[Clip | None], draw: float) -> list[Clip | None]:
    """Without the exterior view that `draw`, in [0, 1), picks. The only view that is left always stays."""
    exterior = [index for index, (view, clip) in enumerate(zip(views, clips, strict=False)) if view.exterior and clip]
    if not exterior or sum(clip is not None for clip in clips) < 2:
        return list(clips)
    return [None if index == exterior[int(draw * len(exterior))] else clip for index, clip in enumerate(clips)]


def split_canvas(embodiment: Embodiment, canvas: np.ndarray) -> dict[str, np.ndarray]:
    """[..., H, W, 3] of any size to each view's slot, with doubled pixels single again."""
    views = {}
    for view, slot in zip(embodiment.listed_views, embodiment.slots, strict=False):
        box = slot_box(slot, canvas.shape[-3], canvas.shape[-2])
        views[view.name] = canvas[..., box.rows, box.columns, :][..., :: 1 + slot.double_width, :]
    return views


def _blacken_around(painted: list[Box], canvas: np.ndarray) -> None:
    """Touch only what was not painted: clearing the whole canvas would cost a tenth of the sample."""
    rows = sorted({0, canvas.shape[1], *(edge for box in painted for edge in (box.rows.start, box.rows.stop))})
    columns = sorted({0, canvas.shape[2], *(edge for box in painted for edge in (box.columns.start, box.columns.stop))})
    for top, bottom in pairwise(rows):
        for left, right in pairwise(columns):
            if not any(box.top <= top < box.rows.stop and box.left <= left < box.columns.stop for box in painted):
                canvas[:, top:bottom, left:right] = 0
