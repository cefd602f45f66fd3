"""State and action at the model's widths, with their masks."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from cotrain.errors import CotrainError


@dataclass(frozen=True)
class Masked:
    """Rows of normalised numbers, and which of them are real."""

    values: np.ndarray  # float [rows, width]
    mask: np.ndarray  # bool, broadcastable to `values`

    @classmethod
    def whole(cls, values: np.ndarray) -> Self:
        return cls(values, np.ones(1, bool))

    @classmethod
    def absent(cls, rows: int) -> Self:
        return cls.whole(np.zeros((rows, 0)))

    def padded(self, kind: str, width: int) -> tuple[np.ndarray, np.ndarray]:
        """float32 and bool [rows, width]; zero wherever the mask is false."""
        rows, used = self.values.shape
        check_width(kind, used, width)
        values, mask = np.zeros((rows, width), np.float32), np.zeros((rows, width), bool)
        mask[:, :used] = self.mask
        with np.errstate(over="ignore"):  # refused once it is known that these values reach the model
            values[:, :used] = np.where(self.mask, self.values, 0)
        return values, mask


def check_width(kind: str, used: int, width: int) -> None:
    if used > width:
        raise CotrainError(
            f"the {kind} is {used} wide, but max_{kind}_dim is {width}.", "Raise that, or use fewer parts."
        )
