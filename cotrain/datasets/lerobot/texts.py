"""Instructions, from wherever a dataset keeps them: indices into a list of tasks, text columns, or a file."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from cotrain import limits
from cotrain.datasets.index import Texts
from cotrain.datasets.json_files import check_size, read_json_lines, whole_number
from cotrain.datasets.storage import Folder
from cotrain.datasets.tables import column_of, is_numeric, is_text, numbers_of, read_columns, with_table
from cotrain.errors import CotrainError, DataFault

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
    def open(cls, folder: Folder, name: str, *, is_index: bool, listings: Sequence[str]) -> Self:
        """`listings` are the tables that list the episodes, in a dataset whose metadata is in parquet."""
        if name == EPISODE_TASKS and lists_tasks(folder, listings):
            return cls(name, by_episode=_read_listed_tasks(folder, listings))
        if name in EPISODE_SOURCES:
            return cls(name, by_episode=_read_episode_texts(folder, *EPISODE_SOURCES[name]))
        kind = "subtask" if name == SUBTASK_COLUMN else "task"
        return cls(name, by_index=_read_tasks(folder, kind, prefer_parquet=bool(listings)) if is_index else None)

    def rows(self, table: pa.Table, episode_id: int, path: Path) -> np.ndarray:
        """object [rows]: each row's text, or None."""
        if self.by_episode is not None:
            return np.full(len(table), self.by_episode.get(episode_id), object)
        column = column_of(table, self.name, path)
        if self.name == PERSISTENT_COLUMN:
            return _active_subtasks(column[0].as_py(), numbers_of(table, "timestamp", path, 1)[:, 0])
        if not is_numeric(column.type) or self.by_index is None:
            if not is_text(column.type) and column.null_count < len(column):
                raise DataFault(f"{path}: column {self.name!r} holds {column.type}, not text. Restore the file.")
            return np.array([_first_text(cell) for cell in column.to_pylist()], object)
        numbers = numbers_of(table, self.name, path)
        indices = np.nan_to_num(numbers[:, 0], nan=-1) if numbers.size else np.full(len(table), -1)
        distinct, places = np.unique(indices, return_inverse=True)
        for index in distinct.tolist():
            if index >= 0 and index not in self.by_index:
                raise DataFault(
                    f"{path}: {self.name} is {index:g}, which the dataset's list of tasks lacks. Add it there."
                )
        return np.array([self.by_index.get(index) for index in distinct.tolist()], object)[places]


def text_spans(texts: Sequence[np.ndarray], length: int) -> list[tuple[int, Texts]]:
    """Where any source's text changes, with all sources' texts from there on."""
    changes = np.zeros(length, bool)
    changes[:1] = True
    for rows in texts:
        changes[1:] |= rows[1:] != rows[:-1]
    return [(start, tuple(rows[start] for rows in texts)) for start in np.flatnonzero(changes).tolist()]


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


def lists_tasks(folder: Folder, listings: Sequence[str]) -> bool:
    return bool(listings) and with_table(folder.path(listings[0]), lambda file: "tasks" in file.schema_arrow.names)


def _read_listed_tasks(folder: Folder, listings: Sequence[str]) -> dict[int, str | None]:
    tasks: dict[int, str | None] = {}
    for path in map(folder.path, listings):
        table = read_columns(path, {"episode_index", "tasks"}.__contains__)
        numbers = numbers_of(table, "episode_index", path, 1)[:, 0].astype(np.int64).tolist()
        tasks.update(zip(numbers, map(_first_text, column_of(table, "tasks", path).to_pylist()), strict=True))
    return tasks


def _read_episode_texts(folder: Folder, name: str, field: str) -> dict[int, str | None]:
    path = folder.path(name)
    lines = read_json_lines(path)
    return {whole_number(record, "episode_index", path, line): _first_text(record.get(field)) for line, record in lines}


def _read_tasks(folder: Folder, kind: str, prefer_parquet: bool) -> dict[int, str | None]:
    names = [f"meta/{kind}s.parquet", f"meta/{kind}s.jsonl"][:: 1 if prefer_parquet else -1]
    path = folder.path(next((name for name in names if folder.has(name)), names[0]))
    records = _table_records(path, kind) if path.suffix == ".parquet" else read_json_lines(path)
    tasks: dict[int, str | None] = {}
    for line, record in records:
        index, text = whole_number(record, f"{kind}_index", path, line), record.get(kind, 0)
        if not isinstance(text, str | list | None):
            raise CotrainError(f"{path}, line {line}: {kind!r} must hold the text of the {kind}. Mend the line.")
        if tasks.setdefault(index, _first_text(text)) != _first_text(text):
            raise CotrainError(f"{path}, line {line}: {kind}_index {index} has two different texts. Keep one.")
    return tasks


def _table_records(path: Path, kind: str) -> list[tuple[int, dict[str, Any]]]:
    check_size(path, limits.LISTING_BYTES)
    table = read_columns(path, lambda _: True)
    texts = [field.name for field in table.schema if is_text(field.type)]
    # pandas stored the text as its index, under a name that changed between LeRobot's releases.
    pandas = (table.schema.metadata or {}).get(b"pandas", b"")
    named = [name for name in texts if name == kind or f"[{json.dumps(name)}]".encode() in pandas] or texts
    if not named or f"{kind}_index" not in table.column_names:
        raise CotrainError(f"{path}: needs a column `{kind}_index` and a column of text. Restore the file.")
    pairs = zip(table[f"{kind}_index"].to_pylist(), table[named[0]].to_pylist(), strict=True)
    return [(row, {f"{kind}_index": index, kind: text}) for row, (index, text) in enumerate(pairs, start=1)]
