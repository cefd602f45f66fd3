"""Read a table's file, and cut it into its episodes."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from cotrain.errors import DataFault
from cotrain.formats.lerobot.catalogue import Catalogue
from cotrain.formats.lerobot.texts import PERSISTENT_COLUMN, TextSource
from cotrain.formats.parquet import numbers_of, read_columns
from cotrain.formats.protocol import Table
from cotrain.storage.file import RESTORE, File


def read_tables(
    file: File, episodes: list[int], catalogue: Catalogue, widths: Mapping[str, int], sources: Sequence[TextSource]
) -> list[tuple[int, Table | DataFault]]:
    """Each episode's number and table. `episodes` count through the catalogue."""
    numbers = catalogue.ids[episodes].tolist()
    if not catalogue.is_located(episodes[0]):
        return [(number, catalogue.unlocated(episode)) for number, episode in zip(numbers, episodes, strict=True)]
    wanted = {"episode_index", "frame_index", *widths, *(source.name for source in sources)}
    if PERSISTENT_COLUMN in wanted:
        wanted.add("timestamp")
    try:
        table = read_columns(file, wanted.__contains__)
        ranges = _row_ranges(table, file, episodes, catalogue)
    except DataFault as fault:
        return [(number, fault) for number in numbers]
    tables: list[tuple[int, Table | DataFault]] = []
    for number, rows in zip(numbers, ranges, strict=True):
        try:
            tables.append((number, _episode(table, rows, number, file, widths, sources)))
        except DataFault as fault:
            tables.append((number, fault))
    return tables


def _row_ranges(table: pa.Table, file: File, episodes: list[int], catalogue: Catalogue) -> list[range | None]:
    if not catalogue.shares_tables:
        return [range(len(table))]
    if "episode_index" not in table.column_names:
        starts, lengths = catalogue.declared_rows[episodes].tolist(), catalogue.declared_lengths[episodes].tolist()
        declared = [range(start, start + length) for start, length in zip(starts, lengths, strict=True)]
        return [rows if rows.stop <= len(table) else None for rows in declared]
    owners = numbers_of(table, "episode_index", file, 1)[:, 0]
    edges = [0, *(np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist(), len(owners)] if len(owners) else []
    runs: dict[float, range | None] = {}
    for start, stop in pairwise(edges):
        runs[owners[start]] = None if owners[start] in runs else range(start, stop)
    return [runs.get(number) for number in catalogue.ids[episodes].tolist()]


def _episode(
    table: pa.Table,
    rows: range | None,
    number: int,
    file: File,
    widths: Mapping[str, int],
    sources: Sequence[TextSource],
) -> Table:
    if rows is None:
        cause = f"the rows of episode {number} are scattered, or are neither here nor in exactly one other table."
        raise DataFault(cause, RESTORE, file=file)
    if not rows:
        return Table(0)
    table = table.slice(rows.start, len(rows))
    if "frame_index" in table.column_names:
        order = numbers_of(table, "frame_index", file, 1)[:, 0]
        if (order[1:] < order[:-1]).any():
            raise DataFault(
                f"the rows of episode {number} are not in the order of `frame_index`.", "Sort them.", file=file
            )
    numbers = {name: numbers_of(table, name, file, width) for name, width in widths.items()}
    return Table(len(rows), numbers, {source.name: source.rows(table, number, file) for source in sources}, rows.start)
