"""Read a dataset's .json and .jsonl files, however an editor saved them."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cotrain import limits
from cotrain.datasets.files import refuse_pointer
from cotrain.errors import CotrainError


def read_json(path: Path) -> dict[str, Any]:
    """The file's top-level object."""
    check_size(path, limits.JSON_BYTES)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise _unreadable(path, error) from None
    return _parsed(content, path)


def read_json_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's number and object."""
    check_size(path, limits.LISTING_BYTES)
    try:
        with path.open("rb") as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4])) as file:
            for number, line in enumerate(iter(lambda: file.readline(limits.JSON_BYTES + 1), ""), start=1):
                if len(line) > limits.JSON_BYTES:
                    raise CotrainError(
                        f"{path}, line {number}: longer than the limit of {limits.JSON_BYTES >> 20} MiB. "
                        "Write one record a line."
                    )
                if record := line.removeprefix("\ufeff").strip():  # files that were joined have a mark in the middle
                    yield number, _parsed(record, path, number)
    except OSError as error:
        raise _unreadable(path, error) from None
    except UnicodeDecodeError as error:
        raise CotrainError(f"{path}: not UTF-8 text ({error.reason}). Save it as UTF-8.") from None


def whole_number(record: dict[str, Any], key: str, path: Path, line: int) -> int:
    """A field that holds a count or an id, which some writers spell 3.0 or "3"."""
    value = record.get(key)
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 19:
        return int(value)
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 2**62 and value == int(value):
        return int(value)
    found = f"is {repr(value)[:60]}" if key in record else "is missing"
    raise CotrainError(f"{path}, line {line}: {key!r} {found}. It must be a whole number, 0 or more.")


def check_size(path: Path, limit: int) -> None:
    try:
        size = path.stat().st_size
    except OSError as error:
        raise _unreadable(path, error) from None
    if size > limit or not path.is_file():
        raise CotrainError(
            f"{path}: metadata must be a regular file within the limit of {limit >> 20} MiB. Replace it."
        )


def _parsed(content: bytes | str, path: Path, line: int | None = None) -> dict[str, Any]:
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        refuse_pointer(path, content[:64].encode() if isinstance(content, str) else content)
        cause = error.msg if line and isinstance(error, json.JSONDecodeError) else error
        raise CotrainError(f"{_place(path, line)}: not valid JSON ({cause}). Mend it, and save it as UTF-8.") from None
    if not isinstance(value, dict):
        raise CotrainError(f"{_place(path, line)}: expected a JSON object, found {repr(value)[:60]}. Mend it.")
    return value


def _place(path: Path, line: int | None) -> str:
    return f"{path}, line {line}" if line else str(path)


def _unreadable(path: Path, error: OSError) -> CotrainError:
    return CotrainError(f"{path}: cannot be read ({error.strerror}). Restore the file.")
