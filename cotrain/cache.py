"""Derived arrays under $COTRAIN_CACHE: written atomically, filled by one process at a time, never trusted blindly."""

import contextlib
import hashlib
import io
import json
import logging
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

import filelock
import numpy as np
import platformdirs

from cotrain.output import write_atomically

log = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]

_FORMAT = 6  # raise this when a cached result would come out differently
_CHECKSUM_BYTES = 16


def cache_folder() -> Path:
    return Path(os.environ.get("COTRAIN_CACHE") or platformdirs.user_cache_dir("cotrain")).expanduser()


def digest(*parts: object) -> str:
    """A stable name for JSON-like values and arrays."""
    hasher = hashlib.blake2b(digest_size=16)
    for part in parts:
        content = part.tobytes() if isinstance(part, np.ndarray) else json.dumps(part, default=repr).encode()
        hasher.update(len(content).to_bytes(8, "little") + content)
    return hasher.hexdigest()


def cached(kind: str, key: str, compute: Callable[[], Arrays]) -> Arrays:
    """The stored result for `key`, or `compute()`. A cache that cannot be written costs time, never the result."""
    path = cache_folder() / f"{kind}-{_FORMAT}" / f"{key}.npz"
    if (stored := _read(path)) is not None:
        return stored
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(path.with_suffix(".lock"))
            lock.acquire()
            stack.callback(_release, lock)
        except (OSError, NotImplementedError) as error:  # the latter where the file system has no locks
            _warn_unwritable(str(cache_folder()), getattr(error, "strerror", None) or str(error))
        else:
            if (stored := _read(path)) is None:
                _write(path, stored := compute())
            return stored
    return compute()


def _release(lock: filelock.BaseFileLock) -> None:
    with contextlib.suppress(OSError):  # the cache's own storage has gone, and the lock with it
        lock.release()


def _read(path: Path) -> Arrays | None:
    try:
        content = path.read_bytes()
        if _checksum(memoryview(content)[:-_CHECKSUM_BYTES]) != content[-_CHECKSUM_BYTES:]:
            raise ValueError("wrong checksum")
        with np.load(io.BytesIO(content), allow_pickle=False) as stored:
            return dict(stored)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    except (OSError, ValueError) as error:
        log.warning("%s is damaged (%s); computing it again.", path, error)
        return None


def _write(path: Path, arrays: Arrays) -> None:
    partial = path.with_suffix(".partial")  # one name will do under the lock, and a killed writer's file gets reused
    np.savez(archive := io.BytesIO(), **arrays)  # type: ignore[arg-type]
    try:
        write_atomically(path, archive.getbuffer(), _checksum(archive.getbuffer()), by_way_of=partial)
    except OSError as error:
        _warn_unwritable(str(cache_folder()), error.strerror or str(error))


def _checksum(content: memoryview) -> bytes:
    """Of the whole archive, as its own checksums leave out its list of arrays."""
    return hashlib.blake2b(content, digest_size=_CHECKSUM_BYTES).digest()


@cache
def _warn_unwritable(folder: str, cause: str) -> None:
    log.warning(
        "The cache %s cannot be written (%s), so each run computes its results again. "
        "Set COTRAIN_CACHE to a writable folder with free space.",
        folder,
        cause,
    )


def to_array(value: object) -> np.ndarray:
    """JSON inside an array, for what is not numeric."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def from_array(array: np.ndarray) -> dict:
    return dict(json.loads(array.tobytes()))
