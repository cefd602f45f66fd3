"""Which pixels of a view go where on the canvas."""

from dataclasses import dataclass

from cotrain.samples.augmentation import Augmentation
from cotrain.samples.scene import Box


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
