"""Read a table's file, and cut it into episodes with their numbers and instructions."""

import json
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa

from cotrain import limits
from cotrain.errors import CotrainError, DataFault
from cotrain.formats.base import Table
from cotrain.formats.lerobot.episode_list import EpisodeList, Range, ranges_of, texts_of
from cotrain.formats.lerobot.locations import EpisodeLocations
from cotrain.formats.parquet import column_of, is_numeric, is_text, numbers_of, read_columns
from cotrain.storage.base import RESTORE, File, LfsPointer, Storage
from cotrain.storage.text_files import check_size, read_json_lines, whole_number

SUBTASK_COLUMN = "subtask_index"
PERSISTENT_COLUMN = "language_persistent"
_ENDINGS = ("parquet", "jsonl")
# Sources that give one text for a whole episode: the file, and the field of its lines.
_DETAILS = "meta/episodes_detail_global_instruction.jsonl"
EPISODE_TASKS = "episode_tasks"
EPISODE_SOURCES = {
    EPISODE_TASKS: ("meta/episodes.jsonl", "tasks"),
    "detailed_global_instruction_medium": (_DETAILS, "detailed_global_instruction_medium"),
    "detailed_global_instruction_concise": (_DETAILS, "detailed_global_instruction_concise"),
}


@dataclass(frozen=True)
class TextSource:
    """Turns an episode's rows into text."""

    name: str
    by_index: Mapping[int, str | None] | None = None
    by_episode: Mapping[int, str | None] | None = None
    by_range: Mapping[int, list[Range] | None] | None = None  # by episode; None for one whose ranges are malformed

    @classmethod
    def open(cls, episode_list: EpisodeList, name: str, *, is_index: bool) -> Self:
        storage = episode_list.storage
        if name == EPISODE_TASKS and (tasks := episode_list.fields(["tasks"])):
            return cls(name, by_episode={number: _first_text(cell) for number, cell in tasks["tasks"].items()})
        if name in EPISODE_SOURCES:
            return cls(name, by_episode=_read_episode_texts(storage, *EPISODE_SOURCES[name]))
        if is_index:
            return cls(name, by_index=_read_tasks(storage, name, prefer_parquet=bool(episode_list.tables)))
        if names := episode_list.subtask_sources.get(name):
            fields = list(episode_list.fields(names).values())
            return cls(name, by_range={number: ranges_of([field[number] for field in fields]) for number in fields[0]})
        return cls(name)

    def rows(self, table: pa.Table, episode_id: int, file: File) -> np.ndarray:
        """object [rows]: each row's text, or None."""
        if self.by_episode is not None:
            return np.full(len(table), self.by_episode.get(episode_id), object)
        if self.by_range is not None and self.name not in table.column_names:
            if (ranges := self.by_range[episode_id]) is None:
                cause = f"in the episode list, {self.name!r} of episode {episode_id} is not frame ranges with texts."
                raise DataFault(cause, "Fix it, or leave the episode out with `exclude_episodes`.", file=file)
            is_numbered = "frame_index" in table.column_names
            frames = numbers_of(table, "frame_index", file, 1)[:, 0] if is_numbered else np.arange(len(table))
            return texts_of(ranges, frames)
        column = column_of(table, self.name, file)
        if self.name == PERSISTENT_COLUMN:
            return _active_subtasks(column[0].as_py(), numbers_of(table, "timestamp", file, 1)[:, 0])
        if not is_numeric(column.type) or self.by_index is None:
            if not is_text(column.type) and column.null_count < len(column):
                raise DataFault(f"column {self.name!r} holds {column.type}, not text.", "Restore the file.", file=file)
            return np.array([_first_text(cell) for cell in column.to_pylist()], object)
        numbers = numbers_of(table, self.name, file)
        indices = np.nan_to_num(numbers[:, 0], nan=-1) if numbers.size else np.full(len(table), -1)
        distinct, inverse = np.unique(indices, return_inverse=True)
        for index in distinct.tolist():
            if index >= 0 and index not in self.by_index:
                raise DataFault(
                    f"{self.name} is {index:g}, which the dataset's list of tasks lacks.", "Add it there.", file=file
                )
        return np.array([self.by_index.get(index) for index in distinct.tolist()], object)[inverse]


