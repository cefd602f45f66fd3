"""The storage interface, and the file through which every byte of a dataset is read and held to one version."""

import errno
import hashlib
import io
import math
import mmap
import os
import time
import zlib
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple, Self, TypeVar

import numpy as np

from cotrain.errors import CotrainError, DataFault, Outage, brief
from cotrain.storage.retry import BRIEF_RETRY_S, RETRY_S, outage, retry

Result = TypeVar("Result")

RESTORE = "Restore the file, or leave its episodes out with `exclude_episodes`."
ABSENT = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG}
_SETTLING_S = 1.0  # a file that has been left alone for so long is not in the middle of being copied
_LARGEST_ALLOCATION = 1 << 31  # FFmpeg's


class FileInfo(NamedTuple):
    """The three together change whenever the content may have."""

    size: int  # bytes
    version: str  # an ETag, or the time of the last writing
    changed_ns: int = 0  # when it was last written, renamed or given other permissions, as `time.time_ns`; 0 if unknown

    @property
    def content_stamp(self) -> int:
        """A uint64 that new permissions or a new link leave as it is."""
        return int.from_bytes(hashlib.blake2b(f"{self.size} {self.version}".encode(), digest_size=8).digest())


class Changed(Outage):
    """A file was rewritten under a run, whose index describes the old one. It says nothing against the new one."""


def changed(file: object, how: str = "it has changed since set-up") -> Changed:
    return Changed(
        f"{how}, so frames could be paired with the wrong rows.",
        "Once nothing writes to the dataset, start again or resume from a checkpoint.",
        file=file,
    )


class Seal(NamedTuple):
    """Vouches for a file. One that set-up did not look at must not have been touched since."""

    set_up_ns: int
    content_stamp: int | None = None

    def holds(self, now: FileInfo) -> bool:
        if self.content_stamp is None:
            return now.changed_ns <= self.set_up_ns
        return now.content_stamp == self.content_stamp


class Missing(DataFault):
    """The storage is there, and the file is not."""


class LfsPointer(DataFault):
    """Git LFS left its pointer where the file should be."""


class Storage(ABC):
    """The files of one dataset, which are only ever read. A name is a path from its root, with forward slashes.

    It must pickle, for the worker processes. A failure is an `OSError`, which `attempt` retries: `names` and `has`
    go through that themselves, so that neither takes a failure for an absence.
    """

    retry_seconds: float = RETRY_S

    @property
    def is_remote(self) -> bool:
        """Whether a read is a request, whose answer is cached, so that it pays to read early and in large pieces."""
        return False

    @property
    @abstractmethod
    def location(self) -> str:
        """The dataset's path or address."""

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """Of every file below a folder, at any depth, sorted."""

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def stat(self, name: str) -> FileInfo:
        """Raises `OSError`. Readers use `File.info`."""

    @abstractmethod
    def connect(self, name: str) -> BinaryIO:
        """For reading byte ranges. Raises `OSError`. Readers use `File.open`."""

    def opened(self, marker: str) -> "Storage":
        """The storage to read from, once `marker` has shown that it holds a dataset."""
        return self

    def lacks(self, name: str) -> bool:
        """Whether "no such file" is to be believed of this name. Raises `OSError`."""
        return True

    def timeout_s(self, error: Exception) -> float:
        return self.retry_seconds

    def attempt(self, name: str, action: Callable[[], Result]) -> Result:
        """An absent file is `Missing`. Any other failure is tried again, and is then an `Outage`."""

        def once() -> Result:
            try:
                return action()
            except OSError as error:
                if error.errno in ABSENT and self.lacks(name):
                    raise Missing("the file is missing.", RESTORE, file=File(self, name)) from error
                raise

        return retry(once, File(self, name), self.timeout_s)

    def file(self, name: str) -> "File":
        return File(self, name)

    def as_file_system(self) -> Any:
        """A read-only fsspec file system whose root is this storage's, to hand to a library such as zarr."""
        from cotrain.storage.fsspec_view import StorageFileSystem  # slow to import

        return StorageFileSystem(self)

    def fetch(self, names: Iterable[str]) -> None:  # noqa: B027
        """Get ready to read those of these files that exist."""

    def neighbours(self) -> "list[Storage]":
        """The folders one up and one down, where a user may have meant to point."""
        return []


