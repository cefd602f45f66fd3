"""What a sample's images are to show, and what they did. A worker process needs no more than this."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from cotrain.lazy import cached_property
from cotrain.samples.augmentation import Augmentation

if TYPE_CHECKING:  # serving has no use for PyAV
    from cotrain.media.footage import Track

Item = TypeVar("Item")


class PickledOnce(tuple[Item, ...]):
    """For what many shots share, and never changes. A worker gets a plain tuple."""

    @cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)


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


@dataclass(frozen=True)
class Stretch:
    """The frames that several windows of one visit show, which are decoded once and kept."""

    key: int
    tracks: "tuple[Track | None, ...]"
    rows: np.ndarray  # int64, strictly rising
    expected_bytes: int
    lane: int
    last_position: int


@dataclass(frozen=True)
class Shot:
    scene: Scene
    tracks: "tuple[Track | None, ...]"  # for each view; None is black
    rows: np.ndarray  # int64 [T]: each frame's row in the episode
    context_rows: np.ndarray  # int64 [C]: likewise for the history, and then the goal
    position: int
    stretch: Stretch | None = None
    upright: bool = True  # whether a video is turned as its metadata says

    @cached_property
    def pickled(self) -> bytes:
        """For a worker."""
        return pickle.dumps(self, pickle.HIGHEST_PROTOCOL)

    def canvases(self, memory: np.ndarray, row: int) -> tuple[np.ndarray, np.ndarray]:
        """uint8 [T, H, W, 3] and [C, H, W, 3]: one sample's part of a batch's memory."""
        images, context = split_memory(memory, len(self.rows))
        return images[row], context[row]


def split_memory(memory: np.ndarray, frames: int) -> tuple[np.ndarray, np.ndarray]:
    """A batch's memory, shaped as [B, T + C, H, W, 3], holds all its images [B, T, ...] and then its context."""
    size, total, *picture = memory.shape
    pictures = memory.reshape(-1, *picture)
    images, context = pictures[: size * frames], pictures[size * frames :]
    return images.reshape(size, frames, *picture), context.reshape(size, total - frames, *picture)


@dataclass(frozen=True)
class Shown:
    frames: np.ndarray  # bool [T + C]: false where a camera lacks the frame
    views: tuple[bool, ...]
    adjustments: tuple[tuple[str, str], ...] = ()  # the kind and the message of each thing that had to be tolerated
    tensors: dict[str, Any] | None = None  # from a store of latents, by batch key: they stand for the images
