"""Derived arrays under $COTRAIN_CACHE: written atomically, filled by one process at a time, never trusted blindly.

A recipe's `shared_cache` holds copies of the entries, under the same names, for other machines and later runs.
"""

import contextlib
import hashlib
import io
import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Protocol, TypeVar

import filelock
import numpy as np
import platformdirs

from cotrain.output import write_atomically

log = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]
Value = TypeVar("Value")

_FORMAT = 8  # raise this when a cached result would come out differently
_CHECKSUM_BYTES = 16
_QUIET_WAIT_S = 20.0
_DRAFT_INTERVAL_S = 10.0  # at least
_DRAFT_TIME_SHARE = 0.05  # at most


class SharedCache(Protocol):
    """Entries by name. Failing to write or delete one is a warning, and no error."""

    @property
    def location(self) -> str: ...

    def has(self, name: str) -> bool: ...

    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, content: bytes) -> None: ...

    def delete(self, name: str) -> None: ...


shared_cache: ContextVar[SharedCache | None] = ContextVar("shared_cache", default=None)
# Set in the one process that sets up for all. It gathers the names of the entries that others will want too.
used_entries: ContextVar[set[str] | None] = ContextVar("used_entries", default=None)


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
    name, shared, used = _name(kind, key), shared_cache.get(), used_entries.get()
    is_new_to_this_set_up = used is not None and name not in used
    if used is not None:
        used.add(name)
    if (content := read_entry(name)) is None:
        with locked(name):
            if (content := read_entry(name) or _from_shared_cache(name)) is None:
                _keep(name, arrays := compute())
                return arrays
    elif shared and is_new_to_this_set_up and not shared.has(name):
        shared.write(name, content)
    return _arrays(content)


def cached_resumably(kind: str, key: str, compute: Callable[["Draft"], Arrays]) -> Arrays:
    """As `cached`, for long work that keeps a draft of how far it has come."""
    draft = Draft(_name(f"{kind}-draft", key))
    arrays = cached(kind, key, lambda: compute(draft))
    draft.discard()
    return arrays


class Draft:
    """The latest state of an unfinished computation, from which it goes on after a kill."""

    def __init__(self, name: str) -> None:
        self._name, self._exists = name, False
        self._due = time.monotonic() + _DRAFT_INTERVAL_S

    def read(self) -> Arrays | None:
        content = read_entry(self._name) or _from_shared_cache(self._name)
        self._exists = content is not None
        return None if content is None else _arrays(content)

    def update(self, state: Callable[[], Arrays]) -> None:
        """Call it often: `state` is asked for and written only now and then."""
        if (began := time.monotonic()) >= self._due:
            _keep(self._name, state())
            self._exists, now = True, time.monotonic()
            self._due = now + max(_DRAFT_INTERVAL_S, (now - began) / _DRAFT_TIME_SHARE)

    def discard(self) -> None:
        if self._exists:
            with contextlib.suppress(OSError):  # it could not be written either
                (cache_folder() / self._name).unlink()
            if shared := shared_cache.get():
                shared.delete(self._name)


def read_entry(name: str) -> bytes | None:
    """This machine's copy, if it has a sound one."""
    path = cache_folder() / name
    try:
        return _verified(name, path.read_bytes(), path)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    except OSError as error:
        log.warning("%s is damaged (%s); computing it again.", path, error)
        return None


def write_entry(name: str, content: bytes) -> None:
    """Into this machine's cache. The entry must be `locked`."""
    path = cache_folder() / name
    try:
        # One temporary name will do under the lock, and a killed writer's file gets reused.
        write_atomically(path, content, by_way_of=path.with_suffix(".partial"))
    except OSError as error:
        _warn_unwritable(str(cache_folder()), error.strerror or str(error))


@contextlib.contextmanager
def locked(name: str) -> Iterator[None]:
    """Among the processes that use this cache folder. Where no lock is to be had, each goes on alone."""
    path = (cache_folder() / name).with_suffix(".lock")
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(path)
            try:
                lock.acquire(timeout=_QUIET_WAIT_S)
            except filelock.Timeout:
                log.warning("Waiting for another process, which holds %s. If it is suspended, resume or end it.", path)
                lock.acquire()
            stack.callback(_release, lock)
        except (OSError, NotImplementedError) as error:  # the latter where the file system has no locks
            _warn_unwritable(str(cache_folder()), getattr(error, "strerror", None) or str(error))
        yield


def _release(lock: filelock.BaseFileLock) -> None:
    with contextlib.suppress(OSError):  # the cache's own storage has gone, and the lock with it
        lock.release()


def _name(kind: str, key: str) -> str:
    return f"{kind}-{_FORMAT}/{key}.npz"


def _from_shared_cache(name: str) -> bytes | None:
    if not (shared := shared_cache.get()) or (content := shared.read(name)) is None:
        return None
    if sound := _verified(name, content, f"{shared.location}/{name}"):
        write_entry(name, sound)
    return sound


def _keep(name: str, arrays: Arrays) -> None:
    np.savez(archive := io.BytesIO(), **arrays)  # type: ignore[arg-type]
    archive.write(_checksum(name, archive.getvalue()))
    write_entry(name, content := archive.getvalue())
    if shared := shared_cache.get():
        shared.write(name, content)


def _arrays(content: bytes) -> Arrays:
    with np.load(io.BytesIO(content), allow_pickle=False) as stored:
        return dict(stored)


def _verified(name: str, content: bytes, where: object) -> bytes | None:
    if _checksum(name, memoryview(content)[:-_CHECKSUM_BYTES]) == content[-_CHECKSUM_BYTES:]:
        return content
    log.warning("%s is damaged (wrong checksum); computing it again.", where)
    return None


def _checksum(name: str, archive: bytes | memoryview) -> bytes:
    """An archive's own checksums leave out its list of arrays. With the name, no entry can pass for another."""
    hasher = hashlib.blake2b(name.encode(), digest_size=_CHECKSUM_BYTES)
    hasher.update(archive)
    return hasher.digest()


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


@contextlib.contextmanager
def setting(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
