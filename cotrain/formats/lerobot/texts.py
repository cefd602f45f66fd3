"""Instructions, from wherever a dataset keeps them: indices into a list of tasks, text columns, or a file."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from cotrain import limits
from cotrain.errors import CotrainError, DataFault
from cotrain.formats.parquet import column_of, is_numeric, is_text, numbers_of, read_columns, with_table
from cotrain.storage.file import File, Storage
from cotrain.storage.json_files import check_size, read_json_lines, whole_number

SUBTASK_COLUMN = "subtask_index"
PERSISTENT_COLUMN = "language_persistent"
# Sources that give one text for a whole episode: the file, and the field of its lines.
_DETAILS = "meta/episodes_detail_global_instruction.jsonl"
EPISODE_TASKS = "episode_tasks"
EPISODE_SOURCES = {
    EPISODE_TASKS: ("meta/episodes.jsonl", "tasks"),
    "detailed_global_instruction_medium": (_DETAILS, "detailed_global_instruction_medium"),
    "detailed_global_instruction_concise": (_DETAILS, "detailed_global_instruction_concise"),
}
TEXT_FILES = (
    *(f"meta/{kind}s.{ending}" for kind in ("task", "subtask") for ending in ("parquet", "jsonl")),
    *(name for name, _ in EPISODE_SOURCES.values()),
)


@dataclass(frozen=True)
class TextSource:
    """Turns an episode's rows into text."""

    name: str
    by_index: Mapping[int, str | None] | None = None
    by_episode: Mapping[int, str | None] | None = None

    @classmethod
    def open(cls, storage: Storage, name: str, *, is_index: bool, listings: Sequence[str]) -> Self:
        """`listings` are the tables that list the episodes, in a dataset whose metadata is in parquet."""
        if name == EPISODE_TASKS and lists_tasks(storage, listings):
            return cls(name, by_episode=_read_listed_tasks(storage, listings))
        if name in EPISODE_SOURCES:
            return cls(name, by_episode=_read_episode_texts(storage, *EPISODE_SOURCES[name]))
        kind = "subtask" if name == SUBTASK_COLUMN else "task"
        return cls(name, by_index=_read_tasks(storage, kind, prefer_parquet=bool(listings)) if is_index else None)

    def rows(self, table: pa.Table, episode_id: int, file: File) -> np.ndarray:
        """object [rows]: each row's text, or None."""
        if self.by_episode is not None:
            return np.full(len(table), self.by_episode.get(episode_id), object)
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


def lists_tasks(storage: Storage, listings: Sequence[str]) -> bool:
    return bool(listings) and with_table(
        storage.file(listings[0]), lambda parquet: "tasks" in parquet.schema_arrow.names
    )


def _read_listed_tasks(storage: Storage, listings: Sequence[str]) -> dict[int, str | None]:
    tasks: dict[int, str | None] = {}
    for file in map(storage.file, listings):
        table = read_columns(file, {"episode_index", "tasks"}.__contains__)
        numbers = numbers_of(table, "episode_index", file, 1)[:, 0].astype(np.int64).tolist()
        tasks.update(zip(numbers, map(_first_text, column_of(table, "tasks", file).to_pylist()), strict=True))
    return tasks


def _read_episode_texts(storage: Storage, name: str, field: str) -> dict[int, str | None]:
    file = storage.file(name)
    lines = read_json_lines(file)
    return {whole_number(record, "episode_index", file, line): _first_text(record.get(field)) for line, record in lines}


def _read_tasks(storage: Storage, kind: str, prefer_parquet: bool) -> dict[int, str | None]:
    names = [f"meta/{kind}s.parquet", f"meta/{kind}s.jsonl"][:: 1 if prefer_parquet else -1]
    file = storage.file(next((name for name in names if storage.has(name)), names[0]))
    records = _table_records(file, kind) if file.name.endswith(".parquet") else read_json_lines(file)
    tasks: dict[int, str | None] = {}
    for line, record in records:
        index, text = whole_number(record, f"{kind}_index", file, line), record.get(kind, 0)
        if not isinstance(text, str | list | None):
            raise CotrainError(f"{kind!r} must hold the text of the {kind}.", "Fix the line.", file=file, line=line)
        if tasks.setdefault(index, _first_text(text)) != _first_text(text):
            raise CotrainError(f"{kind}_index {index} has two different texts.", "Keep one.", file=file, line=line)
    return tasks


def _table_records(file: File, kind: str) -> list[tuple[int, dict[str, Any]]]:
    check_size(file, limits.LISTING_BYTES)
    table = read_columns(file, lambda _: True)
    texts = [field.name for field in table.schema if is_text(field.type)]
    # pandas stored the text as its index, under a name that changed between LeRobot's releases.
    pandas = (table.schema.metadata or {}).get(b"pandas", b"")
    named = [name for name in texts if name == kind or f"[{json.dumps(name)}]".encode() in pandas] or texts
    if not named or f"{kind}_index" not in table.column_names:
        raise CotrainError(f"needs a column `{kind}_index` and a column of text.", "Restore the file.", file=file)
    pairs = zip(table[f"{kind}_index"].to_pylist(), table[named[0]].to_pylist(), strict=True)
    return [(row, {f"{kind}_index": index, kind: text}) for row, (index, text) in enumerate(pairs, start=1)]
