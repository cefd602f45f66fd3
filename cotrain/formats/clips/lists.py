"""Read a list of clips from CSV, JSON, JSON lines, parquet or a pair of text files."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cotrain.errors import CotrainError, DataFault, brief
from cotrain.formats.clips.delimited import parse_delimited
from cotrain.formats.clips.files import is_picture, is_video
from cotrain.formats.clips.options import ClipOptions
from cotrain.formats.clips.sheet import (
    LIST_BYTES,
    LIST_COLUMNS,
    PATH_NAMES,
    Row,
    Sheet,
    check_extent,
    column_like,
    exactly,
    fatal,
    parse_json,
    read_text,
)
from cotrain.formats.parquet import with_table
from cotrain.storage.file import File, Storage
from cotrain.storage.json_files import check_size, read_json_lines

TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet")
_SEGMENT_KEYS = ("t2w_windows", "segments", "clips", "windows", "narrations", "annotations")
_NARRATION_PASSES = ("narration_pass_1", "narration_pass_2")  # Ego4D's


def read_list(storage: Storage, name: str, options: ClipOptions) -> Sheet:
    file, suffix = storage.file(name), posixpath.splitext(name.lower())[1]
    try:
        check_size(file, LIST_BYTES)
        if suffix == ".parquet":
            return _of_records(file, enumerate(_parquet_rows(file)))
        if suffix == ".jsonl":
            return _of_records(file, read_json_lines(file), has_lines=True)
        text = read_text(file)
        if suffix == ".json":
            return _of_records(file, enumerate(_json_rows(parse_json(text, file), file)))
        if suffix == ".txt" and (options.captions or is_video(_lines(text.lstrip()[:5000] or ".")[0])):
            return _of_lines(storage, name, _lines(text), options)
        return parse_delimited(text, file, exactly(options.path_column) if options.path_column else PATH_NAMES)
    except DataFault as fault:
        raise fatal(fault) from None


def _of_records(file: File, numbered: Iterable[tuple[int, Row]], *, has_lines: bool = False) -> Sheet:
    rows: list[Row] = []
    lines = []
    for line, record in numbered:
        for row in _segments(record):
            rows.append(row)
            lines.append(line)
    return Sheet(file, list(dict.fromkeys(chain.from_iterable(rows))), rows, lines if has_lines else None)


def _segments(record: Row) -> Iterator[Row]:
    """A row for each segment that a video's record holds, or else the record itself."""
    if all(value in (None, "") for value in record.values()):
        return
    key = next((key for key in _SEGMENT_KEYS if _are_records(record.get(key))), None)
    if key is None or len(record) > LIST_COLUMNS:
        yield record
        return
    # The video's own duration is not a segment's.
    shared = {name: value for name, value in record.items() if name not in (key, "duration")}
    for segment in record[key]:
        is_inclusive = key == "t2w_windows"  # Cosmos 3
        yield shared | {
            "last_frame" if is_inclusive and name == "end_frame" else name: segment[name] for name in segment
        }


def _are_records(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _json_rows(value: Any, file: File) -> list[Row]:
    if _are_records(value):
        return list(value)
    if isinstance(value, dict):
        if column_like(value, PATH_NAMES) and any(isinstance(one, str) and is_video(one) for one in value.values()):
            return [value]
        if len(lists := [one for one in value.values() if one and _are_records(one)]) == 1:
            return list(lists[0])
        if all(isinstance(one, dict) for one in value.values()):
            return [_keyed_record(name, one) for name, one in value.items()]
        if all(is_video(name) or is_picture(name) for name in value):
            return [{"video": name, "caption": one} for name, one in value.items()]
    raise CotrainError(
        "it holds neither a list of objects nor captions by file name.",
        'Write it as [{"video": "a.mp4", "caption": "..."}].',
        file=file,
    )


def _keyed_record(name: str, record: Row) -> Row:
    if "status" in record or any(key in record for key in _NARRATION_PASSES):
        passes = (record[key].get("narrations") for key in _NARRATION_PASSES if isinstance(record.get(key), dict))
        if narrations := next(filter(None, passes), None):
            return {"video_id": name, "narrations": narrations}
        if record.keys() <= {"status", *_NARRATION_PASSES}:  # nothing of it was narrated
            return {}
    return {"video" if is_video(name) else "video_id": name} | record


def _parquet_rows(file: File) -> list[Row]:
    def read(parquet: pq.ParquetFile) -> list[Row]:
        check_extent(file, parquet.metadata.num_rows, parquet.metadata.num_columns)
        # Features and embedded files are of no use here, and may be large.
        names = [
            one.name for one in parquet.schema_arrow if not re.search(r"binary|list<\w+: (fl|do|ha)", str(one.type))
        ]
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


def _of_lines(storage: Storage, name: str, paths: list[str], options: ClipOptions) -> Sheet:
    """videos.txt goes with prompts.txt, and videos_test.txt with prompts_test.txt."""
    folder, own = posixpath.split(name)
    words = ("prompts", "prompt", "captions", "caption")
    beside = (posixpath.join(folder, re.sub("(?i)videos?", word, own, count=1)) for word in words)
    other = options.captions or next((one for one in beside if one != name and storage.has(one)), None)
    captions = _lines(read_text(storage.file(other))) if other else []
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
