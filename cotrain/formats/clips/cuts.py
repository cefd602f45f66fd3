"""Where in its video each row of a list starts and stops."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from cotrain.errors import CotrainError, listing
from cotrain.formats.clips.catalogue import Cut
from cotrain.formats.clips.options import ClipOptions
from cotrain.formats.clips.sheet import Sheet, column_like, exactly, squashed
from cotrain.formats.words import words_of

_OF = "(clip|segment)?"
_START, _STOP, _LENGTH = f"{_OF}(start|begin|first|from)", f"{_OF}(stop|end|last|to)", f"{_OF}(duration|length)"
# Times come first, as EPIC-KITCHENS' frame numbers do not count its videos' own frames.
_UNITS = {
    "seconds": "(time(stamp)?)?(in)?(s|secs?|seconds)?",
    "milliseconds": "(time(stamp)?)?(in)?(ms|msec|millis|milliseconds)",
    "frames": "(in)?frames?(index|idx|number|no|id)?",
}
_MOMENT = "timestamp(s|sec|seconds)"  # Ego4D's narrations
_SPAN = "(time)?(segment|span|interval|range|window|stamp)s?|times?"
_TWO_TIMES = r"(?!\d{4}-\d\d-)\W*\d[\d:.]*\W*([-,;\u2013] *|to )\W*\d.*"  # not a date
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
_NUMBER = re.compile(r"\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_CLOCK = re.compile(r"(?:(\d{1,4}):)?(\d{1,4}):([0-5]?\d(?:[.,]\d+)?)")
_FARTHEST = 1e12


def is_start(name: str) -> bool:
    return not {"start", "begin", "onset"}.isdisjoint(words_of(name))


def is_stop(name: str) -> bool:
    return not {"stop", "end"}.isdisjoint(words_of(name))


def named_column(sheet: Sheet, option: str, name: str) -> str:
    if (column := name if name in sheet.columns else column_like(sheet.columns, exactly(name))) is None:
        raise CotrainError(
            f"it has no column {name!r}.", f"Set `{option}` to one of: {listing(sheet.columns)}.", file=sheet.file
        )
    return column


def read_cuts(sheet: Sheet, videos: Sequence[str | None], options: ClipOptions) -> list[Cut]:
    """For each row. Where only starts are listed, a clip lasts until the next start in its video."""
    start, stop, length, unit = _columns(sheet, options)
    if not start and not stop:
        return [Cut()] * len(sheet.rows)
    numbers = _Numbers(sheet, [column for column in (start, stop, length) if column], unit)
    starts = [value or 0.0 for value in numbers.of(start)]
    if length:
        stops = [None if one is None else first + one for first, one in zip(starts, numbers.of(length), strict=True)]
    elif stop:
        is_last = options.stop_is_last_frame
        past = unit == "frames" and ("last" in squashed(stop) if is_last is None else is_last)
        stops = [None if one is None else one + past for one in numbers.of(stop)]
    else:
        stops = _next_starts(videos, starts)
    return [Cut(*pair, "frames" if unit == "frames" else "seconds") for pair in zip(starts, stops, strict=True)]


def _columns(sheet: Sheet, options: ClipOptions) -> tuple[str | None, str | None, str | None, str]:
    """Those of the start, the stop and the length, and their unit."""
    if options.start_column is False:
        return None, None, None, "frames"

    def like(word: str, unit: str) -> str | None:
        reversed_ = f"{'frame' if unit == 'frames' else '(time|t)'}{word}" if unit != "milliseconds" else "(?!)"
        return column_like(sheet.columns, [word + _UNITS[unit], reversed_])

    start = options.start_column and named_column(sheet, "start_column", options.start_column)
    stop = options.stop_column and named_column(sheet, "stop_column", options.stop_column)
    if given := squashed(start or stop or ""):
        unit = "frames" if "frame" in given else "milliseconds" if re.search("(ms|msec|milli.*)$", given) else "seconds"
    else:
        unit = next((unit for unit in _UNITS if like(_START, unit) or like(_STOP, unit)), "seconds")
    start = start or like(_START, unit) or column_like(sheet.columns, [_MOMENT])
    stop = stop or like(_STOP, unit)
    length = like(_LENGTH, unit) if start and not stop else None
    if not (start and (stop or length)):
        _refuse_unknown(sheet, {start, stop})
    return start, stop, length, options.unit or unit


def _refuse_unknown(sheet: Sheet, known: set[str | None]) -> None:
    """Whole videos in place of their segments would give every caption the wrong frames."""

    def holds_both(column: str) -> bool:
        cell = str(sheet.rows[0].get(column))[:200] if sheet.rows and not any(known) else ""
        return bool(re.fullmatch(_SPAN, squashed(column)) and re.fullmatch(_TWO_TIMES, cell))

    others = [column for column in sheet.columns if column not in known]
    if doubtful := [column for column in others if is_start(column) or is_stop(column) or holds_both(column)]:
        raise CotrainError(
            f"it is not clear whether {listing(doubtful)} mark a part of each video.",
            "Set the options `start_column`, `stop_column` and `unit`, or `start_column: false` for whole videos.",
            file=sheet.file,
        )


def _next_starts(videos: Sequence[str | None], starts: Sequence[float]) -> list[float | None]:
    by_video = defaultdict(list)
    for start, video in sorted(zip(starts, videos, strict=True), key=lambda pair: pair[0]):
        by_video[video].append(start)
    later = (
        (by_video[video], bisect_right(by_video[video], start)) for video, start in zip(videos, starts, strict=True)
    )
    return [others[at] if at < len(others) else None for others, at in later]


class _Numbers:
    """Cells as seconds or frames, whichever way their decimals are written."""

    def __init__(self, sheet: Sheet, columns: Sequence[str], unit: str) -> None:
        self._sheet, self._unit = sheet, unit
        cells = (row.get(column) for row in sheet.rows for column in columns)
        commas = [cell for cell in cells if isinstance(cell, str) and "," in cell]
        is_sure = any(cell.rfind(",") > cell.rfind(".") and not _GROUPED.fullmatch(cell) for cell in commas)
        self._has_decimal_commas = is_sure or (bool(commas) and sheet.separator == ";" and unit == "seconds")

    def of(self, column: str | None) -> list[float | None]:
        return [self._cell(at, column, row.get(column or "\0")) for at, row in enumerate(self._sheet.rows)]

    def _cell(self, row: int, column: str | None, cell: Any) -> float | None:
        if cell is None or cell == "" or (isinstance(cell, float) and math.isnan(cell)):
            return None
        text = str(cell).strip()
        if self._unit != "frames" and ":" in text and (clock := _CLOCK.fullmatch(text)):
            return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
        if isinstance(cell, str) and (grouped := _GROUPED.fullmatch(text)):
            is_decimal = (grouped[1] == ",") == self._has_decimal_commas and not grouped[2]
            if not is_decimal or self._unit == "frames":
                cause = f"{column} is {text!r}, which may be a fraction or thousands."
                raise self._sheet.error(row, cause, "Write it without a separator of thousands, or with more decimals.")
        if "," in text and "." in text:  # the last marks the decimals
            text = text.replace("," if text.rfind(".") > text.rfind(",") else ".", "")
        value = float(text) if len(text) < 40 and _NUMBER.fullmatch(text := text.replace(",", ".")) else math.inf
        if value > _FARTHEST or (self._unit == "frames" and value % 1):
            wanted = "a whole number of frames" if self._unit == "frames" else f"{self._unit} or HH:MM:SS.ss"
            raise self._sheet.error(row, f"{column} is {repr(cell)[:60]}.", f"Write {wanted}, from 0 on.")
        return value / 1000 if self._unit == "milliseconds" else value
