"""An embodiment's layout on a canvas of a given size."""

from functools import lru_cache

import numpy as np

from cotrain.errors import CotrainError
from cotrain.recipe.embodiment import Embodiment, Slot, View
from cotrain.samples.scene import Box, Framing

_FLIP_AXES = {None: (), "vertical": (0,), "horizontal": (1,)}


def framings(embodiment: Embodiment, height: int, width: int) -> tuple[Framing, ...]:
    return _framings(embodiment.listed_views, embodiment.slots, height, width)


@lru_cache(maxsize=1024)
def _framings(views: tuple[View, ...], slots: tuple[Slot, ...], height: int, width: int) -> tuple[Framing, ...]:
    return tuple(
        Framing(
            name=view.name,
            slot=slot_box(slot, height, width),
            repeat=1 + slot.double_width,
            resize=view.resize,
            flip_axes=_FLIP_AXES[view.flip],
            quarter_turns=view.rotate // 90,
            exterior=view.exterior,
            optional=view.optional,
        )
        for view, slot in zip(views, slots, strict=False)
    )


def slot_box(slot: Slot, height: int, width: int) -> Box:
    top, bottom = (min(round(edge * height), height) for edge in (slot.top, slot.top + slot.height))
    left, right = (min(round(edge * width), width) for edge in (slot.left, slot.left + slot.width))
    if bottom == top or right - left < 1 + slot.double_width:
        raise CotrainError(f"A canvas of {height}×{width} leaves a slot no pixels.", "Enlarge `video`, or the slot.")
    return Box(top, left, bottom - top, right - left)


def natural_size(embodiment: Embodiment, height: int, width: int) -> tuple[int, int]:
    """The canvas on which a first view of this size needs no resizing."""
    slot, is_turned = embodiment.slots[0], embodiment.listed_views[0].rotate % 180
    height, width = (width, height) if is_turned else (height, width)
    return round(height / slot.height), round(width * (1 + slot.double_width) / slot.width)


def split_canvas(embodiment: Embodiment, canvas: np.ndarray) -> dict[str, np.ndarray]:
    """[..., H, W, 3] of any size to each view's slot, with doubled pixels single again."""
    views = {}
    for view, slot in zip(embodiment.listed_views, embodiment.slots, strict=False):
        box = slot_box(slot, canvas.shape[-3], canvas.shape[-2])
        views[view.name] = canvas[..., box.rows, box.columns, :][..., :: 1 + slot.double_width, :]
    return views
