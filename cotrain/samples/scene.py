"""What a sample's canvas is to show, and what it did."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from cotrain.samples.augmentation import Augmentation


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
class Framing:
    """How one view goes onto the canvas."""

    name: str
    slot: Box
    repeat: int  # 1, or 2 to double each pixel in width
    resize: Literal["stretch", "pad", "center_crop"]
    flip_axes: tuple[int, ...]
    quarter_turns: int
    exterior: bool
    optional: bool


@dataclass(frozen=True)
class Scene:
    """All that decides the canvas, apart from the frames."""

    views: tuple[Framing, ...]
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


@dataclass(frozen=True)
class RenderResult:
    frames: np.ndarray  # bool [T + C]: false where a camera lacks the frame
    views: tuple[bool, ...]  # whether each is shown
    adjustments: tuple[Adjustment, ...] = ()
    tensors: dict[str, Any] | None = None  # from a store of latents, by batch key: they stand for the images
