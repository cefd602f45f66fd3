"""A copy of a dataset's numbers under $COTRAIN_CACHE, from which a window is read in microseconds.

Each column is a file of float64 rows, and each row ends in a checksum. A row that is damaged, or was never written,
fails it and is read from its table. So the files need no lock, and may be deleted at any time.
"""

import math
import os
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np

from cotrain.cache import cache_folder, digest
from cotrain.errors import CotrainError

DEFAULT_LIMIT_GB = 8.0

_FOLDER = "numbers-1"
_IN_USE_S = 24 * 3600  # a file that was opened since is not deleted, or a mixture past the limit would evict itself


def row_keys(episode: int, rows: range) -> np.ndarray:
    """uint64 [rows]: enters each row's checksum, so that no row passes for another."""
    return np.arange(rows.start, rows.stop, dtype=np.uint64) + np.uint64(episode + 1 << 32)


class NumberCache:
    """Of the tables that `files_digest` stands for. An `offset` counts rows from the start of a column's file."""

    def __init__(self, files_digest: str) -> None:
        self._files_digest, self._limit_bytes = files_digest, _limit_bytes()
        self.is_verified = False  # whether this process has seen it agree with a table

    def read(self, column: str, width: int, offset: int, keys: np.ndarray) -> np.ndarray | None:
        """float64 [rows, width], if every row is there."""
        words = np.zeros((len(keys), width + 1), np.uint64)
        with suppress(OSError), self._path(column).open("rb", buffering=0) as file:
            file.seek(offset * words.strides[0])
            file.readinto(words.data)
        values = words[:, :-1]
        return values.view(np.float64) if np.array_equal(values.sum(axis=1) + keys, words[:, -1]) else None

    def write(self, column: str, values: np.ndarray, offset: int, keys: np.ndarray, total_rows: int = 0) -> None:
        """`values` is float64 [rows, width]. Where they do not fit, or cannot be written, nothing is kept."""
        words = np.ascontiguousarray(values).view(np.uint64)
        words = np.column_stack([words, words.sum(axis=1) + keys])
        path, row_bytes = self._path(column), words.shape[1] * words.itemsize
        with suppress(OSError):
            if self._reserve(path, max(total_rows, offset + len(words)) * row_bytes):
                with path.open("r+b") as file:
                    file.seek(offset * row_bytes)
                    file.write(words.tobytes())

    def mark_used(self, column: str) -> None:
        with suppress(OSError):
            os.utime(self._path(column))

    def _path(self, column: str) -> Path:
        return _file_of(self._files_digest, column, os.environ.get("COTRAIN_CACHE"))

    def _reserve(self, path: Path, size: int) -> bool:
        """Grow the file to `size` bytes, if the limit allows. Its rows take no disk until they are written."""
        growth = size - (path.stat().st_size if path.exists() else 0)
        if growth <= 0:
            return True
        if size > self._limit_bytes or not _make_room(path.parent, self._limit_bytes - growth):
            self._limit_bytes = 0  # or every window would list the folder again
            return False
        with path.open("ab") as file:
            file.truncate(size)
        return True


@lru_cache(maxsize=4096)
def _file_of(files_digest: str, column: str, _folder: str | None) -> Path:
    """Working it out would cost as much as the reading."""
    return cache_folder() / _FOLDER / digest(files_digest, column)


def _make_room(folder: Path, most_bytes: float) -> bool:
    """Delete files, the longest unused first, until the rest take no more than this."""
    folder.mkdir(parents=True, exist_ok=True)
    files = sorted((entry.stat().st_mtime, entry.stat().st_size, entry.path) for entry in os.scandir(folder))
    taken = sum(size for _, size, _ in files)
    for used_at, size, path in files:
        if taken > most_bytes and used_at < time.time() - _IN_USE_S:
            Path(path).unlink(missing_ok=True)
            taken -= size
    return taken <= most_bytes


def _limit_bytes() -> float:
    gigabytes = os.environ.get("COTRAIN_NUMBER_CACHE_GB") or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if 0 <= float(gigabytes) < math.inf:
            return 1e9 * float(gigabytes)
    raise CotrainError(f"COTRAIN_NUMBER_CACHE_GB is {gigabytes!r}.", "Set it to a number of gigabytes, or to 0.")
