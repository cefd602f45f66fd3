"""The columns of a v3.0 episode list that say where an episode is, however a converter spelt them."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from cotrain.errors import CotrainError, DataFault, listing
from cotrain.formats.parquet import is_text, numbers_of
from cotrain.formats.words import words_of
from cotrain.storage.file import File

_OF_EPISODE = {
    "episode_index": r"episode (index|idx)",
    "length": r"(episode )?length|num frames",
    "dataset_from_index": r"data(set)? from (index|idx)",
    "dataset_to_index": r"data(set)? to (index|idx)",
}
_OF_FILE = {
    "chunk_index": r"chunk( index| idx| id)?",
    "file_index": r"file( index| idx| id)?",
    "from_timestamp": r"(from|start) (timestamp|time|ts)",
    "to_timestamp": r"(to|end) (timestamp|time|ts)",
}
_EVERY_CAMERA = "videos"


def standard_name(column: str, cameras: Sequence[str] = ()) -> str | None:
    """LeRobot's own name for a column such as `data_file_index` or `video.front.from_timestamp`."""
    owner, _, field = column.rpartition("/")
    if field in _OF_FILE and owner.removeprefix("videos/") in cameras:
        return f"videos/{owner.removeprefix('videos/')}/{field}"
    spelt = " ".join(words_of(column))
    if name := next((name for name, pattern in _OF_EPISODE.items() if re.fullmatch(pattern, spelt)), None):
        return name
    for field, pattern in _OF_FILE.items():
        if match := re.fullmatch(rf"(?P<videos>videos? )?(?P<owner>(\S+ )*?){pattern}", spelt):
            if not match["videos"] and match["owner"] in ("", "data ", "episode "):
                return f"data/{field}" if field.endswith("index") else None
            if not match["owner"]:
                return f"{_EVERY_CAMERA}/{field}"
            keys = [key for key in cameras if f" {' '.join(words_of(key))} ".endswith(f" {match['owner']}")]
            return f"videos/{keys[0]}/{field}" if len(keys) == 1 else None
    return None


def pointer_columns(table: pa.Table, cameras: Sequence[str], file: File) -> dict[str, np.ndarray]:
    """float64 [episodes] by standard name, with NaN for null. Other spellings fill the gaps in the standard one."""
    found: dict[str, np.ndarray] = {}
    for column in sorted(table.column_names, key=lambda column: column != standard_name(column, cameras)):
        if name := standard_name(column, cameras):
            numbers = _numbers(table, column, file)
            found[name] = np.where(np.isnan(found[name]), numbers, found[name]) if name in found else numbers
    for field in _OF_FILE:
        if (shared := found.pop(f"{_EVERY_CAMERA}/{field}", None)) is not None:
            found = {f"videos/{camera}/{field}": shared for camera in cameras} | found
    ids = found.get("episode_index")
    if ids is None or not ((ids >= 0) & (ids < 2**53) & (ids == np.floor(ids))).all():
        held = f"it has only {listing(table.column_names)}" if ids is None else "it has a null, or another value"
        raise CotrainError(
            f"`episode_index` must hold whole numbers, 0 or more, but {held}.", "Fix that column.", file=file
        )
    return found


def _numbers(table: pa.Table, column: str, file: File) -> np.ndarray:
    if is_text(table[column].type):  # "3", or "chunk-003"
        matches = (re.fullmatch(r"([a-z]+[-_])?(\d+\.?\d*)", str(cell)) for cell in table[column].to_pylist())
        return np.array([float(match[2]) if match else np.nan for match in matches])
    try:
        return numbers_of(table, column, file, 1)[:, 0]
    except DataFault:  # nulls alone, or something else under a like name, such as a date
        return np.full(len(table), np.nan)
