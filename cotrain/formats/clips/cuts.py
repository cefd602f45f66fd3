"""Where in its video each row of a list starts and stops."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from cotrain.formats.clips.bounds import bounds_of, refuse_unnamed_bounds
from cotrain.formats.clips.catalogue import Cut
from cotrain.formats.clips.fields import GROUPED, decimal_mark
from cotrain.formats.clips.options import ClipOptions
from cotrain.formats.clips.sheet import Sheet, squashed

_NUMBER = re.compile(r"\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_CLOCK = re.compile(r"(?:(\d{1,4}):)?(\d{1,4}):([0-5]?\d(?:[.,]\d+)?)")
_FARTHEST = 1e12


def read_cuts(sheet: Sheet, videos: Sequence[str | None], options: ClipOptions) -> list[Cut]:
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

    def __init__(self, sheet: Sheet, columns: Sequence[str], unit: str) -> None:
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
