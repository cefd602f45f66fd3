"""The files that list a dataset's episodes, with their pointers and subtasks."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa

from cotrain import limits
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.formats.lerobot.metadata import Info
from cotrain.formats.names import words_of
from cotrain.formats.parquet import is_list, is_numeric, is_text, numbers_of, read_columns, with_table
from cotrain.storage.base import File, LfsPointer, Storage
from cotrain.storage.text_files import check_size, read_json_lines, whole_number

_OF_EPISODE = {
    "episode_index": r"episode (index|idx)",
    "length": r"(episode )?length|num frames",
    "dataset_from_index": r"data(set)? from (index|idx)",
    "dataset_to_index": r"data(set)? to (index|idx)",
}
_OF_FILE = {
    "chunk_index": r"chunk( index| idx| id)?",
    "file_index": r"file( index| idx| id)?",
    "from_timestamp": r"(from|start) (timestamp|time|ts)",
    "to_timestamp": r"(to|end) (timestamp|time|ts)",
}
_EVERY_CAMERA = "videos"

_START = re.compile(r"(start|from|first|begin)_(frame|index|idx|step)(_index|_idx)?|frame_(start|from|begin)")
_END = re.compile(r"(end|to|last|stop)_(frame|index|idx|step)(_index|_idx)?|frame_(end|to|stop)")
_TEXT = [  # from the likeliest
    re.compile(name)
    for name in ("action_text", r".*(instruction|text|description|caption)", "(sub_?)?task(_name)?", "label|name|skill")
]

Range = tuple[float, float, str | None]  # the first frame, one past the last, and the text

EPISODES = "meta/episodes.jsonl"
_TABLE = re.compile(r"meta/episodes/(chunk-\d+/)?(file|episodes?)[-_]\d+\.parquet")
_RESTORE = "Restore the file: the episodes cannot be found without it."

Pointers = dict[str, np.ndarray]  # [listed] under LeRobot's own names; NaN for null


def standard_name(column: str, cameras: Sequence[str] = ()) -> str | None:
    """LeRobot's own name for a column such as `data_file_index` or `video.front.from_timestamp`."""
    owner, _, field = column.rpartition("/")
    if field in _OF_FILE and owner.removeprefix("videos/") in cameras:
        return f"videos/{owner.removeprefix('videos/')}/{field}"
    spelt = " ".join(words_of(column))
    if name := next((name for name, pattern in _OF_EPISODE.items() if re.fullmatch(pattern, spelt)), None):
        return name
    for field, pattern in _OF_FILE.items():
        if match := re.fullmatch(rf"(?P<videos>videos? )?(?P<owner>(\S+ )*?){pattern}", spelt):
            if not match["videos"] and match["owner"] in ("", "data ", "episode "):
                return f"data/{field}" if field.endswith("index") else None
            if not match["owner"]:
                return f"{_EVERY_CAMERA}/{field}"
            keys = [key for key in cameras if f" {' '.join(words_of(key))} ".endswith(f" {match['owner']}")]
            return f"videos/{keys[0]}/{field}" if len(keys) == 1 else None
    return None


def pointer_columns(table: pa.Table, cameras: Sequence[str], file: File) -> dict[str, np.ndarray]:
    """float64 [episodes] by standard name, with NaN for null. Other spellings fill the gaps in the standard one."""
    found: dict[str, np.ndarray] = {}
    for column in sorted(table.column_names, key=lambda column: column != standard_name(column, cameras)):
        if name := standard_name(column, cameras):
            numbers = _numbers(table, column, file)
            found[name] = np.where(np.isnan(found[name]), numbers, found[name]) if name in found else numbers
    for column in _OF_FILE:
        if (shared := found.pop(f"{_EVERY_CAMERA}/{column}", None)) is not None:
            found = {f"videos/{camera}/{column}": shared for camera in cameras} | found
    ids = found.get("episode_index")
    if ids is None or not ((ids >= 0) & (ids < 2**53) & (ids == np.floor(ids))).all():
        held = f"it has only {listing(table.column_names)}" if ids is None else "it has a null, or another value"
        raise CotrainError(
            f"`episode_index` must hold whole numbers, 0 or more, but {held}.", "Fix that column.", file=file
        )
    return found


def _numbers(table: pa.Table, column: str, file: File) -> np.ndarray:
    if is_text(table[column].type):  # "3", or "chunk-003"
        matches = (re.fullmatch(r"([a-z]+[-_])?(\d+\.?\d*)", str(cell)) for cell in table[column].to_pylist())
        return np.array([float(match[2]) if match else np.nan for match in matches])
    try:
        return numbers_of(table, column, file, 1)[:, 0]
    except DataFault:  # nulls alone, or something else under a like name, such as a date
        return np.full(len(table), np.nan)


def range_fields(examples: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    """By source, its fields: one list of records, as AgiBot writes, or three lists, as LeRobot's annotator does."""
    found: dict[str, tuple[str, ...]] = {}
    for name, value in examples.items():
        lists = tuple(name.removesuffix("names") + ending for ending in ("names", "start_frames", "end_frames"))
        if lists[0] == name and all(one in examples for one in lists):
            found[name] = lists
        elif isinstance(value, list) and any(map(_is_range, value)):
            found[name] = (name,)
    return found


def ranges_of(values: Sequence[Any]) -> list[Range] | None:
    """From one episode's values of a source's fields. None if they are not ranges with a text each."""
    lists: list[Any] = [[] if value is None else value for value in values]
    if not all(isinstance(one, list) and len(one) == len(lists[0]) for one in lists):
        return None
    if len(lists) > 1:
        given = [(start, end, text) for text, start, end in zip(*lists, strict=True)]
    elif all(isinstance(record, dict) for record in lists[0]):
        given = [(_first(record, _START), _first(record, _END), _first(record, *_TEXT)) for record in lists[0]]
    else:
        return None
    includes_end = len(lists) > 1  # as LeRobot reads its own lists
    try:
        ranges = [(float(start), float(end) + includes_end, text) for start, end, text in given]
    except (TypeError, ValueError, OverflowError):
        return None
    is_sound = all(start <= stop and isinstance(text, str | None) for start, stop, text in ranges)
    return sorted(ranges, key=lambda one: one[0]) if is_sound else None


def texts_of(ranges: Sequence[Range], frames: np.ndarray) -> np.ndarray:
    """object, like `frames`. The later of two ranges holds, and a frame in none has None."""
    texts = np.full(len(frames), None, object)
    following = {frames[-1] + 1, *(start for start, _, _ in ranges)}
    for start, stop, text in ranges:
        # A gap of one frame shows a writer who counted the last frame in.
        texts[(frames >= start) & (frames < stop + (stop + 1 in following))] = text
    return texts


def _is_range(record: object) -> bool:
    return isinstance(record, dict) and all(_values(record, *keys) for keys in ([_START], [_END], _TEXT))


def _values(record: Mapping[str, Any], *patterns: re.Pattern[str]) -> list[Any]:
    return [value for pattern in patterns for key, value in record.items() if pattern.fullmatch(key)]


def _first(record: Mapping[str, Any], *patterns: re.Pattern[str]) -> Any:
    return next((value for value in _values(record, *patterns) if value not in (None, "")), None)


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
