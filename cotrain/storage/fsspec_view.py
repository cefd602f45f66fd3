"""A storage as an fsspec file system, for libraries such as zarr that read many files by themselves."""

import io
import posixpath
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.spec import AbstractBufferedFile

from cotrain.storage.base import Storage


class _RangedFile(AbstractBufferedFile):
    def _fetch_range(self, start: int, end: int) -> bytes:
        return bytes(self.fs.cat_file(self.path, start, end))


class StorageFileSystem(AbstractFileSystem):
    """Read-only. Reads are retried and cached as the storage's own are, and an outage is never "no such file"."""

    protocol = "cotrain"
    cachable = False

    def __init__(self, storage: Storage, **options: Any) -> None:
        super().__init__(**options)
        self.storage = storage

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        name = self._name(path)
        if self.storage.names(name):
            return {"name": name, "type": "directory", "size": 0}
        return {"name": name, "type": "file", "size": self._size(name)}

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        folder = self._name(path)
        below = (name.removeprefix(folder).lstrip("/") for name in self.storage.names(folder))
        names = sorted({posixpath.join(folder, name.partition("/")[0]) for name in below})
        entries = [self.info(name) for name in names or [folder]]
        return entries if detail else [entry["name"] for entry in entries]

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        name = self._name(path)
        first, stop, _step = slice(start, end).indices(self._size(name))

        def read(content: io.RawIOBase) -> bytes:
            content.seek(first)
            return content.read(max(stop - first, 0)) or b""

        return self.storage.file(name).read_with(read)

    def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        if mode != "rb":
            raise PermissionError(f"cotrain never writes into a dataset, such as to {path}")
        return _RangedFile(self, path, mode, **options)

    def _size(self, name: str) -> int:
        info = self.storage.file(name).info()
        if info is None:
            raise FileNotFoundError(name)
        return info.size

    def _name(self, path: str) -> str:
        return str(self._strip_protocol(path)).strip("/")
