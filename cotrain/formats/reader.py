"""The numbers and footage of an indexed dataset."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cotrain.errors import DataFault
from cotrain.formats.index import EpisodeIndex
from cotrain.formats.protocol import Columns, Format, Table
from cotrain.formats.schema import Schema
from cotrain.media.footage import EpisodeRows, Track
from cotrain.storage.file import RESTORE


@dataclass(frozen=True)
class Reader:
    """`episode` counts through `index`, and is not the dataset's own number. A bad file is a `DataFault`."""

    format: Format
    schema: Schema
    index: EpisodeIndex
    notes: tuple[str, ...]  # what was adjusted in indexing it
    barred_by: str  # what bars `index.barred_starts`

    def numbers(self, episode: int, columns: Sequence[str], start: int, stop: int) -> Columns:
        number = self._number(episode)
        if not columns:
            return {}
        read = self.format.rows(number, columns, range(start, stop), int(self.index.first_rows[episode]))
        return checked_columns(self.format, self.schema, number, read, columns, stop - start)

    def whole_episodes(self, episodes: np.ndarray, columns: Sequence[str]) -> Iterator[tuple[int, Columns | DataFault]]:
        """Each episode's columns, in any order, reading each file once."""
        for number, table in self.format.tables(self.index.ids[episodes], columns, []):
            episode = int(np.searchsorted(self.index.ids, number))
            yield episode, table if isinstance(table, DataFault) else self._columns(episode, table, columns)

    def track(self, episode: int, camera: str) -> Track:
        rows = EpisodeRows(int(self.index.lengths[episode]), self.schema.fps, int(self.index.first_rows[episode]))
        return Track(self.format.footage(self._number(episode), camera), rows)

    def table_file(self, episode: int) -> str:
        return self.format.table_file(int(self.index.ids[episode]))

    def _number(self, episode: int) -> int:
        """The dataset's own, for an episode whose table could be indexed."""
        if episode in self.index.faults:
            raise self.index.faults[episode].about()
        return int(self.index.ids[episode])

    def _columns(self, episode: int, table: Table, columns: Sequence[str]) -> Columns | DataFault:
        try:
            number, length = self._number(episode), int(self.index.lengths[episode])
            return checked_columns(self.format, self.schema, number, table.numbers, columns, length)
        except DataFault as fault:
            return fault


def checked_columns(
    format_: Format, schema: Schema, number: int, read: Mapping[str, np.ndarray], columns: Sequence[str], rows: int
) -> Columns:
    """What a format read, as float64 [rows, width]."""
    checked = {}
    for name in columns:
        shape = (rows, schema.columns[name].width)
        checked[name] = np.asarray(read.get(name, ()), np.float64) if rows else np.empty(shape)
        if checked[name].shape != shape:
            raise DataFault(
                f"column {name!r} of episode {number} has the shape {list(checked[name].shape)}, not {list(shape)}.",
                RESTORE,
                file=format_.table_file(number),
            )
    return checked
