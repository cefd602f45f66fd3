"""Where in its video each row of a list starts and stops."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from cotrain.errors import CotrainError, listing
from cotrain.formats.clips.clip_list import Cut
from cotrain.formats.clips.table import (
    GROUPED,
    ClipOptions,
    ClipTable,
    column_like,
    decimal_mark,
    named_column,
    squashed,
)
from cotrain.formats.names import words_of

PAIR_NAMES = ("(time)?(segment|span|interval|range|window)s?", "timestamps?")  # of [start, stop], in seconds

_OF = "(clip|segment)?"
_START, _STOP = f"{_OF}(start|begin|first|from)", f"{_OF}(stop|end|last|to|finish|until)"
_LENGTH, _FRAME_COUNT = f"{_OF}(duration|length)", f"{_OF}((n|num|number(of)?)frames|framecount)"
# Times come first, as EPIC-KITCHENS' frame numbers do not count its videos' own frames.
_UNITS = {
    "seconds": "(time(stamp)?)?(in)?(s|secs?|seconds)?",
    "milliseconds": "(time(stamp)?)?(in)?(ms|msec|millis|milliseconds)",
    "frames": "(in)?frames?(index|idx|number|no|id)?",
}
_ANY_UNIT = "|".join(_UNITS.values())
_MOMENT = "timestamp(s|sec|seconds)"  # Ego4D's narrations
_EDIT_POINT = f"(clip|segment|time|frame|cut|trim)?(offset|in|out)(point)?({_ANY_UNIT})"
_NUMBERED_TIME = "(t|ts|time|sec|f|frame)[012se]|[se]"
_SPAN = "(time)?(segment|span|interval|range|window|stamp)s?|times?|cuts?|trim"
_TIME = r"\d{1,6}([.,]\d+)?|\d{1,2}(:\d\d){1,2}([.,]\d+)?"
_TWO_TIMES = r"(?!\d{4}-\d\d-)\W*\d[\d:.]*\W*([-,;\u2013] *|to )\W*\d.*"  # not a date
_NAME_THEM = "Set the options `start_column`, `stop_column` and `unit`, or `start_column: false` for whole videos."

_NUMBER = re.compile(r"\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_CLOCK = re.compile(r"(?:(\d{1,4}):)?(\d{1,4}):([0-5]?\d(?:[.,]\d+)?)")
_FARTHEST = 1e12


class Bounds(NamedTuple):
    start: str | None = None
    stop: str | None = None
    length: str | None = None
    unit: str = "frames"
    length_unit: str = "frames"


def is_start(name: str) -> bool:
    return not {"start", "begin", "onset"}.isdisjoint(words_of(name))


def is_stop(name: str) -> bool:
    return not {"stop", "end"}.isdisjoint(words_of(name))


@lru_cache(maxsize=4096)  # it is asked of every key of every segment
def is_bound(name: str) -> bool:
    return is_start(name) or is_stop(name) or column_like([name], PAIR_NAMES) is not None


def bounds_of(sheet: ClipTable, options: ClipOptions) -> Bounds:
    """A guess that is wrong would give every caption the wrong frames, so a list that leaves a doubt is refused."""
    if options.start_column is False:
        return Bounds()

    def given(option: str) -> str | None:
        return named_column(sheet, option, name) if (name := getattr(options, option)) else None

    def like(word: str, unit: str) -> str | None:
        reversed_ = f"{'frame' if unit == 'frames' else '(time|t)'}{word}" if unit != "milliseconds" else "(?!)"
        return column_like(sheet.columns, [word + _UNITS[unit], reversed_])

    start, stop, length = given("start_column"), given("stop_column"), given("length_column")
    if start or stop:
        unit = _named_unit(start or stop or "") or "seconds"
    else:
        units = [options.unit, *_UNITS] if options.unit else _UNITS
        unit = next((unit for unit in units if like(_START, unit) or like(_STOP, unit)), "seconds")
    if not start and (start := like(_START, unit) or column_like(sheet.columns, [_MOMENT])):
        _refuse_rival_starts(sheet)
    if not (stop or length or options.stop_column is False):
        stop = like(_STOP, unit)
        length = None if stop or not start else like(_LENGTH, unit)
        if start and not (stop or length) and unit == "frames":
            length = column_like(sheet.columns, [_FRAME_COUNT])
        if not (start and (stop or length)):
            _refuse_unknown_bounds(sheet, start, stop)
    unit = options.unit or unit
    length_unit = _named_unit(length or "") or unit
    if (length_unit == "frames") != (unit == "frames"):
        cause = f"{length} is in {length_unit}, and the starts are in {unit}."
        raise CotrainError(cause, "Give both as frames, or both as times.", file=sheet.file)
    return Bounds(start, stop, length, unit, length_unit)


def refuse_unnamed_bounds(sheet: ClipTable, videos: Sequence[str | None]) -> None:
    """Two columns of rising numbers may be bounds, if they are named like t0 or differ between one video's rows."""
    count = len(set(videos))
    for pair in pairwise(sheet.columns):
        is_named = all(re.fullmatch(_NUMBERED_TIME, squashed(column)) for column in pair)
        if not (is_named or count < len(videos)):
            continue
        if not all(_seconds(row.get(pair[0])) < _seconds(row.get(pair[1])) for row in sheet.rows):
            continue
        sides = (
            {(video, str(row.get(column))) for video, row in zip(videos, sheet.rows, strict=True)} for column in pair
        )
        if is_named or all(len(side) > count for side in sides):
            cause = f"it is not clear whether {listing(pair)} mark a part of each video."
            raise CotrainError(cause, _NAME_THEM, file=sheet.file)


