"""The files that list a dataset's episodes: one .jsonl file, or parquet tables."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa

from cotrain import limits
from cotrain.errors import CotrainError, DataFault
from cotrain.formats.lerobot.metadata import Info
from cotrain.formats.lerobot.pointers import pointer_columns, standard_name
from cotrain.formats.lerobot.subtasks import range_fields
from cotrain.formats.parquet import is_list, is_numeric, is_text, read_columns, with_table
from cotrain.storage.file import File, LfsPointer, Storage
from cotrain.storage.json_files import check_size, read_json_lines, whole_number

EPISODES = "meta/episodes.jsonl"
_TABLE = re.compile(r"meta/episodes/(chunk-\d+/)?(file|episodes?)[-_]\d+\.parquet")
_RESTORE = "Restore the file: the episodes cannot be found without it."

Pointers = dict[str, np.ndarray]  # [listed] under LeRobot's own names; NaN for null


@dataclass(frozen=True)
class EpisodeList:
    """A field inside another is named `outer.inner`."""

    storage: Storage
    tables: tuple[str, ...]  # those that can be read; none where a .jsonl file is the list
    examples: Mapping[str, Any]  # by field: one of its values, in outline
    damaged: Mapping[str, str] = field(default_factory=dict)  # table -> why it cannot be read

    @classmethod
    def read(cls, storage: Storage, info: Info, *, may_be_lines: bool) -> tuple[Self, Pointers]:
        names = list(filter(_TABLE.fullmatch, storage.names("meta/episodes"))) if info.shares_files else []
        if names:
            return cls._of_tables(storage, names, info.cameras)
        if may_be_lines and storage.has(EPISODES):
            return cls._of_lines(storage)
        missing = "meta/episodes/chunk-000/file-000.parquet" if info.shares_files else EPISODES
        raise CotrainError("the list of episodes is missing.", _RESTORE, file=storage.file(missing))

    @property
    def name(self) -> str:
        return "meta/episodes" if self.tables else EPISODES

    @property
    def subtask_sources(self) -> dict[str, tuple[str, ...]]:
        return range_fields(self.examples)

    @property
    def plain_fields(self) -> list[str]:
        """Those that hold a number, a truth value, a text or a list of texts, other than pointers to files."""
        return [
            name
            for name, value in self.examples.items()
            if not isinstance(value, list) or (value and isinstance(value[0], str))
            if not any(other.startswith(f"{name}.") for other in self.examples)  # a null in place of a record
            if not name.startswith(("data/", "videos/", "meta/", "stats/", "stats.", "dataset_from_", "dataset_to_"))
        ]

    def fields(self, names: Collection[str]) -> dict[str, dict[int, Any]]:
        """For those of the names that the list has, each episode number's value; None where it has none."""
        found: dict[str, dict[int, Any]] = {name: {} for name in names if name in self.examples}
        for number, record in self._records(found) if found else ():
            for name, values in found.items():
                values[number] = record.get(name)
        return found

    def _records(self, names: Collection[str]) -> Iterator[tuple[int, Mapping[str, Any]]]:
        if not self.tables:
            yield from ((number, record) for number, record, _ in _lines(self.storage.file(EPISODES)))
        for file in map(self.storage.file, self.tables):
            table = _read_flat(file, lambda name: name in names or standard_name(name) == "episode_index")
            numbers = pointer_columns(table, [], file)["episode_index"].astype(np.int64).tolist()
            yield from zip(numbers, table.to_pylist(), strict=True)

    @classmethod
    def _of_lines(cls, storage: Storage) -> tuple[Self, Pointers]:
        file = storage.file(EPISODES)
        examples: dict[str, Any] = {}
        numbers, lengths = [], []
        for number, record, line in _lines(file):
            numbers.append(number)
            lengths.append(np.nan if record.get("length") is None else whole_number(record, "length", file, line))
            for name, value in record.items():
                if examples.get(name) in (None, []):
                    examples[name] = value
        pointers = {"episode_index": np.array(numbers, np.int64), "length": np.array(lengths, np.float64)}
        return cls(storage, (), examples), pointers

    @classmethod
    def _of_tables(cls, storage: Storage, names: list[str], cameras: list[str]) -> tuple[Self, Pointers]:
        """A recorder that crashes leaves its last table without a footer. The episodes before it are sound."""
        storage.fetch(names)
        examples: dict[str, Any] = {}
        pieces, damaged = {}, {}
        for name in names:
            check_size(file := storage.file(name), limits.LISTING_BYTES)
            try:
                schema = _flat_schema(file)
                table = _read_flat(file, lambda column: standard_name(column, cameras) is not None)
                pieces[name] = pointer_columns(table, cameras, file)
                examples |= {one.name: _outline(one.type) for one in schema if examples.get(one.name) is None}
            except LfsPointer:
                raise
            except DataFault as fault:
                damaged[name] = fault.cause
        if not pieces:
            raise CotrainError(damaged[names[0]], _RESTORE).about(file=str(storage.file(names[0])))
        pointers = {
            column: np.concatenate(
                [piece.get(column, np.full(len(piece["episode_index"]), np.nan)) for piece in pieces.values()]
            )
            for column in dict.fromkeys(column for piece in pieces.values() for column in piece)
        }
        return cls(storage, tuple(pieces), examples, damaged), pointers


def _lines(file: File) -> Iterator[tuple[int, dict[str, Any], int]]:
    """Each episode's number, fields and line."""
    for line, record in read_json_lines(file):
        yield whole_number(record, "episode_index", file, line), dict(_flat_items(record)), line


def _flat_items(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _flat_items(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _flat_table(table: pa.Table) -> pa.Table:
    return _flat_table(table.flatten()) if any(map(pa.types.is_struct, table.schema.types)) else table


def _flat_schema(file: File) -> pa.Schema:
    return _flat_table(with_table(file, lambda parquet: parquet.schema_arrow).empty_table()).schema


def _read_flat(file: File, wanted: Callable[[str], bool]) -> pa.Table:
    names = list(filter(wanted, _flat_schema(file).names))
    table = read_columns(file, lambda outer: any(f"{name}.".startswith(f"{outer}.") for name in names))
    return _flat_table(table).select(names)


def _outline(kind: pa.DataType) -> Any:
    """A value of this type, with no content. A type that is neither numbers nor text gives an empty list."""
    if is_list(kind):
        return [_outline(kind.value_type)]
    if pa.types.is_struct(kind):
        return dict.fromkeys(member.name for member in kind)
    return None if pa.types.is_null(kind) else 0 if is_numeric(kind) else "" if is_text(kind) else []
