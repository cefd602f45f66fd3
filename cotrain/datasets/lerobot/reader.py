"""Numbers and frames of a LeRobot dataset's episodes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from cotrain.datasets.decoding import find_frames, read_frames
from cotrain.datasets.files import RESTORE
from cotrain.datasets.images import read_images
from cotrain.datasets.index import EpisodeIndex
from cotrain.datasets.lerobot.catalogue import Catalogue
from cotrain.datasets.lerobot.scanning import read_ahead
from cotrain.datasets.protocol import Columns, Frames, Schema
from cotrain.datasets.storage import Folder, stays_inside
from cotrain.datasets.tables import numbers_of, read_columns, read_rows
from cotrain.datasets.timeline import Alignment, Timeline, align
from cotrain.errors import DataFault

_REORDERED_FRAMES = 17  # with B-frames, the last packet of a file is one of so many last frames


@dataclass(frozen=True)
class LeRobotReader:
    """Holds no open file and no lock, so that threads share it and worker processes can copy it."""

    folder: Folder
    catalogue: Catalogue
    schema: Schema
    cameras_in_tables: frozenset[str]
    index: EpisodeIndex

    def file(self, episode: int, camera: str | None = None) -> str:
        return str(self._path(episode, camera))

    def numbers(self, episode: int, columns: Sequence[str], start: int, stop: int) -> Columns:
        self._check_table(episode)
        if not columns:
            return {}
        path, first = self._path(episode), int(self.index.first_rows[episode])
        return self._columns(read_rows(path, columns, first + start, first + stop), columns, path)

    def whole_episodes(self, episodes: np.ndarray, columns: Sequence[str]) -> Iterator[tuple[int, Columns | DataFault]]:
        def read(group: tuple[str, list[int]]) -> tuple[list[int], pa.Table | DataFault]:
            try:
                return group[1], read_columns(self.folder.root / group[0], columns.__contains__)
            except DataFault as fault:
                return group[1], fault

        for members, table in read_ahead(read, self.catalogue.by_table(episodes)):
            for episode in members:
                yield episode, self._episode_of(table, episode, columns)

    def frames(self, episode: int, camera: str, rows: np.ndarray) -> Frames:
        self._check_table(episode)
        path = self._path(episode, camera)
        if camera not in self.cameras_in_tables:
            return read_frames(path, partial(self._align, episode, camera, rows))
        find = partial(self._find_image, episode, camera)
        return Frames(read_images(path, camera, rows + self.index.first_rows[episode], find), np.ones(len(rows), bool))

    def examine(self, episode: int, camera: str) -> str | None:
        length = int(self.index.lengths[episode])
        ending = np.arange(max(0, length - _REORDERED_FRAMES), length)
        if camera in self.cameras_in_tables:
            return self.frames(episode, camera, ending[-1:]).adjustment
        return find_frames(self._path(episode, camera), partial(self._align, episode, camera, ending)).adjustment

    def _path(self, episode: int, camera: str | None = None) -> Path:
        return self.folder.root / self.catalogue.file_name(
            episode, None if camera in self.cameras_in_tables else camera
        )

    def _check_table(self, episode: int) -> None:
        if episode in self.index.faults:
            raise DataFault(self.index.faults[episode])

    def _columns(self, table: pa.Table, columns: Sequence[str], path: Path) -> Columns:
        return {name: numbers_of(table, name, path, self.schema.columns[name].width) for name in columns}

    def _episode_of(self, table: pa.Table | DataFault, episode: int, columns: Sequence[str]) -> Columns | DataFault:
        if isinstance(table, DataFault):
            return table
        try:
            self._check_table(episode)
            rows = table.slice(self.index.first_rows[episode], self.index.lengths[episode])
            return self._columns(rows, columns, self._path(episode))
        except DataFault as fault:
            return fault

    def _align(self, episode: int, camera: str, rows: np.ndarray, timeline: Timeline) -> Alignment:
        length, fps = int(self.index.lengths[episode]), self.schema.fps

        def timestamps() -> np.ndarray:
            if "timestamp" not in self.schema.columns:
                return np.arange(length) / fps
            return self.numbers(episode, ["timestamp"], 0, length)["timestamp"][:, 0]

        stretch = self.catalogue.stretch(episode, camera)
        try:
            if stretch and math.isnan(stretch.start_s):
                raise DataFault("the episode's from_timestamp is missing, or is another episode's too")
            return align(timeline, stretch, rows=rows, length=length, fps=fps, timestamps=timestamps)
        except DataFault as fault:
            raise DataFault(f"{self._path(episode, camera)}: {fault}. {RESTORE}") from None

    def _find_image(self, episode: int, camera: str, name: str) -> Path:
        if not stays_inside(name):
            raise DataFault(
                f"{self._path(episode)}: the image path {name[:200]!r} is not inside the dataset's folder. "
                "Make it relative to that folder."
            )
        # LeRobot writes only the file's name, and keeps the file in a folder for the camera and episode.
        number = self.index.ids[episode]
        candidates = [name, *(f"images/{camera}/episode{mark}{number:06d}/{name}" for mark in "_-")]
        return self.folder.path(
            next((path for path in candidates if stays_inside(path) and self.folder.has(path)), name)
        )
