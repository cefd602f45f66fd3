"""The storage interface, and the file through which every byte of a dataset is read."""

import errno
import io
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, TypeVar

from cotrain.errors import CotrainError, DataFault, Outage, brief

Result = TypeVar("Result")

RESTORE = "Restore the file, or leave its episodes out with `exclude_episodes`."
RETRY_PAUSES_S = (0.05, 0.3, 1.5)
_ABSENT = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG}


class LfsPointer(DataFault):
    """Git LFS left its pointer where the file should be."""


class Identity(NamedTuple):
    size: int  # bytes
    version: str  # changes whenever the content may have


class Storage(ABC):
    """The files of one dataset, which are only ever read. A name is a path from its root, with forward slashes."""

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
    def identify(self, name: str) -> Identity:
        """Raises `OSError`. Readers use `File.identity`."""

    @abstractmethod
    def connect(self, name: str) -> BinaryIO:
        """For reading byte ranges. Raises `OSError`. Readers use `File.open`."""

    def file(self, name: str) -> "File":
        return File(self, name)

    def fetch(self, names: Iterable[str]) -> None:  # noqa: B027
        """Get ready to read those of these files that exist."""

    def neighbours(self) -> "list[Storage]":
        """The folders one up and one down, where a user may have meant to point."""
        return []


@dataclass(frozen=True)
class File:
    """Plain data, which a worker process can be sent. It prints as its path."""

    storage: Storage
    name: str

    def __str__(self) -> str:
        return f"{self.storage.location.rstrip('/')}/{self.name}"

    def identity(self) -> Identity | None:
        """None if the file is absent."""
        try:
            return _patiently(self, lambda: self.storage.identify(self.name))
        except DataFault:
            return None

    def read_bytes(self) -> bytes:
        with self.open() as content:
            return content.read()

    @contextmanager
    def open(self, *bad_content: type[Exception]) -> Iterator[io.RawIOBase]:
        """A seekable binary file. An error of the `bad_content` types inside the block becomes a `DataFault`."""
        with _Reader(self) as reader:
            try:
                yield reader
            except bad_content as error:
                reader.seek(0)
                refuse_pointer(self, head := reader.read(64))
                cause = f"cut or corrupt ({brief(getattr(error, 'strerror', None) or error)})" if head else "empty"
                raise DataFault(f"the file is {cause}.", RESTORE, file=self) from error
            finally:
                if reader.failure:
                    raise reader.failure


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
            return connection.read(count)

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

        return _patiently(self._file, once)

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(OSError):  # nothing was written
                connection.close()


def refuse_pointer(file: File, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise LfsPointer("a Git LFS pointer, not the file itself.", "Run `git lfs pull` in the dataset.", file=file)


def _patiently(file: File, action: Callable[[], Result]) -> Result:
    """An absent file is bad data. Any other failure is tried again, and is then an outage."""
    pauses = iter(RETRY_PAUSES_S)
    while True:
        try:
            return action()
        except OSError as error:
            if error.errno in _ABSENT:
                raise DataFault("the file is missing.", RESTORE, file=file) from error
            if (pause := next(pauses, None)) is None:
                raise Outage(f"reading keeps failing ({error}).", "Check the storage.", file=file) from error
            time.sleep(pause)
