"""A list in CSV, as a program writes it or a spreadsheet saves it."""

import csv
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise

from cotrain.errors import CotrainError
from cotrain.formats.clips.files import is_video
from cotrain.formats.clips.sheet import TEXT_NAMES, Sheet, check_extent, column_like, squashed
from cotrain.storage.file import File

_SEPARATORS = ",;\t|"
_ROWS_ABOVE_HEADER = 30
_HEAD_CHARACTERS = 1 << 16


def parse_delimited(text: str, file: File, path_names: Sequence[str]) -> Sheet:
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
    return Sheet(file, named, rows, lines, separator)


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
