"""One pass over the tables, to find each episode's true rows and instructions."""

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa

from cotrain.datasets.files import RESTORE, LfsPointer
from cotrain.datasets.index import ScannedEpisode
from cotrain.datasets.lerobot.catalogue import Catalogue
from cotrain.datasets.lerobot.texts import PERSISTENT_COLUMN, TextSource, text_spans
from cotrain.datasets.tables import numbers_of, read_columns
from cotrain.errors import DataFault, StorageFault

Item = TypeVar("Item")
Result = TypeVar("Result")

_FILES_AHEAD = 2


def read_ahead(read: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, with the next few files on their way, as network storage is slow to answer."""
    with ThreadPoolExecutor(_FILES_AHEAD) as pool:
        waiting: deque[Future[Result]] = deque()
        for item in items:
            waiting.append(pool.submit(read, item))
            if len(waiting) > _FILES_AHEAD:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def scan_table(
    path: Path, episodes: list[int], catalogue: Catalogue, widths: Mapping[str, int], sources: Sequence[TextSource]
) -> list[tuple[int, ScannedEpisode]]:
    """A table that cannot be read keeps its declared lengths, so that training meets it and counts it."""

    def failed(episode: int, fault: DataFault) -> ScannedEpisode:
        if isinstance(fault, LfsPointer | StorageFault):  # not a property of the data, so not to be cached
            raise fault
        length = int(catalogue.declared_lengths[episode])
        return ScannedEpisode(length, fault=str(fault) if length else None)

    wanted = {"episode_index", "frame_index", *widths, *(source.name for source in sources)}
    if PERSISTENT_COLUMN in wanted:
        wanted.add("timestamp")
    try:
        table = read_columns(path, wanted.__contains__)
        ranges = _row_ranges(table, path, episodes, catalogue)
    except DataFault as fault:
        return [(episode, failed(episode, fault)) for episode in episodes]
    scanned = []
    for episode, rows in zip(episodes, ranges, strict=True):
        number = int(catalogue.ids[episode])
        try:
            if rows is None:
                raise DataFault(f"{path}: the rows of episode {number} are missing or scattered. {RESTORE}")
            scanned.append((episode, _scan_rows(table, rows, number, path, widths, sources)))
        except DataFault as fault:
            scanned.append((episode, failed(episode, fault)))
    return scanned


def _row_ranges(table: pa.Table, path: Path, episodes: list[int], catalogue: Catalogue) -> list[range | None]:
    if not catalogue.shares_tables:
        return [range(len(table))]
    if "episode_index" not in table.column_names:
        starts, lengths = catalogue.declared_rows[episodes].tolist(), catalogue.declared_lengths[episodes].tolist()
        declared = [range(start, start + length) for start, length in zip(starts, lengths, strict=True)]
        return [rows if rows.stop <= len(table) else None for rows in declared]
    owners = numbers_of(table, "episode_index", path, 1)[:, 0]
    edges = [0, *(np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist(), len(owners)] if len(owners) else []
    runs: dict[float, range | None] = {}
    for start, stop in pairwise(edges):
        runs[owners[start]] = None if owners[start] in runs else range(start, stop)
    return [runs.get(number) for number in catalogue.ids[episodes].tolist()]


def _scan_rows(
    table: pa.Table, rows: range, number: int, path: Path, widths: Mapping[str, int], sources: Sequence[TextSource]
) -> ScannedEpisode:
    if not rows:
        return ScannedEpisode(0)
    table = table.slice(rows.start, len(rows))
    if "frame_index" in table.column_names:
        order = numbers_of(table, "frame_index", path, 1)[:, 0]
        if (order[1:] < order[:-1]).any():
            raise DataFault(f"{path}: the rows of episode {number} are not in the order of `frame_index`. Sort them.")
    checksum = 0
    for name, width in widths.items():
        checksum = zlib.crc32(numbers_of(table, name, path, width).tobytes(), checksum)
    spans = text_spans([source.rows(table, number, path) for source in sources], len(rows))
    return ScannedEpisode(len(rows), rows.start, spans, checksum)