@dataclass(frozen=True)
class File:
    """It prints as its path."""

    storage: Storage
    name: str
    seal: Seal | None = field(default=None, compare=False)  # checked after every reading

    def __str__(self) -> str:
        return f"{self.storage.location.rstrip('/')}/{self.name}"

    def info(self) -> FileInfo | None:
        """None if the file is absent."""
        try:
            return self.storage.attempt(self.name, lambda: self.storage.stat(self.name))
        except Missing:
            return None

    def read_bytes(self) -> bytes:
        return self.read_with(lambda content: content.read() or b"")

    def read_with(self, use: Callable[[io.RawIOBase], Result], *bad_content: type[Exception]) -> Result:
        """`use` of the open file: `open` inside `reading`."""

        def read() -> Result:
            with self.open(*bad_content) as content:
                return use(content)

        return self.reading(read)

    @contextmanager
    def open(self, *bad_content: type[Exception]) -> Iterator[io.RawIOBase]:
        """A seekable binary file. An error of the `bad_content` types inside the block becomes a `DataFault`."""
        with _Reader(self) as reader:
            try:
                yield reader
            except bad_content as error:
                if _is_the_machines(error):
                    raise
                reader.seek(0)
                refuse_pointer(self, head := reader.read(64))
                cause = f"cut or corrupt ({brief(getattr(error, 'strerror', None) or error)})" if head else "empty"
                raise DataFault(f"the file is {cause}.", RESTORE, file=self) from error
            finally:
                if reader.failure:
                    raise reader.failure
        if self.seal and (now := self.info()) and not self.seal.holds(now):
            raise changed(self)

    def reading(self, read: Callable[[], Result]) -> Result:
        """`read` of this file, begun again while memory or descriptors are short, or the file is being written."""
        deadline = time.monotonic() + self.storage.retry_seconds
        while True:
            try:
                return self._despite_shortages(read)
            except DataFault:
                if not self._is_being_written():  # a file that is being copied over looks cut
                    raise
                if time.monotonic() > deadline:
                    raise changed(self) from None

    def _despite_shortages(self, read: Callable[[], Result]) -> Result:
        def timeout_s(error: Exception) -> float:
            return min(self.storage.timeout_s(error), BRIEF_RETRY_S if _asks_too_much(error) else math.inf)

        try:
            return retry(read, self, timeout_s)
        except Outage as error:
            if not _asks_too_much(error.__cause__):
                raise
        try:
            return read()  # the memory may have come free only after the last try
        except (OSError, MemoryError) as error:
            if not _asks_too_much(error):
                raise outage(error, self, BRIEF_RETRY_S) from error
            raise DataFault("the file is corrupt (it asks for too much memory).", RESTORE, file=self) from error

    def _is_being_written(self) -> bool:
        if not self.seal or not (before := self.info()) or self.seal.holds(before):
            return False
        if before.changed_ns < time.time_ns() - _SETTLING_S * 1e9:
            return False
        time.sleep(_SETTLING_S)
        # If it has just been finished, it is read once more. A time in the future would always look like that.
        return self.info() != before or before.changed_ns < time.time_ns()


class _Reader(io.RawIOBase):
    """Libraries report a failed read as corruption, or not at all. So it reads as the end, and is raised later."""

    def __init__(self, file: File) -> None:
        self._file, self._offset = file, 0
        self._connection: BinaryIO | None = None
        self.failure: CotrainError | None = None
        self._size = self._attempt(lambda connection: connection.seek(0, os.SEEK_END))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def read(self, size: int | None = -1) -> bytes:
        start = self._offset
        if self.failure or not 0 <= start < self._size:
            return b""
        count = self._size - start if size is None or size < 0 else min(size, self._size - start)

        def read_range(connection: BinaryIO) -> bytes:
            connection.seek(start)
            content = connection.read(count)
            if len(content) < count and connection.seek(0, os.SEEK_END) == self._size:
                raise OSError(errno.EIO, "a read ended early")
            return content

        try:
            content = self._attempt(read_range)
        except CotrainError as failure:
            self.failure, content = failure, b""
        self._offset += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        content = self.read(len(target))
        target[: len(content)] = content
        return len(content)

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _attempt(self, use: Callable[[BinaryIO], Result]) -> Result:
        def once() -> Result:
            self._connection = self._connection or self._file.storage.connect(self._file.name)
            try:
                return use(self._connection)
            except OSError:
                self._disconnect()  # a stale handle stays stale
                raise

        return self._file.storage.attempt(self._file.name, once)

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(OSError):  # nothing was written
                connection.close()


def refuse_pointer(file: File, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise LfsPointer("a Git LFS pointer, not the file itself.", "Run `git lfs pull` in the dataset.", file=file)


def _is_the_machines(error: Exception) -> bool:
    """Arrow's word for bad bytes is an `OSError` without a number, and FFmpeg's is a class of its own."""
    is_system_call = type(error).__module__ == "builtins" and getattr(error, "errno", None) is not None
    return is_system_call or isinstance(error, MemoryError)


def _asks_too_much(error: BaseException | None) -> bool:
    """FFmpeg says "out of memory" of a damaged header too. It is that if the most it ever asks for is to be had."""
    if not isinstance(error, MemoryError) or not type(error.__cause__ or error).__module__.startswith("av."):
        return False
    try:
        mmap.mmap(-1, _LARGEST_ALLOCATION, access=mmap.ACCESS_COPY).close()  # never touched, so it takes none
    except OSError:
        return False
    return True


def stamp(name: str, identity: FileInfo | None) -> bytes:
    """Changes when the file is written, replaced or removed."""
    return hashlib.blake2b(f"{name!a} {identity}".encode(), digest_size=8).digest()


@dataclass(frozen=True)
class Stamps:
    values: np.ndarray  # uint64 [files], sorted
    contents: np.ndarray  # likewise, of `FileInfo.content_stamp`

    @classmethod
    def of(cls, storage: Storage, names: Iterable[str]) -> Self:
        joined, contents = bytearray(), array("Q")
        for name in names:
            identity = File(storage, name).info()  # `storage.file` would double the cost
            joined += stamp(name, identity)
            contents.append(_content(name, identity))
        return cls(np.sort(np.frombuffer(joined, np.uint64)), np.sort(np.frombuffer(contents, np.uint64)))

    def __contains__(self, one: bytes) -> bool:
        return _is_among(self.values, np.frombuffer(one, np.uint64)[0])

    def has_content_of(self, file: File) -> bool:
        """Whether at most its permissions or links have changed."""
        return _is_among(self.contents, np.uint64(_content(file.name, file.info())))


def _content(name: str, identity: FileInfo | None) -> int:
    return zlib.crc32(name.encode(errors="surrogatepass")) ^ (identity.content_stamp if identity else 0)


def _is_among(rising: np.ndarray, value: np.uint64) -> bool:
    index = rising.searchsorted(value)
    return bool(index < len(rising) and rising[index] == value)