def text_files(sources: Iterable[str]) -> list[str]:
    """All that the texts of these sources can come from, besides the tables and the episode list."""
    lists = (f"{stem}.{ending}" for source in sources for stem in _list_stems(source) for ending in _ENDINGS)
    return list(dict.fromkeys([*lists, *(name for name, _ in EPISODE_SOURCES.values())]))


def _list_stems(column: str) -> list[str]:
    """Where a column's numbers are looked up: `skill_index` in the list of skills, or without one in that of tasks."""
    own = [f"meta/{column.replace('_index', 's')}"] if re.fullmatch(r"\w+_index\w*", column) else []
    return own if column == SUBTASK_COLUMN else [*own, "meta/tasks"]


def _first_text(cell: Any) -> str | None:
    while isinstance(cell, list):
        cell = cell[0] if cell else None
    return cell if isinstance(cell, str) else None


def _active_subtasks(entries: Any, timestamps: np.ndarray) -> np.ndarray:
    texts = np.full(len(timestamps), None, object)
    subtasks = [entry for entry in entries or [] if isinstance(entry, dict) and entry.get("style") == "subtask"]
    for entry in sorted(subtasks, key=lambda entry: entry.get("timestamp") or 0):
        texts[timestamps >= (entry.get("timestamp") or 0) - 1e-4] = _first_text(entry.get("content"))
    return texts


def _read_episode_texts(storage: Storage, name: str, field: str) -> dict[int, str | None]:
    file = storage.file(name)
    lines = read_json_lines(file)
    return {whole_number(record, "episode_index", file, line): _first_text(record.get(field)) for line, record in lines}


def _read_tasks(storage: Storage, column: str, *, prefer_parquet: bool) -> dict[int, str | None]:
    stems = _list_stems(column)
    names = [f"{stem}.{ending}" for stem in stems for ending in _ENDINGS[:: 1 if prefer_parquet else -1]]
    name = next((name for name in names if storage.has(name)), names[-len(_ENDINGS)])
    kinds = ["task"] if name.startswith("meta/tasks.") else [column.partition("_index")[0], "task"]
    file = storage.file(name)
    tasks: dict[int, str | None] = {}
    for line, record in _table_records(file, kinds) if name.endswith(".parquet") else read_json_lines(file):
        kind = _kind_of(record, kinds)
        index, text = whole_number(record, f"{kind}_index", file, line), record.get(kind, record.get("task", 0))
        if not isinstance(text, str | list | None):
            raise CotrainError(f"{kind!r} must hold the text of the {kind}.", "Fix the line.", file=file, line=line)
        if tasks.setdefault(index, _first_text(text)) != _first_text(text):
            raise CotrainError(f"{kind}_index {index} has two different texts.", "Keep one.", file=file, line=line)
    return tasks


def _kind_of(fields: Container[str], kinds: list[str]) -> str:
    return next((kind for kind in kinds if f"{kind}_index" in fields), kinds[0])


def _table_records(file: File, kinds: list[str]) -> list[tuple[int, dict[str, Any]]]:
    check_size(file, limits.LISTING_BYTES)
    try:
        table = read_columns(file, lambda _: True)
    except LfsPointer:
        raise
    except DataFault as fault:  # no episode can do without it, so excluding some would not help
        advice = "Restore the file, or name another source under `instructions` in the embodiment."
        raise CotrainError(fault.cause, advice).about(file=fault.file) from None
    kind = _kind_of(table.column_names, kinds)
    texts = [field.name for field in table.schema if is_text(field.type)]
    # pandas stored the text as its index, under a name that changed between LeRobot's releases.
    pandas = (table.schema.metadata or {}).get(b"pandas", b"")
    named = [name for name in texts if name == kind or f"[{json.dumps(name)}]".encode() in pandas] or texts
    if not named or f"{kind}_index" not in table.column_names:
        raise CotrainError(f"needs a column `{kind}_index` and a column of text.", "Restore the file.", file=file)
    pairs = zip(table[f"{kind}_index"].to_pylist(), table[named[0]].to_pylist(), strict=True)
    return [(row, {f"{kind}_index": index, kind: text}) for row, (index, text) in enumerate(pairs, start=1)]


def read_tables(
    file: File,
    episodes: list[int],
    catalogue: EpisodeLocations,
    widths: Mapping[str, int],
    sources: Sequence[TextSource],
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


def _row_ranges(table: pa.Table, file: File, episodes: list[int], catalogue: EpisodeLocations) -> list[range | None]:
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
