"""Read text, .json and .jsonl files, however an editor saved them."""

import io
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cotrain import limits
from cotrain.errors import CotrainError, DataFault
from cotrain.storage.base import File, LfsPointer, refuse_pointer


def read_text(file: File, limit: int) -> str:
    """Of at most `limit` bytes, in UTF-8, 16 or 32."""
    check_size(file, limit)
    content = file.read_bytes()
    refuse_pointer(file, content[:64])
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DataFault(f"not UTF-8 text ({error.reason}).", "Save it as UTF-8.", file=file, line=line) from None


def parse_json(text: str, file: File) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataFault(f"not valid JSON ({error}).", "Fix it.", file=file) from None


def read_json(file: File, *, unique_keys: bool = False) -> dict[str, Any]:
    """The file's top-level object. Without `unique_keys`, the last of two equal keys wins."""
    with _opened(file, limits.JSON_BYTES) as content:
        return _parsed(content.read(), file, unique_keys=unique_keys)


def read_json_lines(file: File) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's number and object."""
    with _opened(file, limits.LISTING_BYTES) as content:
        lines = io.TextIOWrapper(content, json.detect_encoding(content.peek(4)[:4]))
        try:
            for number, line in enumerate(iter(lambda: lines.readline(limits.JSON_BYTES + 1), ""), start=1):
                if len(line) > limits.JSON_BYTES:
                    cause = f"longer than the limit of {limits.JSON_BYTES >> 20} MiB."
                    raise CotrainError(cause, "Write one record a line.", file=file, line=number)
                if record := line.removeprefix("\ufeff").strip():  # files that were joined have a mark in the middle
                    yield number, _parsed(record, file, number)
        except UnicodeDecodeError as error:
            raise CotrainError(f"not UTF-8 text ({error.reason}).", "Save it as UTF-8.", file=file) from None


def whole_number(record: dict[str, Any], key: str, file: File, line: int) -> int:
    """A field that holds a count or an id, which some writers spell 3.0 or "3"."""
    value = record.get(key)
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 19:
        return int(value)
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 2**62 and value == int(value):
        return int(value)
    found = f"is {repr(value)[:60]}" if key in record else "is missing"
    raise CotrainError(f"{key!r} {found}.", "It must be a whole number, 0 or more.", file=file, line=line)


def check_size(file: File, limit: int) -> None:
    if (identity := file.info()) and identity.size > limit:
        raise CotrainError(f"metadata must be within the limit of {limit >> 20} MiB.", "Replace it.", file=file)


@contextmanager
def _opened(file: File, limit: int) -> Iterator[io.BufferedReader]:
    check_size(file, limit)
    try:
        with file.open() as content:
            yield io.BufferedReader(content)
    except DataFault as fault:  # no other sample can stand in for metadata
        advice = fault.advice if isinstance(fault, LfsPointer) else "Check the path, or restore the file."
        raise CotrainError(fault.cause, advice).about(file=fault.file) from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} appears twice")
    return found


def _parsed(content: bytes | str, file: File, line: int | None = None, *, unique_keys: bool = False) -> dict[str, Any]:
    try:
        value = json.loads(content, object_pairs_hook=_unique if unique_keys else None)
    except (ValueError, RecursionError) as error:
        refuse_pointer(file, content[:64].encode() if isinstance(content, str) else content)
        cause = error.msg if line and isinstance(error, json.JSONDecodeError) else error
        raise CotrainError(
            f"not valid JSON ({cause}).", "Fix it, and save it as UTF-8.", file=file, line=line
        ) from None
    if not isinstance(value, dict):
        raise CotrainError(f"expected a JSON object, found {repr(value)[:60]}.", "Fix it.", file=file, line=line)
    return value
