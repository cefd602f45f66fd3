"""A camera stored as a column of arrays."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cotrain.errors import DataFault
from cotrain.formats.parquet import column_of, is_list, row_batches, with_table
from cotrain.media.clip import Clip
from cotrain.media.decoding import allocate_frames
from cotrain.media.footage import EpisodeRows, Footage, Frames
from cotrain.storage.file import RESTORE

_BATCH_ROWS = 4
_COLOUR_CHANNELS = (3, 4)  # a fourth is alpha or depth


@dataclass(frozen=True)
class ArrayPictures(Footage):
    column: str
    shape: tuple[int, ...]  # as declared; it counts only where the arrays are stored flat

    def read(self, rows: np.ndarray, episode: EpisodeRows) -> Frames:
        clip = with_table(self.file, lambda parquet: self._clip(parquet, rows + episode.first_row))
        return Frames(clip, np.ones(len(rows), bool))

    def _clip(self, parquet: Any, rows: np.ndarray) -> Clip:
        clip, filled, start = None, 0, int(rows[0])
        for batch in row_batches(parquet, [self.column], start, int(rows[-1]) + 1, _BATCH_ROWS):
            cells = column_of(batch, self.column, self.file)
            for row in rows[(rows >= start) & (rows < start + len(batch))].tolist():
                picture = _picture(cells.slice(row - start, 1), self.shape)
                if picture is None or (clip and picture.shape[:2] != (clip.height, clip.width)):
                    cause = f"row {row} of column {self.column!r} is not a uint8 colour picture of the camera's size."
                    raise DataFault(cause, RESTORE, file=self.file)
                if clip is None:
                    pixels = allocate_frames(self.file, len(rows), picture.size)
                    clip = Clip(pixels, picture.shape[0], picture.shape[1], np.arange(len(rows)))
                clip.pixels[filled] = picture.reshape(-1)
                filled += 1
            start += len(batch)
        if clip is None or filled < len(rows):
            cause = f"column {self.column!r} has fewer rows than the table had at set-up."
            raise DataFault(cause, RESTORE, file=self.file)
        return clip


def is_picture_shape(shape: tuple[int, ...]) -> bool:
    """Channels last or first."""
    return len(shape) == 3 and min(shape) > 1 and (shape[2] in _COLOUR_CHANNELS or shape[0] in _COLOUR_CHANNELS)


def _picture(cell: Any, declared: tuple[int, ...]) -> np.ndarray | None:
    """[H, W, 3] in 0 to 255, from an Arrow array of one row."""
    cell, sides = getattr(cell, "storage", cell), []
    while is_list(cell.type) and len(cell) and not cell.null_count:
        inner = cell.flatten()
        if hasattr(cell, "offsets") and np.ptp(np.diff(cell.offsets.to_numpy())):
            return None
        sides.append(len(inner) // len(cell))
        cell = inner
    values = cell.to_numpy(zero_copy_only=False)
    shape = tuple(sides) if len(sides) == 3 else declared
    if values.dtype.kind not in "ui" or not is_picture_shape(shape) or values.size != math.prod(shape):
        return None
    if values.min() < 0 or values.max() > 255:
        return None
    picture = values.reshape(shape)
    is_channel_last = shape[2] == 3 or (shape[2] in _COLOUR_CHANNELS and shape[0] != 3)
    return (picture if is_channel_last else picture.transpose(1, 2, 0))[..., :3]
