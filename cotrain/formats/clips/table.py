"""A list of clips as a table: its options, its rows and cells, and CSV as programs and spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, Literal

from cotrain import limits
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.formats.clips.files import is_video
from cotrain.recipe.section import Section
from cotrain.storage.base import File, LfsPointer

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

GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")  # such as 1,250, which may be thousands
_NUMBER = re.compile(r"[-+]?\d+(,\d+)?([eE][-+]?\d+)?")

_SEPARATORS = ",;\t|"
_ROWS_ABOVE_HEADER = 30
_HEAD_CHARACTERS = 1 << 16


class ClipOptions(Section):
    """Paths start from the dataset's folder."""

    list: str | Literal[False] | None = None
    """The list of clips. With false, every video is a clip. By default it is looked for."""
    captions: str | None = None
    """The file whose lines go with those of a list such as videos.txt."""
    video_folder: str | None = None
    """Where the list's paths start; by default its own folder. It may lie outside the dataset."""
    strip_prefix: str | None = None
    """What to take off the front of the list's paths, such as the dataset's folder on another machine."""
    allow_outside: bool = False
    """Let the list name files outside the dataset."""
    path_column: str | None = None
    """The column that names the videos; by default found by its name."""
    text_column: str | Literal[False] | None = None
    """Likewise for captions, or a key of the JSON sidecars. With false, there are none."""
    caption_from: Literal["folder", "file"] | None = None
    """Take each caption from the name of the video's folder, or of the video."""
    start_column: str | Literal[False] | None = None
    """With false, the clips are whole files."""
    stop_column: str | Literal[False] | None = None
    """With false, a clip lasts until the next start in its video."""
    length_column: str | None = None
    """In place of a stop."""
    unit: Literal["seconds", "milliseconds", "frames"] | None = None
    """Of the start and the stop. By default their columns' names tell."""
    stop_is_last_frame: bool | None = None
    """Whether a stop in frames is the last frame, rather than one past it."""


@dataclass(frozen=True)
class ClipTable:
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


def named_column(sheet: ClipTable, option: str, name: str) -> str:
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


def field_name(column: str) -> str:
    """`Participant ID` is `participant_id`."""
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def decimal_mark(numbers: Iterable[str]) -> str | None:
    """None unless one of them shows it."""
    plain = (text for text in numbers if ("," in text or "." in text) and not GROUPED.fullmatch(text))
    return min(("," if text.rfind(",") > text.rfind(".") else "." for text in plain), default=None)


def field_values(cells: Sequence[str | None], separator: str) -> list[str | None]:
    """A CSV column, with None for an empty cell. If it is all numbers with decimal commas, they become points."""
    filled = list(filter(None, cells))
    has_commas = all(map(_NUMBER.fullmatch, filled)) and (separator == ";" or decimal_mark(filled) == ",")
    return [(cell.replace(",", ".") if has_commas else cell) if cell else None for cell in cells]


def parse_delimited(text: str, file: File, path_names: Sequence[str]) -> ClipTable:
    """The header names a column of paths, or else stands above the first video. What comes before it is a title."""
    separator, header_line = _header(text[:_HEAD_CHARACTERS], file, path_names)
    table = (row for row in _rows(text, separator, file) if row[0] >= header_line)
    _, columns = next(table)
    check_extent(file, text.count("\n"), len(named := [column for column in columns if column]))
    if twice := [name for name, count in Counter(map(squashed, named)).items() if name and count > 1]:
        raise CotrainError(f"two columns are called {twice[0]!r}.", "Rename one.", file=file, line=header_line)
    width = max(at for at, column in enumerate(columns) if column) + 1
    rows, lines = [], []
    for line, cells in table:
        if any(cells[width:]):
            raise CotrainError(
                f"it has more cells than the header's {width}.",
                f"Put quotes round any text that holds {separator!r}.",
                file=file,
                line=line,
            )
        if any(_holds_rows(cell, separator) for cell in cells if "\n" in cell):
            advice = 'Put quotes round that whole text, and write a quote inside it as "".'
            raise CotrainError("a quote that opens here takes in the rows below it.", advice, file=file, line=line)
        if cells != columns:  # lists that were joined repeat their header
            rows.append(dict(zip(columns, cells, strict=False)))
            lines.append(line)
    return ClipTable(file, named, rows, lines, separator)


def _holds_rows(cell: str, separator: str) -> bool:
    """A caption may have several lines, but none that names a video among other cells."""
    return any(separator in line and any(map(is_video, line.split(separator))) for line in cell.split("\n")[1:])


def _header(head: str, file: File, path_names: Sequence[str]) -> tuple[str, int]:
    """Its separator and its line. A title may be called `Videos`, so the row with the most to show for it wins."""
    found = []
    for separator in _SEPARATORS:
        rows: list[tuple[int, list[str]]] = []
        with suppress(CotrainError):  # under the wrong separator, the quotes make no sense
            for row in islice(_rows(head, separator, file), _ROWS_ABOVE_HEADER):
                rows.append(row)
        for (line, cells), (_, below) in pairwise([*rows, (0, [])]):
            if any(map(is_video, cells)):
                break
            is_named, filled = column_like(cells, path_names) is not None, sum(map(bool, cells))
            if is_named or (filled > 1 and any(map(is_video, below))):
                found.append(((is_named and column_like(cells, TEXT_NAMES) is not None, filled), -line, separator))
    if not found:
        first = next((line for line in head.splitlines() if line.strip()), None)
        raise CotrainError(
            f"no header names a column of video files. It begins with {first[:100]!r}." if first else "it is empty.",
            "Give it a header such as `video,caption`, or name the column with the option `path_column`.",
            file=file,
        )
    _, line, separator = max(found, key=lambda one: one[:2])
    return separator, -line


def _rows(text: str, separator: str, file: File) -> Iterator[tuple[int, list[str]]]:
    """Each row that holds something, with its first line."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(stripped := [cell.lstrip("\ufeff").strip() for cell in cells]):
                yield line, stripped
            line = reader.line_num + 1
    except csv.Error as error:
        advice = 'Close every quote, and write a quote inside quotes as "".'
        raise CotrainError(f"not valid CSV ({error}).", advice, file=file, line=line) from None
