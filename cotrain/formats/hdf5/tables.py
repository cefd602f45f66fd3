"""An episode's numbers, texts and frame rate, from wherever its layout says that they are."""

import csv
import io
import json
import math
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cotrain import limits
from cotrain.errors import DataFault, brief, listing
from cotrain.formats.hdf5.episodes import EpisodeGroup
from cotrain.formats.hdf5.options import Derived, Layout, Source, Spans, filled
from cotrain.formats.hdf5.sandbox import OpenFile
from cotrain.formats.names import words_of
from cotrain.storage.base import RESTORE, File, FileInfo
from cotrain.storage.text_files import parse_json, read_text

_MOST_ROWS = 1_000_000  # nine hours at 30 fps

_MOST_WORDINGS = 100
_SIDE_FILES_KEPT = 4


def stored_rows(opened: OpenFile, episode: EpisodeGroup, array: str) -> int:
    if not (shape := opened.ask("shape", episode.inside(array))):
        raise _fault(episode, array, "is missing")
    if shape[0] > _MOST_ROWS:
        raise _fault(episode, array, f"has {shape[0]:,} rows, past the limit of {_MOST_ROWS:,} for an episode")
    return int(shape[0])


def index_arrays(layout: Layout, array: str) -> list[str]:
    """Those that may list the rows which a sparse array holds."""
    listed = (name for glob, names in layout.sparse.items() if fnmatchcase(array, glob) for name in names)
    return [posixpath.normpath(posixpath.join(posixpath.dirname(array), name)) for name in listed]


def read_columns(
    opened: OpenFile, episode: EpisodeGroup, widths: Mapping[str, int], stored: int, rows: range
) -> dict[str, np.ndarray]:
    """[len(rows), width] by name. `stored` is the number of rows that the episode's arrays should have."""
    columns = {}
    for name, width in widths.items():
        made = episode.layout.columns.get(name) or Derived(arrays=(name,))
        wanted = slice(rows.start + made.ahead, rows.stop + made.ahead)
        columns[name] = np.hstack([_array(opened, episode, array, width, stored, wanted) for array in made.arrays])
        if made.from_range:
            low, high = made.from_range
            columns[name] = np.clip((columns[name] - low) / (high - low), 0, 1)
    return columns


def _array(opened: OpenFile, episode: EpisodeGroup, array: str, width: int, stored: int, rows: slice) -> np.ndarray:
    shape = opened.ask("shape", episode.inside(array))
    if not shape and array in episode.layout.fill:
        return np.full((rows.stop - rows.start, 1), episode.layout.fill[array])
    if not shape:
        raise _fault(episode, array, "is missing")
    if episode.layout.has_every_row(shape[0], stored):
        return _numbers(opened, episode, array, rows)
    if shape[0] < stored and index_arrays(episode.layout, array):
        return _spread(opened, episode, array, width, stored)[rows]
    raise _fault(episode, array, f"has {shape[0]} rows, where the episode has {stored}")


def _numbers(opened: OpenFile, episode: EpisodeGroup, array: str, rows: slice) -> np.ndarray:
    values = opened.ask("values", episode.inside(array), rows)
    if not isinstance(values, np.ndarray):
        raise _fault(episode, array, "holds no numbers")
    return values.reshape(len(values), int(np.prod(values.shape[1:])))


def _spread(opened: OpenFile, episode: EpisodeGroup, array: str, width: int, stored: int) -> np.ndarray:
    """Commands for some rows, over all rows. Between two of them a position holds, and a velocity is zero."""
    values = _numbers(opened, episode, array, slice(None))
    parts = (part for choices in episode.layout.action.values() for part in choices)
    is_change = any(part.column == array and not part.absolute for part in parts)
    if not len(values):
        if is_change:
            return np.zeros((stored, width))
        raise _fault(episode, array, "is empty")
    for name in index_arrays(episode.layout, array):
        index = opened.ask("values", episode.inside(name))
        if isinstance(index, np.ndarray) and index.shape == (len(values),):
            break
    else:
        raise _fault(episode, array, f"has {len(values)} rows for {stored} steps, and no index that says which")
    if not (np.isin(index, np.arange(stored)).all() and (index[1:] >= index[:-1]).all()):
        raise _fault(episode, name, f"does not list rising rows below {stored}")
    spread = values[np.maximum(np.searchsorted(index, np.arange(stored), "right") - 1, 0)]
    return np.where(np.isin(np.arange(stored), index)[:, None], spread, 0) if is_change else spread


def _fault(episode: EpisodeGroup, array: str, cause: str) -> DataFault:
    return DataFault(f"{episode.inside(array)!r} {cause}.", RESTORE, file=episode.file)


class Recording(NamedTuple):
    """What all of a dataset's episodes must share."""

    fps: float | None
    is_bottom_up: bool
    holds_deltas: bool | None  # None unless the file says


def read_recording(opened: OpenFile, episode: EpisodeGroup) -> Recording:
    layout = episode.layout
    rates = (_as_rate(_value(opened, episode, source)) for source in layout.fps)
    rule = layout.bottom_up
    is_bottom_up = rule if isinstance(rule, bool) else not _has_values(opened, episode, rule.get("unless", {}))
    factors = [_as_rate(_value(opened, episode, source)) or 0 for source in layout.step_seconds]
    stepped = round(1 / math.prod(factors), 6) if factors and all(factors) else None
    modes = (_means_deltas(_value(opened, episode, source)) for source in layout.control)
    holds_deltas = next((mode for mode in modes if mode is not None), None)
    return Recording(next(filter(None, rates), stepped), is_bottom_up, holds_deltas)


