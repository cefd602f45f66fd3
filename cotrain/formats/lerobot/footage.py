"""A camera whose pictures are in a LeRobot table, encoded or as arrays, and the times of a table's rows."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cotrain.errors import DataFault
from cotrain.formats.parquet import column_of, is_list, numbers_of, read_rows, row_batches, with_table
from cotrain.storage.base import RESTORE, File, Missing, Seal
from cotrain.storage.local import stays_inside
from cotrain.video.decode import allocate_frames
from cotrain.video.frames import Clip, EpisodeRows, Footage, Frames
from cotrain.video.images import read_pictures

CLOCKS = ("timestamp", "frame_index")
_BATCH_ROWS = 32
_ARRAY_BATCH_ROWS = 4
_COLOUR_CHANNELS = (3, 4)  # a fourth is alpha or depth


@dataclass(frozen=True)
class Timestamps:
    """Reads each row's time, as float64 [length] in seconds."""

    table: File
    columns: tuple[str, ...]  # those of CLOCKS that the dataset has

    def __call__(self, episode: EpisodeRows) -> np.ndarray:
        rows = read_rows(self.table, self.columns, episode.first_row, episode.first_row + episode.length)
        if "frame_index" in rows.column_names:
            numbers = numbers_of(rows, "frame_index", self.table)[:, 0]
            # Gaps in it show removed rows, even where the timestamps drift or were written again.
            if len(steps := np.diff(numbers)) and np.median(steps) == 1 and steps.max() > 1:
                return numbers / episode.fps
        if "timestamp" not in self.columns:
            return np.arange(episode.length) / episode.fps
        return numbers_of(rows, "timestamp", self.table)[:, 0]


@dataclass(frozen=True)
class TablePictures(Footage):
    """A column with one picture a row: its encoded bytes, or the path of its file."""

    column: str
    number: int  # the episode's

    def read(self, rows: np.ndarray, episode: EpisodeRows) -> Frames:
        rows = rows + episode.first_row
        cells = with_table(self.file, lambda parquet: self._cells(parquet, rows))
        names = (f"{self.file}, column {self.column!r}, row {row}" for row in rows)
        pictures = ((where, self._content(cell, where)) for where, cell in zip(names, cells, strict=True))
        return read_pictures(self.file, pictures, len(rows))

    def fetch(self, rows: np.ndarray, episode: EpisodeRows) -> None:
        for cell in with_table(self.file, lambda parquet: self._cells(parquet, rows + episode.first_row)):
            self._content(cell, str(self.file))

    def _cells(self, parquet: Any, rows: np.ndarray) -> list[object]:
        cells: list[object] = []
        start = int(rows[0])
        for batch in row_batches(parquet, [self.column], start, int(rows[-1]) + 1, _BATCH_ROWS):
            inside = rows[(rows >= start) & (rows < start + len(batch))]
            cells += column_of(batch, self.column, self.file).take(inside - start).to_pylist()
            start += len(batch)
        if len(cells) != len(rows):
            raise DataFault(
                f"column {self.column!r} has fewer rows than the table had at set-up.", RESTORE, file=self.file
            )
        return cells

    def _content(self, cell: object, where: str) -> bytes:
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, str):
            seal = self.file.seal and Seal(self.file.seal.set_up_ns)
            return replace(self._picture_file(cell), seal=seal).read_bytes()
        if not isinstance(cell, bytes):
            raise DataFault("holds no picture.", RESTORE, file=where)
        return cell

    def _picture_file(self, name: str) -> File:
        if not stays_inside(name):
            raise DataFault(
                f"the image path {name[:200]!r} is not inside the dataset's folder.",
                "Make it relative to that folder.",
                file=self.file,
            )
        # LeRobot writes only a picture's own name, and keeps the file in a folder for the camera and episode.
        paths = [name, *(f"images/{self.column}/episode{mark}{self.number:06d}/{name}" for mark in "_-")]
        return self.file.storage.file(
            next((path for path in paths if stays_inside(path) and self.file.storage.has(path)), name)
        )


@dataclass(frozen=True)
class ArrayPictures(Footage):
    column: str
    shape: tuple[int, ...]  # as declared; it counts only where the arrays are stored flat

    def read(self, rows: np.ndarray, episode: EpisodeRows) -> Frames:
        clip = with_table(self.file, lambda parquet: self._clip(parquet, rows + episode.first_row))
        return Frames(clip, np.ones(len(rows), bool))

    def _clip(self, parquet: Any, rows: np.ndarray) -> Clip:
        clip, filled, start = None, 0, int(rows[0])
        for batch in row_batches(parquet, [self.column], start, int(rows[-1]) + 1, _ARRAY_BATCH_ROWS):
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


@dataclass(frozen=True)
class Unlocated(Footage):
    cause: str
    advice: str

    def read(self, rows: np.ndarray, episode: EpisodeRows) -> Frames:
        raise Missing(self.cause, self.advice).about(file=str(self.file))