def _seconds(cell: object) -> float:
    """NaN for what is no time."""
    if not re.fullmatch(_TIME, text := str(cell)):
        return math.nan
    return sum(float(part) * 60**at for at, part in enumerate(reversed(text.replace(",", ".").split(":"))))


def _named_unit(column: str) -> str | None:
    last = words_of(column)[-1:]
    if "frame" in squashed(column):
        return "frames"
    if re.search("(ms|msec|milli.*)$", squashed(column)):
        return "milliseconds"
    return "seconds" if last and last[0] in ("s", "sec", "secs", "seconds") else None


def _refuse_rival_starts(sheet: ClipTable) -> None:
    """`clip_start` may count from a clip that `video_start` places in its video."""
    by_subject = {
        found[1]: column
        for column in sheet.columns
        if is_start(column) and (found := re.fullmatch(f"(.*?)(start|begin)({_ANY_UNIT})", squashed(column)))
    }
    if len(by_subject) > 1:
        cause = f"any of {listing(by_subject.values())} could say where a clip starts in its video."
        raise CotrainError(cause, _NAME_THEM, file=sheet.file)


def _refuse_unknown_bounds(sheet: ClipTable, start: str | None, stop: str | None) -> None:
    def holds_times(column: str) -> bool:
        name, cell = squashed(column), str(sheet.rows[0].get(column))[:200] if sheet.rows else ""
        if re.fullmatch(_TIME, cell):
            return bool(re.fullmatch(f"{_EDIT_POINT}|time(stamp)?", name))
        return bool(re.fullmatch(_SPAN, name) and re.fullmatch(_TWO_TIMES, cell))

    others = [column for column in sheet.columns if column not in (start, stop)]
    if doubtful := [one for one in others if is_start(one) or is_stop(one) or (not start and holds_times(one))]:
        cause = f"it is not clear whether {listing(doubtful)} mark a part of each video."
        raise CotrainError(cause, _NAME_THEM, file=sheet.file)
    ends = [f"({_LENGTH}|{_STOP}|dur|len)({_ANY_UNIT})", _FRAME_COUNT, _EDIT_POINT]
    if start and (end := column_like(others, ends)):
        raise CotrainError(
            f"it is not clear whether {end} says where each clip stops.",
            "Name it in the option `length_column` or `stop_column`, or set `stop_column: false` if a clip lasts until "
            "the next start.",
            file=sheet.file,
        )


def read_cuts(sheet: ClipTable, videos: Sequence[str | None], options: ClipOptions) -> list[Cut]:
    """For each row. Where only starts are listed, a clip lasts until the next start in its video."""
    start, stop, length, unit, length_unit = bounds_of(sheet, options)
    if not (columns := [column for column in (start, stop, length) if column]):
        if options.start_column is not False:
            refuse_unnamed_bounds(sheet, videos)
        return [Cut()] * len(sheet.rows)
    numbers = _Numbers(sheet, columns, unit)
    starts = [value or 0.0 for value in numbers.of(start)]
    if length:
        lengths = _Numbers(sheet, columns, length_unit).of(length)
        stops = [None if one is None else first + one for first, one in zip(starts, lengths, strict=True)]
    elif stop:
        is_last = options.stop_is_last_frame
        past = unit == "frames" and ("last" in squashed(stop) if is_last is None else is_last)
        stops = [None if one is None else one + past for one in numbers.of(stop)]
    else:
        stops = _next_starts(videos, starts)
    return [Cut(*pair, "frames" if unit == "frames" else "seconds") for pair in zip(starts, stops, strict=True)]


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

    def __init__(self, sheet: ClipTable, columns: Sequence[str], unit: str) -> None:
        self._sheet, self._unit = sheet, unit
        cells = (row.get(column) for row in sheet.rows for column in columns)
        texts = [cell for cell in cells if isinstance(cell, str)]
        usual = "," if sheet.separator == ";" and any("," in text for text in texts) else "."
        self._decimal_mark = decimal_mark(texts) or (usual if unit == "seconds" else None)

    def of(self, column: str | None) -> list[float | None]:
        return [self._cell(at, column, row.get(column or "\0")) for at, row in enumerate(self._sheet.rows)]

    def _cell(self, row: int, column: str | None, cell: Any) -> float | None:
        if cell is None or cell == "" or (isinstance(cell, float) and math.isnan(cell)):
            return None
        text = str(cell).strip()
        if self._unit != "frames" and ":" in text and (clock := _CLOCK.fullmatch(text)):
            return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
        if isinstance(cell, str) and (grouped := GROUPED.fullmatch(text)):
            is_decimal = grouped[1] == self._decimal_mark and not grouped[2]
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
