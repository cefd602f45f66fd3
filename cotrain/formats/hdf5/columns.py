"""An episode's numbers, as columns of one row a step."""

import posixpath
from collections.abc import Mapping
from fnmatch import fnmatchcase

import numpy as np

from cotrain.errors import DataFault
from cotrain.formats.hdf5.catalogue import Episode
from cotrain.formats.hdf5.isolation import OpenFile
from cotrain.formats.hdf5.layout import Derived, Layout
from cotrain.storage.file import RESTORE

_MOST_ROWS = 1_000_000  # nine hours at 30 fps


def stored_rows(opened: OpenFile, episode: Episode, array: str) -> int:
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
    opened: OpenFile, episode: Episode, widths: Mapping[str, int], stored: int, rows: range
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


def _array(opened: OpenFile, episode: Episode, array: str, width: int, stored: int, rows: slice) -> np.ndarray:
    shape = opened.ask("shape", episode.inside(array))
    if not shape:
        raise _fault(episode, array, "is missing")
    if episode.layout.has_every_row(shape[0], stored):
        return _numbers(opened, episode, array, rows)
    if shape[0] < stored and index_arrays(episode.layout, array):
        return _spread(opened, episode, array, width, stored)[rows]
    raise _fault(episode, array, f"has {shape[0]} rows, where the episode has {stored}")


def _numbers(opened: OpenFile, episode: Episode, array: str, rows: slice) -> np.ndarray:
    values = opened.ask("values", episode.inside(array), rows)
    if not isinstance(values, np.ndarray):
        raise _fault(episode, array, "holds no numbers")
    return values.reshape(len(values), int(np.prod(values.shape[1:])))


def _spread(opened: OpenFile, episode: Episode, array: str, width: int, stored: int) -> np.ndarray:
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


def _fault(episode: Episode, array: str, cause: str) -> DataFault:
    return DataFault(f"{episode.inside(array)!r} {cause}.", RESTORE, file=episode.file)
