"""What a sample's canvas is to show: the layout of its views, and their one random crop and jitter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from cotrain.errors import CotrainError
from cotrain.recipe.embodiment import SLOTS, Embodiment, Slot, View

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
GREY_WEIGHTS = (0.2989, 0.587, 0.114)
_MOST_HUE = 1 / 6  # turns that the kernel makes at once
_FLIP_AXES = {None: (), "vertical": (0,), "horizontal": (1,)}


@dataclass(frozen=True)
class Augmentation:
    """The default is for evaluation: a centred crop and no jitter."""

    corner: tuple[float, float] | None = None  # where the crop lies in its margin, down and across, each in [0, 1)
    jitter: tuple[tuple[int, float], ...] = ()  # (operation, factor), in the order applied

    @classmethod
    def draw(cls, rng: np.random.Generator, strengths: Sequence[float]) -> Self:
        """`strengths` are by operation: how far a factor may be from 1, or the hue from 0 turns."""
        corner, jitter = (rng.random(), rng.random()), []
        for operation in rng.permutation(len(strengths)).tolist():
            neutral, strength = float(operation != HUE), strengths[operation]
            factor = rng.uniform(neutral - strength, neutral + strength)
            parts = math.ceil(abs(factor) / _MOST_HUE) if operation == HUE else int(strength > 0)
            jitter += [(operation, factor / parts) for _ in range(parts)]
        return cls(corner, tuple(jitter))

    def offset(self, axis: int, margin: int) -> int:
        """The crop's first row (axis 0) or column, given the pixels that it leaves out."""
        return round(margin / 2) if self.corner is None else int(self.corner[axis] * (margin + 1))


@dataclass(frozen=True)
class Box:
    """A rectangle, in pixels."""

    top: int
    left: int
    height: int
    width: int

    @property
    def rows(self) -> slice:
        return slice(self.top, self.top + self.height)

    @property
    def columns(self) -> slice:
        return slice(self.left, self.left + self.width)


@dataclass(frozen=True)
class ViewSpec:
    """How one view goes onto the canvas."""

    name: str
    slot: Box
    repeat: int  # 1, or 2 to double each pixel in width
    resize: Literal["stretch", "pad", "center_crop"]
    flip_axes: tuple[int, ...]
    quarter_turns: int
    exterior: bool
    optional: bool
    region: Slot | None  # of the camera's picture


@dataclass(frozen=True)
class CanvasSpec:
    """All that decides the canvas, apart from the frames."""

    views: tuple[ViewSpec, ...]
    crop: float  # the share of each side of a view that is kept
    augmentation: Augmentation
    blackout: float | None  # in [0, 1): picks the exterior view to leave black

    def shows(self, present: Sequence[bool]) -> tuple[bool, ...]:
        """For each view that is present, whether it is painted. The only view that is left always is."""
        exterior = [index for index, view in enumerate(self.views[: len(present)]) if view.exterior and present[index]]
        if self.blackout is None or not exterior or sum(present) < 2:
            return tuple(present)
        black = exterior[int(self.blackout * len(exterior))]
        return tuple(is_present and index != black for index, is_present in enumerate(present))


class Adjustment(NamedTuple):
    """Something that had to be tolerated. Each kind is reported once for a dataset."""

    dataset: str
    episode: int  # the dataset's own number
    kind: str
    message: str
    is_damage: bool = False  # which counts towards the limit on bad data


@dataclass(frozen=True)
class RenderResult:
    frames: np.ndarray  # bool [T + C]: false where a camera lacks the frame
    views: tuple[bool, ...]  # whether each is shown
    adjustments: tuple[Adjustment, ...] = ()
    tensors: dict[str, Any] | None = None  # from a store of latents, by batch key: they stand for the images


def view_specs(embodiment: Embodiment, height: int, width: int, *, tile: bool = True) -> tuple[ViewSpec, ...]:
    views = embodiment.listed_views
    return _view_specs(views, embodiment.slots if tile else SLOTS["single"] * len(views), height, width)


@lru_cache(maxsize=1024)
def _view_specs(views: tuple[View, ...], slots: tuple[Slot, ...], height: int, width: int) -> tuple[ViewSpec, ...]:
    return tuple(
        ViewSpec(
            name=view.name,
            slot=slot_box(slot, height, width),
            repeat=1 + slot.double_width,
            resize=view.resize,
            flip_axes=_FLIP_AXES[view.flip],
            quarter_turns=view.rotate // 90,
            exterior=view.exterior,
            optional=view.optional,
            region=view.region,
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
