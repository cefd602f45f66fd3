"""Where the numbers of a state or action part lie in a dataset's columns."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np


class Piece(NamedTuple):
    """Some of a column's numbers."""

    column: str
    start: int
    stop: int

    @property
    def width(self) -> int:
        return self.stop - self.start


def gather(parts: Mapping[str, tuple[Piece, ...]], columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Cut parts [..., width] out of columns [..., column width]."""
    return {
        name: np.concatenate([columns[column][..., start:stop] for column, start, stop in pieces], axis=-1)
        for name, pieces in parts.items()
    }
