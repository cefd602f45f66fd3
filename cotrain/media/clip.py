"""Decoded frames of one camera, as the reading layer hands them to the painter."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from cotrain.lazy import cached_property

YUV_BITS = 13


@dataclass(frozen=True)
class YuvMatrix:
    """How a video's luma and chroma become RGB."""

    red_weight: float  # Kr
    blue_weight: float  # Kb
    full_range: bool

    @cached_property
    def fixed_point(self) -> np.ndarray:
        """int32 [6]: black level, then the gains of Y, V in red, U in green, V in green and U in blue.

        Rounded as FFmpeg's converter rounds them, so frames kept as YUV give the pixels that PyAV gives as RGB.
        """
        red, blue = self.red_weight, self.blue_weight
        green = 1 - red - blue
        black, luma, chroma = (0, 1.0, 2.0) if self.full_range else (16, 255 / 219, 2 * 255 / 224)
        gains = [1 - red, -blue * (1 - blue) / green, -red * (1 - red) / green, 1 - blue]
        scaled = [round(gain * (1 << YUV_BITS)) for gain in (luma, *(chroma * gain for gain in gains))]
        return np.array([black, *scaled], np.int32)


@dataclass(frozen=True)
class Clip:
    """Stored frames and the order to show them in, so that a window needs no copy of cached frames."""

    pixels: np.ndarray  # uint8 [stored, bytes]: packed RGB, or the Y, U and V planes of 4:2:0 when `yuv` is set
    height: int
    width: int
    order: np.ndarray  # int64 [T]: rows of `pixels`
    yuv: YuvMatrix | None = None

    def __post_init__(self) -> None:
        """The kernel checks no bounds."""
        if self.yuv and (self.height % 2 or self.width % 2):
            raise ValueError(f"4:2:0 needs even sides, not {self.height}×{self.width}")
        size = self.height * self.width * 3 // (2 if self.yuv else 1)
        if self.pixels.dtype != np.uint8 or self.pixels.shape[1:] != (size,) or not size:
            raise ValueError(f"expected uint8 [stored, {size}], not {self.pixels.dtype} {list(self.pixels.shape)}")
        if len(self.order) and not 0 <= self.order.min() <= self.order.max() < len(self.pixels):
            raise ValueError(f"`order` must be rows of the {len(self.pixels)} stored frames")

    @classmethod
    def from_rgb(cls, frames: np.ndarray) -> Self:
        """Wrap uint8 [T, H, W, 3]."""
        count, height, width, _ = frames.shape
        return cls(np.ascontiguousarray(frames).reshape(count, -1), height, width, np.arange(count))

    def __len__(self) -> int:
        return len(self.order)

    def take(self, indices: np.ndarray) -> Self:
        """These frames of the clip, without copying pixels."""
        return replace(self, order=self.order[indices])

    def oriented(self, *, quarter_turns: int, flip_axes: tuple[int, ...]) -> Self:
        """Flipped along the given axes (0 is top to bottom), then turned clockwise."""
        if not quarter_turns and not flip_axes:
            return self
        axes = tuple(axis + 1 for axis in flip_axes)
        planes = [np.rot90(np.flip(plane, axes), -quarter_turns, (1, 2)) for plane in self._planes()]
        pixels = np.concatenate([plane.reshape(len(self), -1) for plane in planes], axis=1)
        height, width = planes[0].shape[1:3]
        return type(self)(pixels, height, width, np.arange(len(self)), self.yuv)

    def _planes(self) -> list[np.ndarray]:
        shown = self.pixels[self.order]
        if self.yuv is None:
            return [shown.reshape(-1, self.height, self.width, 3)]
        area = self.height * self.width
        luma, *chroma = np.split(shown, [area, area + area // 4], axis=1)
        half = (-1, self.height // 2, self.width // 2)
        return [luma.reshape(-1, self.height, self.width), *(plane.reshape(half) for plane in chroma)]
