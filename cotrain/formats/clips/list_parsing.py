"""Read a list of clips from CSV, JSON, JSON lines, parquet or a pair of text files."""

import ast
import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from itertools import chain, count, zip_longest
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cotrain.errors import CotrainError, DataFault, brief
from cotrain.formats.clips.bounds import PAIR_NAMES, is_bound, is_start, is_stop
from cotrain.formats.clips.files import is_picture, is_video
from cotrain.formats.clips.table import (
    LIST_BYTES,
    LIST_COLUMNS,
    PATH_NAMES,
    TEXT_NAMES,
    ClipOptions,
    ClipTable,
    Row,
    check_extent,
    column_like,
    exactly,
    fatal,
    parse_delimited,
)
from cotrain.formats.parquet import with_table
from cotrain.storage.base import File, Storage
from cotrain.storage.text_files import check_size, parse_json, read_json_lines, read_text

_SEGMENT_KEYS = (
    "t2w_windows",
    "segments",
    "clips",
    "clip",
    "windows",
    "narrations",
    "annotations",
    "events",
    "actions",
)
_NARRATION_PASSES = ("narration_pass_1", "narration_pass_2")  # Ego4D's

TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
SPREADSHEETS = (".xlsx", ".xls", ".ods")
# Tools save JSON lines as .json, and arrays as .jsonl.
_TWO_OBJECTS = re.compile(r"\s*\{.*\}\s*\n[\s\ufeff]*\{")
_BULKY = re.compile(r"binary|^\w*list<\w+: (\w*list<\w+: )*(float|double|halffloat)")  # embedded files, and features


def records_of(value: Any, file: File) -> list[Row]:
    """A whole JSON file as a record for each video or clip."""
    if _are_records(value):
        return list(value)
    if isinstance(value, list) and all(isinstance(one, str) and is_video(one) for one in value):
        return [{"video": one} for one in value]
    if isinstance(value, dict):
        if any(isinstance(one, str) and is_video(one) and column_like([key], PATH_NAMES) for key, one in value.items()):
            return [value]
        if (rows := _from_columns(value) or _wrapped(value)) is not None:
            return rows
        keyed = value["database"] if isinstance(value.get("database"), dict) else value  # as in YouCook2
        if all(isinstance(one, dict) for one in keyed.values()):
            return [_keyed_record(name, one) for name, one in keyed.items()]
        if all(is_video(name) or is_picture(name) for name in value):
            return [
                {"video": name, "segments" if one and _are_records(one) else "caption": one}
                for name, one in value.items()
            ]
    raise CotrainError(
        "it holds neither a list of objects nor captions by file name.",
        'Write it as [{"video": "a.mp4", "caption": "..."}].',
        file=file,
    )


def segments_of(record: Row) -> Iterator[Row]:
    """A row for each segment that a video's record holds, or else the record itself."""
    if all(value in (None, "") for value in record.values()):
        return
    if len(record) > LIST_COLUMNS or not any(isinstance(value, list) for value in record.values()):
        yield record
    elif key := next((key for key in _SEGMENT_KEYS if _are_segments(record, key)), None):
        renamed = {"end_frame": "last_frame"} if key == "t2w_windows" else {}  # Cosmos 3 counts its last frame in
        for segment in record[key]:
            yield _segment({renamed.get(name, name): segment[name] for name in segment}, record, key)
    elif keys := _parallel_lists(record):
        for cells in zip(*(record[key] for key in keys), strict=True):
            yield _segment(dict(zip(keys, cells, strict=True)), record, *keys)
    else:
        yield _unpaired(record)


