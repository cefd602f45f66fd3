"""What a LeRobot table holds for a camera: its rows' times, or its pictures."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cotrain.errors import DataFault
from cotrain.formats.parquet import column_of, numbers_of, read_rows, row_batches, with_table
from cotrain.media.footage import EpisodeRows, Footage, Frames
from cotrain.media.pictures import read_pictures
from cotrain.storage.changes import Seal
from cotrain.storage.file import RESTORE, File
from cotrain.storage.folder import stays_inside

CLOCKS = ("timestamp", "frame_index")
_BATCH_ROWS = 32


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
