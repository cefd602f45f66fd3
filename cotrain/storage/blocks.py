"""Blocks of remote files on a local disk, shared by every process of a machine.

The cache is a fixed number of files, called sets, each with a table and a fixed number of slots. A key picks its
set, and it takes the slot there that was used longest ago. So the limit holds with no index, lock or sweep. A block
counts only if its checksum matches, so a kill, a full disk or two writers in one slot cost a request and no more.
"""

import logging
import math
import os
import time
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import numpy as np

from cotrain.cache import cache_folder
from cotrain.errors import CotrainError

log = logging.getLogger(__name__)

BLOCK_BYTES = 64 << 10  # a window of a small video needs only a few of these
DEFAULT_LIMIT_GB = 20.0

_FORMAT = 1
_SLOTS = 64
_ENTRY = np.dtype([("used_ns", "<u8"), ("key", "V16"), ("size", "<u4"), ("checksum", "<u4")])
_TABLE_BYTES = 4096  # a whole page, so that the slots are aligned
_SET_BYTES = _TABLE_BYTES + _SLOTS * BLOCK_BYTES


class BlockCache:
    """A key is 16 evenly spread bytes, and stands for one content for ever."""

    def __init__(self, folder: Path, limit_bytes: float) -> None:
        self.folder, self._sets = folder, int(limit_bytes // _SET_BYTES)
        self._has_warned = False
        with suppress(OSError):  # left by a higher limit
            for path in list(folder.glob("*.set")):
                if path.stem.isdecimal() and int(path.stem) >= self._sets:
                    path.unlink(missing_ok=True)

    def get(self, key: bytes) -> bytes | None:
        with suppress(OSError), open(self._path(key), "r+b", buffering=0) as file:  # noqa: PTH123
            table = _table(file)
            for slot in np.flatnonzero(table["key"] == np.void(key)).tolist():
                file.seek(_TABLE_BYTES + slot * BLOCK_BYTES)
                content = file.read(min(int(table["size"][slot]), BLOCK_BYTES))
                if _checksum(key, content) == table["checksum"][slot]:
                    with suppress(OSError):  # on a full disk that copies on writing
                        file.seek(slot * _ENTRY.itemsize)
                        file.write(time.time_ns().to_bytes(8, "little"))
                    return content
        return None

    def put(self, key: bytes, content: bytes) -> None:
        entry = np.array((time.time_ns(), key, len(content), _checksum(key, content)), _ENTRY).tobytes()
        try:
            with open(self._path(key), "r+b", buffering=0, opener=self._creating) as file:
                table = _table(file)
                slot = int(np.where(table["key"] == np.void(key), 0, table["used_ns"]).argmin())
                file.seek(slot * _ENTRY.itemsize)
                file.write(entry)  # first, so that another writer takes another slot
                file.seek(_TABLE_BYTES + slot * BLOCK_BYTES)
                if (written := file.write(content)) < len(content):
                    file.write(content[written:])  # which raises the cause
        except OSError as error:
            self.warn_unwritable(error)

    def warn_unwritable(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "The block cache %s cannot be written (%s), so remote files are fetched again and again. "
                "Set COTRAIN_BLOCK_CACHE to a folder with free space, or lower COTRAIN_BLOCK_CACHE_GB.",
                self.folder,
                getattr(error, "strerror", None) or error,
            )

    def _path(self, key: bytes) -> str:
        return f"{self.folder}/{int.from_bytes(key[:8]) % self._sets}.set"

    def _creating(self, path: str, flags: int) -> int:
        try:
            return os.open(path, flags | os.O_CREAT, 0o666)
        except FileNotFoundError:
            self.folder.mkdir(parents=True, exist_ok=True)
            return os.open(path, flags | os.O_CREAT, 0o666)


def block_cache() -> BlockCache:
    """The machine's own. It is set in the environment, which a rank's workers inherit."""
    return _block_cache(*map(os.environ.get, ("COTRAIN_BLOCK_CACHE", "COTRAIN_BLOCK_CACHE_GB", "COTRAIN_CACHE")))


@cache
def _block_cache(folder: str | None, gigabytes: str | None, _fallback: str | None) -> BlockCache:
    try:
        limit_bytes = 1e9 * float(gigabytes or DEFAULT_LIMIT_GB)
    except ValueError:
        limit_bytes = math.nan
    if not _SET_BYTES <= limit_bytes < math.inf:
        raise CotrainError(f"COTRAIN_BLOCK_CACHE_GB is {gigabytes!r}.", "Set it to a number of gigabytes, from 0.005.")
    return BlockCache((Path(folder).expanduser() if folder else cache_folder()) / f"blocks-{_FORMAT}", limit_bytes)


def _table(file: BinaryIO) -> np.ndarray:
    size = _SLOTS * _ENTRY.itemsize
    return np.frombuffer(file.read(size).ljust(size, b"\0"), _ENTRY)


def _checksum(key: bytes, content: bytes) -> int:
    return zlib.crc32(content, zlib.crc32(key))
