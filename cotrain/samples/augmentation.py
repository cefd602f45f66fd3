"""The one random draw that decides how every frame and view of a sample looks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
GREY_WEIGHTS = (0.2989, 0.587, 0.114)
_MOST_HUE = 1 / 6  # turns that the kernel makes at once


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
