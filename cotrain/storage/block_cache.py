"""Blocks of remote files on a local disk, shared by every process of a machine.

The cache is a fixed number of files, called sets, each with a table and a fixed number of slots. A key picks its
set, and it takes the slot there that was used longest ago. So the limit holds with no index, lock or sweep. A block
counts only if its checksum matches, so a kill, a full disk or two writers in one slot cost a request and no more.
"""

import errno
import hashlib
import io
import logging
import math
import os
import socket
import time
import zlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import filelock
import numpy as np
import psutil

from cotrain.cache import cache_folder, digest
from cotrain.errors import CotrainError
from cotrain.output import write_atomically
from cotrain.parallel import map_ahead

log = logging.getLogger(__name__)

BLOCK_BYTES = 64 << 10  # a window of a small video needs only a few of these
DEFAULT_LIMIT_GB = 20.0

_FORMAT = 1
_SLOTS = 64
_ENTRY = np.dtype([("used_ns", "<u8"), ("key", "V16"), ("size", "<u4"), ("checksum", "<u4")])
_TABLE_BYTES = 4096  # a whole page, so that the slots are aligned
_SET_BYTES = _TABLE_BYTES + _SLOTS * BLOCK_BYTES

_LOCKS = 4096  # two requests that share one by chance go one after the other
_TOGETHER_S = 60.0  # between the starts of two processes that have one parent
_FRESH_S = 120.0  # for which an answer is taken
_ANSWER_LOCK_S = 600.0  # a listing may take minutes
_CHOOSING_THE_STORE = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AZURE_STORAGE_ACCOUNT_NAME")

_asked: Counter[str] = Counter()

_REQUEST_BLOCKS = 128  # 8 MiB, past which several requests at once are faster than one
_REQUESTS_AT_ONCE = 4
_GAP_BLOCKS = 2  # cached blocks that are fetched again, rather than split a request
_WHOLE_BLOCKS = 3  # a file this small is fetched whole, as its readers jump between its ends
_HELD_BLOCKS = 2 * _REQUEST_BLOCKS
_BLOCK_LOCK_S = 10.0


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


@contextmanager
def machine_lock(key: bytes, most_s: float, kind: str = "block") -> Iterator[None]:
    """It only saves requests, so a holder that hangs is waited for no longer than `most_s`."""
    path = block_cache().folder / "locks" / f"{kind}-{int.from_bytes(key[-4:]) % _LOCKS}"
    with ExitStack() as stack:
        # The cache itself says so if it cannot be written. Some file systems have no locks.
        with suppress(OSError, NotImplementedError):
            stack.enter_context(filelock.FileLock(path).acquire(timeout=most_s, poll_interval=0.005))
        yield


def answer_once(question: str, ask: Callable[[], bytes]) -> bytes:
    """A process that asks again gets a new answer, and never one that was asked for before the process began."""
    _asked[question] += 1
    stores = [os.environ.get(name) for name in _CHOOSING_THE_STORE]
    key = digest(question, _asked[question], stores, socket.gethostname(), os.getppid())
    path, started = _folder(block_cache().folder) / key, _start_s()
    with machine_lock(bytes.fromhex(key), _ANSWER_LOCK_S, "answer"):
        with suppress(OSError, ValueError):
            checksum, content = path.read_bytes().split(b" ", 1)
            their_start, began, ended, answer = content.split(b" ", 3)
            is_fresh = float(began) > started and 0 <= time.time() - float(ended) < _FRESH_S
            if is_fresh and abs(float(their_start) - started) < _TOGETHER_S and checksum == _answer_checksum(content):
                return answer
        now, answer = time.time(), ask()
        content = b"%f %f %f %b" % (started, now, time.time(), answer)
        with suppress(OSError):  # each rank then asks for itself
            write_atomically(path, _answer_checksum(content), b" ", content, by_way_of=path.with_suffix(".partial"))
        return answer


def _start_s() -> float:
    """On Linux, psutil counts from a boot time that is cut to whole seconds, and a rank's start must not seem early."""
    uptime_s = time.clock_gettime(time.CLOCK_BOOTTIME) if hasattr(time, "CLOCK_BOOTTIME") else None
    lost_s = 0.0 if uptime_s is None else time.time() - uptime_s - psutil.boot_time()
    return float(psutil.Process().create_time() + lost_s)


