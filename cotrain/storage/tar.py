"""The members of a plain tar, each read in place as a range of bytes."""

import io
import os
import posixpath
import tarfile
from dataclasses import dataclass
from typing import Any, BinaryIO

from cotrain.errors import CotrainError, DataFault
from cotrain.storage.base import File, FileInfo, LfsPointer, Storage

_END_BYTES = 1 << 20  # looked at after the last member, where there are only zeros
_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_BAD_CONTENT = (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError)


def list_members(archive: File) -> dict[str, tuple[int, int]]:
    """Each file's offset and size in bytes, in the archive's order. Only the headers are read."""

    def walk(content: io.RawIOBase) -> dict[str, tuple[int, int]]:
        if (content.read(8) or b"").startswith(_COMPRESSED):
            raise CotrainError("a compressed tar cannot be read in place.", "Decompress it to a .tar.", file=archive)
        content.seek(0)
        return _members(content, archive)

    try:
        return archive.read_with(walk, *_BAD_CONTENT)
    except DataFault as fault:  # passing over it would renumber the episodes of every later tar
        advice = fault.advice if isinstance(fault, LfsPointer) else "Restore it, or move it out of the dataset."
        raise CotrainError(fault.cause, advice).about(file=fault.file) from None


def _members(content: io.RawIOBase, archive: File) -> dict[str, tuple[int, int]]:
    found: dict[str, tuple[int, int]] = {}
    with tarfile.TarFile(fileobj=content, encoding="utf-8") as tar:
        for member in tar:
            name = posixpath.normpath(member.name).lstrip("/")
            if member.size < 0 or tar.offset <= member.offset:
                raise ValueError("a member has a negative size")
            if member.issparse():
                raise ValueError(f"{name} is stored sparse")
            if member.isfile() and name in found:
                cause = f"it holds two files called {name}, so a clip could be lost or get another's caption."
                raise CotrainError(cause, "Pack it again, with a key for each sample.", file=archive)
            if member.isfile():
                found[name] = member.offset_data, member.size
            elif member.islnk() and (target := found.get(posixpath.normpath(member.linkname).lstrip("/"))):
                found[name] = target
        # `tarfile` takes a damaged or missing header for the end.
        content.seek(tar.offset)
        if len(end := content.read(_END_BYTES) or b"") < tarfile.BLOCKSIZE or end.strip(b"\0"):
            raise ValueError(f"no sound header at byte {tar.offset:,}")
    return found


@dataclass(frozen=True)
class TarMember(Storage):
    """A storage of one file."""

    archive: File
    name: str
    offset: int
    size: int

    @property
    def retry_seconds(self) -> float:  # type: ignore[override]
        return self.archive.storage.retry_seconds

    @property
    def is_remote(self) -> bool:
        return self.archive.storage.is_remote

    @property
    def location(self) -> str:
        return str(self.archive)

    def names(self, folder: str = "") -> list[str]:
        return [self.name] if not folder or self.name.startswith(f"{folder}/") else []

    def has(self, name: str) -> bool:
        return name == self.name

    def stat(self, name: str) -> FileInfo:
        whole = self.archive.storage.stat(self.archive.name)
        return whole._replace(size=self.size, version=f"{whole.version} {whole.size}")

    def connect(self, name: str) -> BinaryIO:
        return _Range(self.archive.storage.connect(self.archive.name), self.offset, self.size)  # type: ignore[return-value]

    def lacks(self, name: str) -> bool:
        return self.archive.storage.lacks(self.archive.name)

    def timeout_s(self, error: Exception) -> float:
        return self.archive.storage.timeout_s(error)


class _Range(io.RawIOBase):
    def __init__(self, whole: BinaryIO, start: int, size: int) -> None:
        self._whole, self._start, self._size, self._offset = whole, start, size, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:  # a member of a tar that has been cut ends early
            offset += min(self._size, max(0, self._whole.seek(0, os.SEEK_END) - self._start))
        self._offset = offset + (self._offset if whence == os.SEEK_CUR else 0)
        return self._offset

    def read(self, size: Any = -1) -> bytes:
        left = max(0, self._size - self._offset)
        self._whole.seek(self._start + self._offset)
        content = self._whole.read(left if size is None or size < 0 else min(size, left))
        self._offset += len(content)
        return content

    def close(self) -> None:
        self._whole.close()
        super().close()
