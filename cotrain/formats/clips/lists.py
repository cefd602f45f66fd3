"""Read a list of clips from CSV, JSON, JSON lines, parquet or a pair of text files."""

import ast
import json
import posixpath
import re
from collections.abc import Iterable
from itertools import chain, count, zip_longest

import pyarrow as pa
import pyarrow.parquet as pq

from cotrain.errors import CotrainError, DataFault, brief
from cotrain.formats.clips.bounds import is_bound, is_start
from cotrain.formats.clips.delimited import parse_delimited
from cotrain.formats.clips.files import is_video
from cotrain.formats.clips.options import ClipOptions
from cotrain.formats.clips.records import records_of, segments_of
from cotrain.formats.clips.sheet import (
    LIST_BYTES,
    PATH_NAMES,
    Row,
    Sheet,
    check_extent,
    exactly,
    fatal,
)
from cotrain.formats.parquet import with_table
from cotrain.storage.file import File, Storage
from cotrain.storage.json_files import check_size, parse_json, read_json_lines, read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
SPREADSHEETS = (".xlsx", ".xls", ".ods")
# Tools save JSON lines as .json, and arrays as .jsonl.
_TWO_OBJECTS = re.compile(r"\s*\{.*\}\s*\n[\s\ufeff]*\{")
_BULKY = re.compile(r"binary|^\w*list<\w+: (\w*list<\w+: )*(float|double|halffloat)")  # embedded files, and features


def read_list(storage: Storage, name: str, options: ClipOptions) -> Sheet:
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


def _of_records(file: File, numbered: Iterable[tuple[int, Row]], *, has_lines: bool = False) -> Sheet:
    rows: list[Row] = []
    lines = []
    for line, record in numbered:
        for row in segments_of(record):
            rows.append(row)
            lines.append(line)
    return Sheet(file, list(dict.fromkeys(chain.from_iterable(rows))), rows, lines if has_lines else None)


def _with_lists_read(sheet: Sheet) -> Sheet:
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


def _of_lines(storage: Storage, name: str, paths: list[str], options: ClipOptions) -> Sheet:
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