@cache
def _folder(blocks: Path) -> Path:
    folder = blocks / "answers"
    with suppress(OSError):
        for path in folder.iterdir():
            if time.time() - path.stat().st_mtime > _FRESH_S:
                path.unlink(missing_ok=True)
    return folder


def _answer_checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


class Connection(io.RawIOBase):
    """`version` names the content among all others. `read_range` makes one request, from a start to a stop."""

    def __init__(self, version: str, size: int, read_range: Callable[[int, int], bytes]) -> None:
        self._version, self._size, self._read_range = version.encode(errors="surrogatepass"), size, read_range
        self._cache, self._offset = block_cache(), 0
        self._held: OrderedDict[int, bytes] = OrderedDict()
        self._fetched = range(0)  # the latest blocks that were fetched one after another

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def read(self, size: int | None = -1) -> bytes:
        start = self._offset
        stop = self._size if size is None or size < 0 else min(start + size, self._size)
        if start >= stop:
            return b""
        wanted = range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES))
        blocks = {index: block for index in wanted if (block := self._held.get(index) or self._cached(index))}
        if missing := [index for index in wanted if index not in blocks]:
            blocks |= self._fetch(self._with_read_ahead(missing))
        self._hold(blocks)
        parts = [memoryview(blocks[index]) for index in wanted]
        parts[-1] = parts[-1][: stop - wanted[-1] * BLOCK_BYTES]
        parts[0] = parts[0][start % BLOCK_BYTES :]
        self._offset = stop
        return b"".join(parts)

    def _with_read_ahead(self, missing: list[int]) -> list[int]:
        """A reader that walks on in small steps gets as much again as it has had, so that half at most is wasted."""
        if self._size <= _WHOLE_BLOCKS * BLOCK_BYTES:
            return list(range(-(-self._size // BLOCK_BYTES)))
        walks_on = 0 <= missing[0] - self._fetched.stop <= _GAP_BLOCKS
        so_far = self._fetched if walks_on else range(missing[0], missing[0])
        stop = min(missing[0] + min(len(so_far), _REQUEST_BLOCKS), -(-self._size // BLOCK_BYTES))
        self._fetched = range(so_far.start, max(stop, missing[-1] + 1))
        return [*missing, *range(missing[-1] + 1, stop)]

    def _fetch(self, missing: list[int]) -> dict[int, bytes]:
        runs = list(_runs(missing))
        if len(runs) == 1:
            return self._fetch_run(runs[0])
        fetched = map_ahead(self._fetch_run, runs, _REQUESTS_AT_ONCE)
        return {index: block for blocks in fetched for index, block in blocks.items()}

    def _fetch_run(self, run: range) -> dict[int, bytes]:
        with machine_lock(self._key(run[0]), _BLOCK_LOCK_S):
            blocks = {index: block for index in run if (block := self._cached(index))}  # another's turn came first
            if missing := [index for index in run if index not in blocks]:
                start, stop = missing[0] * BLOCK_BYTES, min((missing[-1] + 1) * BLOCK_BYTES, self._size)
                if len(content := self._read_range(start, stop)) != stop - start:
                    raise OSError(errno.EIO, f"{len(content)} bytes came, where {stop - start} were asked for")
                for index in missing:
                    offset = index * BLOCK_BYTES - start
                    blocks[index] = content[offset : offset + BLOCK_BYTES]
                    self._cache.put(self._key(index), blocks[index])
        return blocks

    def _cached(self, index: int) -> bytes | None:
        return self._cache.get(self._key(index))

    def _hold(self, blocks: dict[int, bytes]) -> None:
        """For the many tiny reads of a parser, and so that reading ahead works on a full disk."""
        self._held.update(blocks)
        while len(self._held) > _HELD_BLOCKS:
            self._held.popitem(last=False)

    def _key(self, index: int) -> bytes:
        return hashlib.blake2b(b"%d %b" % (index, self._version), digest_size=16).digest()


def _runs(indices: list[int]) -> Iterator[range]:
    """The requests that cover these blocks, whose numbers rise."""
    first = last = indices[0]
    for index in indices[1:]:
        if index - last > _GAP_BLOCKS + 1 or index - first >= _REQUEST_BLOCKS:
            yield range(first, last + 1)
            first = index
        last = index
    yield range(first, last + 1)