def read_wordings(opened: OpenFile, episode: EpisodeGroup, sources: Sequence[Source], length: int) -> list[np.ndarray]:
    """For each way in which the instruction is worded, object [length]; None in a row that has no text."""
    wordings: list[np.ndarray] = []
    for source in sources:
        value = _value(opened, episode, source)
        found = [rows for rows in _as_rows(value, source, length, episode) if any(rows)]
        if wordings and found:
            wordings[0] = np.where(wordings[0].astype(bool), wordings[0], found[0])
        wordings = wordings or found
        if wordings and all(wordings[0]):
            break
    return wordings


def side_files(episode: EpisodeGroup, sources: Iterable[Source]) -> list[str]:
    """The names of the files that these sources would read, whether or not they exist."""
    return [name for source in sources for template in source.file if (name := episode.beside(template))]


def _has_values(opened: OpenFile, episode: EpisodeGroup, wanted: Mapping[str, str]) -> bool:
    found = opened.ask("attributes", episode.group, list(wanted))
    return all(str(found.get(name)) == value for name, value in wanted.items())


def _value(opened: OpenFile, episode: EpisodeGroup, source: Source) -> Any:
    if source.when and not _has_values(opened, episode, source.when):
        return None
    if source.name:
        return (filled(source.name, episode.parts) or "").replace("_", " ")
    if source.attribute:
        group, name = posixpath.split(source.attribute)
        value = opened.ask("attributes", episode.inside(group), [name]).get(name)
    elif source.array:
        value = opened.ask("values", episode.inside(source.array))
    else:
        value = _from_side_file(episode, source) if source.file else source.value
    if (source.key or source.holds_json) and isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            where = source.attribute or source.array
            raise DataFault(f"{where!r} is not valid JSON ({brief(error)}).", RESTORE, file=episode.file) from None
    for key in source.key.split(".") if source.key else ():
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _from_side_file(episode: EpisodeGroup, source: Source) -> Any:
    for file in map(episode.file.storage.file, side_files(episode, [source])):
        if identity := file.info():
            wanted = tuple(filled(template, episode.parts) for template in source.record.values())
            content = _parsed(file, identity, tuple(source.record), source.key)
            return content.get(wanted) if source.record else content
    return None


@lru_cache(_SIDE_FILES_KEPT)
def _parsed(file: File, identity: FileInfo, keys: tuple[str, ...], column: str | None) -> Any:
    """With `keys`, its records by their values for those. `identity` is there to renew the result."""
    text, suffix = read_text(file, limits.JSON_BYTES), posixpath.splitext(file.name.lower())[1]
    if suffix == ".csv":
        try:
            content: Any = _csv_records(file, text, [*keys, *filter(None, [column])])
        except csv.Error as error:
            raise DataFault(f"not valid CSV ({error}).", "Fix it.", file=file) from None
    else:
        content = text.strip() if suffix == ".txt" else parse_json(text, file)
    if not keys:
        return content
    if not isinstance(content, list) or not all(isinstance(record, dict) for record in content):
        raise DataFault("is not a list of records.", RESTORE, file=file)
    return {tuple(str(record.get(key)).strip() for key in keys): record for record in reversed(content)}


def _csv_records(file: File, text: str, columns: Sequence[str]) -> list[dict[str, str]]:
    """The header is the first row that names the columns, with whichever separator makes it do so."""
    for separator in ",;\t":
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
        for row in rows:
            header = [cell.strip().lower() for cell in row]
            if all(column.lower() in header for column in columns):
                places = {column: header.index(column.lower()) for column in columns}
                return [{column: one[at] for column, at in places.items() if at < len(one)} for one in rows]
    raise DataFault(f"no row names the columns {listing(columns)}.", "Add them as a header.", file=file)


def _means_deltas(mode: Any) -> bool | None:
    if not isinstance(mode, str):
        return mode if isinstance(mode, bool) else None
    words = set(words_of(mode))
    if words & {"delta", "rel", "relative", "vel"}:
        return True
    return False if words & {"abs", "absolute", "pos", "pose"} else None


def _as_rate(value: Any) -> float | None:
    try:
        rate = float(np.asarray(value).item())
    except (TypeError, ValueError, OverflowError):
        return None
    return rate if 0 < rate < math.inf else None


def _as_text(value: Any) -> str | None:
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value if isinstance(value, str) and value.strip() else None


def _as_rows(value: Any, source: Source, length: int, episode: EpisodeGroup) -> list[np.ndarray]:
    listed = value if isinstance(value, list) else [] if value is None else [value]
    if source.spans:
        return [_spanned(listed, source.spans, length, episode)]
    if source.array and not (source.key or source.holds_json) and len(listed) == length + episode.layout.spare_rows:
        return [np.array([_as_text(one) for one in listed[:length]], object)]
    return [np.full(length, _as_text(one), object) for one in listed[:_MOST_WORDINGS]]


def _spanned(records: Sequence[Any], keys: Spans, length: int, episode: EpisodeGroup) -> np.ndarray:
    rows = np.full(length, None, object)
    for record in records:
        bounds = [record.get(key) if isinstance(record, dict) else None for key in (keys.start, keys.stop)]
        if not all(isinstance(bound, int | float) and 0 <= bound < 2**31 for bound in bounds):
            cause = f"one of its texts has no row numbers in {keys.start!r} and {keys.stop!r}: {brief(record, 120)}."
            raise DataFault(cause, "Fix that record.", file=episode.file)
        rows[int(record[keys.start]) : int(record[keys.stop])] = _as_text(record.get(keys.text))
    return rows
