"""The one random draw that decides how every frame and view of a sample looks."""

from dataclasses import dataclass
from typing import Self

import numpy as np

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
JITTER_RANGES = {BRIGHTNESS: (0.7, 1.3), CONTRAST: (0.6, 1.4), SATURATION: (0.5, 1.5), HUE: (-0.08, 0.08)}  # hue: turns
GREY_WEIGHTS = (0.2989, 0.587, 0.114)


@dataclass(frozen=True)
class Augmentation:
    """The default is for evaluation: a centred crop and no jitter."""

    corner: tuple[float, float] | None = None  # where the crop lies in its margin, down and across, each in [0, 1)
    jitter: tuple[tuple[int, float], ...] = ()  # (operation, factor), in the order applied

    @classmethod
    def draw(cls, rng: np.random.Generator) -> Self:
        corner = (rng.random(), rng.random())
        operations = rng.permutation(len(JITTER_RANGES)).tolist()
        return cls(corner, tuple((operation, rng.uniform(*JITTER_RANGES[operation])) for operation in operations))

    def offset(self, axis: int, margin: int) -> int:
        """The crop's first row (axis 0) or column, given the pixels that it leaves out."""
        return round(margin / 2) if self.corner is None else int(self.corner[axis] * (margin + 1))
