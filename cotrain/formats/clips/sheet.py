"""A list of clips as rows of named cells, whatever file it came from, and the usual names of its columns."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from cotrain import limits
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.storage.file import File, LfsPointer

Row = dict[str, Any]

LIST_BYTES = 1024 * limits.MIB
LIST_ROWS = 10_000_000
LIST_COLUMNS = 1000

# Patterns for names in lower case without punctuation, from the likeliest.
PATH_NAMES = (
    "(video|vision|clip|media)(file)?(path|file)",
    "file(path|name)|(rel|relative)?path",
    "videos?|clip|file",
    "(video|clip)(file)?name",
    "videou?id",
    "clipu?id",
)
TEXT_NAMES = (
    "captions?",
    "prompts?",
    "text",
    "narration(text)?",
    "(language)?instruction",
    "(task|video)?description",
    "sentences?|task|actiontext|cap",
)


@dataclass(frozen=True)
class Sheet:
    file: File
    columns: Sequence[str]
    rows: Sequence[Row]  # a cell may be absent
    lines: Sequence[int] | None = None  # of each row, in a file that has lines
    separator: str | None = None  # between the cells, where they are all text

    def __post_init__(self) -> None:
        check_extent(self.file, len(self.rows), len(self.columns))

    def error(self, row: int, cause: str, advice: str) -> CotrainError:
        if self.lines is None:
            return CotrainError(f"entry {row + 1}: {cause}", advice, file=self.file)
        return CotrainError(cause, advice, file=self.file, line=self.lines[row])


def check_extent(file: File, rows: int, columns: int) -> None:
    if rows > LIST_ROWS or columns > LIST_COLUMNS:
        cause = f"past the limit of {LIST_ROWS:,} rows and {LIST_COLUMNS:,} columns for a list."
        raise CotrainError(cause, "Split it, or remove columns.", file=file)


def squashed(name: str) -> str:
    """`Start time (s)` and `start_time_s` are both `starttimes`."""
    return re.sub(r"[\W_]+", "", name.casefold())


def column_like(columns: Iterable[str], patterns: Iterable[str]) -> str | None:
    """The column that matches the earliest pattern."""
    names = [(column, squashed(column)) for column in columns]
    return next((column for pattern in patterns for column, name in names if re.fullmatch(pattern, name)), None)


def exactly(name: str) -> tuple[str]:
    return (re.escape(squashed(name)),)


def named_column(sheet: Sheet, option: str, name: str) -> str:
    if (column := name if name in sheet.columns else column_like(sheet.columns, exactly(name))) is None:
        raise CotrainError(
            f"it has no column {name!r}.", f"Set `{option}` to one of: {listing(sheet.columns)}.", file=sheet.file
        )
    return column


def fatal(fault: DataFault) -> CotrainError:
    """No other sample can stand in for a list."""
    is_general = not isinstance(fault, LfsPointer) and "exclude_episodes" in fault.advice
    advice = "Check the path, or restore the file." if is_general else fault.advice
    return CotrainError(fault.cause, advice).about(file=fault.file)