def _are_records(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _are_segments(record: Row, key: str) -> bool:
    """Boxes and tags are lists of records too. A video with no segments is a clip only if it has a caption."""
    if not _are_records(segments := record.get(key)):
        return False
    if not segments:
        return not column_like(record, TEXT_NAMES)
    return bool(column_like(segments[0], (*TEXT_NAMES, *PATH_NAMES, *PAIR_NAMES))) or any(map(is_start, segments[0]))


def _segment(own: Row, record: Row, *keys: str) -> Row:
    """With the rest of its video's record, whose caption and bounds give way to its own whatever they are called."""
    has_text, has_bounds = column_like(own, TEXT_NAMES), any(map(is_bound, own))
    shared = {
        f"whole_{name}" if has_text and column_like([name], TEXT_NAMES) else name: value
        for name, value in record.items()
        if name not in (*keys, "duration") and not (has_bounds and is_bound(name))
    }
    return _unpaired(shared | own)


def _parallel_lists(record: Row) -> list[str]:
    """The keys of lists with an item for each segment, as in ActivityNet Captions and HowTo100M."""
    lists = {key: value for key, value in record.items() if isinstance(value, list) and value}
    pairs = column_like([key for key, value in lists.items() if isinstance(value[0], list)], PAIR_NAMES)
    times = pairs or next((key for key in lists if is_start(key)), None)
    alike = [key for key, value in lists.items() if len(value) == len(lists[times])] if times else []
    return alike if column_like(alike, TEXT_NAMES) else []


def _unpaired(row: Row) -> Row:
    key = column_like([key for key, value in row.items() if isinstance(value, list) and len(value) == 2], PAIR_NAMES)
    if key is None or any(is_start(name) or is_stop(name) for name in row):
        return row
    return {name: value for name, value in row.items() if name != key} | {"start": row[key][0], "end": row[key][1]}


def _from_columns(value: Row) -> list[Row] | None:
    """As pandas saves a table: by column, or as names and rows."""
    names, rows = value.get("columns"), value.get("data")
    if isinstance(names, list) and isinstance(rows, list) and all(isinstance(row, list) for row in rows):
        return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    if len(value) > LIST_COLUMNS or not (paths := column_like(value, PATH_NAMES)):
        return None
    columns = {key: dict(enumerate(one)) if isinstance(one, list) else one for key, one in value.items()}
    if not all(
        isinstance(one, dict) and one.keys() == columns[paths].keys() for one in (columns[paths], *columns.values())
    ):
        return None
    if any(isinstance(cell, dict) for cell in columns[paths].values()):
        return None
    return [{key: one[row] for key, one in columns.items()} for row in columns[paths]]


def _wrapped(value: Row) -> list[Row] | None:
    """The only list of records among other keys, or the only one with captions."""
    lists = [one for key, one in value.items() if one and _are_records(one) and not is_video(key)]
    lists = [one for one in lists if column_like(one[0], TEXT_NAMES)] or lists
    return list(lists[0]) if len(lists) == 1 else None


def _keyed_record(name: str, record: Row) -> Row:
    if "status" in record or any(key in record for key in _NARRATION_PASSES):
        passes = (record[key].get("narrations") for key in _NARRATION_PASSES if isinstance(record.get(key), dict))
        if narrations := next(filter(None, passes), None):
            return {"video_id": name, "narrations": narrations}
        if record.keys() <= {"status", *_NARRATION_PASSES}:  # nothing of it was narrated
            return {}
    return {"video" if is_video(name) else "video_id": name} | record


def read_list(storage: Storage, name: str, options: ClipOptions) -> ClipTable:
    file, suffix = storage.file(name), posixpath.splitext(name.lower())[1]
    try:
        check_size(file, LIST_BYTES)
        if suffix == ".parquet":
            return _of_records(file, enumerate(_parquet_rows(file)))
        if suffix in SPREADSHEETS:
            raise CotrainError("a spreadsheet's own file is not read.", "Save it as CSV in UTF-8.", file=file)
        text = read_text(file, LIST_BYTES)
        if suffix in (".json", ".jsonl", ".ndjson"):
            if _TWO_OBJECTS.match(text) or (suffix != ".json" and not re.match(r"\s*\[", text)):
                return _of_records(file, read_json_lines(file), has_lines=True)
            return _of_records(file, enumerate(records_of(parse_json(text, file), file)))
        if suffix == ".txt" and (options.captions or is_video(_lines(text.lstrip()[:5000] or ".")[0])):
            return _of_lines(storage, name, _lines(text), options)
        sheet = parse_delimited(text, file, exactly(options.path_column) if options.path_column else PATH_NAMES)
        return sheet if options.start_column is False else _with_lists_read(sheet)
    except DataFault as fault:
        raise fatal(fault) from None


def captions_beside(storage: Storage, name: str, options: ClipOptions) -> str | None:
    """videos.txt goes with prompts.txt, and videos_test.txt with prompts_test.txt."""
    if not name.lower().endswith(".txt"):
        return None
    folder, own = posixpath.split(name)
    words = ("prompts", "prompt", "captions", "caption")
    beside = (posixpath.join(folder, re.sub("(?i)videos?", word, own, count=1)) for word in words)
    return options.captions or next((one for one in beside if one != name and storage.has(one)), None)


def _of_records(file: File, numbered: Iterable[tuple[int, Row]], *, has_lines: bool = False) -> ClipTable:
    rows: list[Row] = []
    lines = []
    for line, record in numbered:
        for row in segments_of(record):
            rows.append(row)
            lines.append(line)
    return ClipTable(file, list(dict.fromkeys(chain.from_iterable(rows))), rows, lines if has_lines else None)


def _with_lists_read(sheet: ClipTable) -> ClipTable:
    """pandas writes a list into a cell as Python shows it, as in Panda-70M. Only lists of times give that away."""
    first = sheet.rows[0] if sheet.rows else {}
    if not (times := [name for name in sheet.columns if is_bound(name) and first.get(name, "").startswith("[")]):
        return sheet
    has_segments = is_start(times[0]) or re.match(r"\[\s*\[", first[times[0]])

    def record(at: int) -> Row:
        row = {name: cell or None for name, cell in sheet.rows[at].items()}
        for name in sheet.columns if has_segments else times:
            if (cell := row.get(name)) and cell[0] + cell[-1] == "[]":
                try:
                    row[name] = json.loads(json.dumps(ast.literal_eval(cell)))
                except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
                    raise sheet.error(at, f"{name} is {cell[:60]!r}.", "Write it as a list in JSON.") from None
        return row

    return _of_records(sheet.file, zip(sheet.lines or (), map(record, count()), strict=False), has_lines=True)


def _parquet_rows(file: File) -> list[Row]:
    def read(parquet: pq.ParquetFile) -> list[Row]:
        check_extent(file, parquet.metadata.num_rows, parquet.metadata.num_columns)
        names = [one.name for one in parquet.schema_arrow if is_bound(one.name) or not _BULKY.search(str(one.type))]
        table = parquet.read(names, use_threads=False)
        table.validate(full=True)
        try:
            return list(table.to_pylist())
        except (ValueError, OverflowError, KeyError) as error:
            raise pa.ArrowInvalid(brief(error)) from error

    return with_table(file, read)


def _lines(text: str) -> list[str]:
    """Not `splitlines`, which also breaks at characters that a caption may hold."""
    return [line.strip() for line in re.split(r"\r\n?|\n", text.rstrip())]


def _of_lines(storage: Storage, name: str, paths: list[str], options: ClipOptions) -> ClipTable:
    other = captions_beside(storage, name, options)
    captions = _lines(read_text(storage.file(other), LIST_BYTES)) if other else []
    if other and [bool(path) for path in paths] != [bool(caption) for caption in captions]:
        if sum(map(bool, paths)) == sum(map(bool, captions)):  # they differ only in their empty lines
            filled = filter(None, captions)
            captions = [path and next(filled) for path in paths]
        elif len(paths) != len(captions):
            raise CotrainError(
                f"it has {len(paths)} lines, and {other} has {len(captions)}.",
                "Give each video one line in both.",
                file=storage.file(name),
            )
    rows = [{"video": path} | ({"caption": caption} if other else {}) for path, caption in zip_longest(paths, captions)]
    return _of_records(storage.file(name), enumerate(rows, start=1), has_lines=True)
