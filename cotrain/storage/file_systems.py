"""A folder at any address that fsspec knows."""

import errno
import posixpath
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import fsspec

from cotrain.errors import CotrainError, brief
from cotrain.storage.changes import Identity, changed
from cotrain.storage.folder import Kind
from cotrain.storage.remote import Refused
from cotrain.storage.retrying import Failure
from cotrain.storage.store import Store

# Each file system has its own word for a file's version.
_VERSIONS = ("etag", "generation", "sha", "checksum", "mtime", "last_modified", "lastmodified", "modify", "created")


@dataclass(frozen=True)
class FileSystem(Store):
    """Its options come from fsspec's own configuration."""

    def list_files(self, folder: str) -> Iterator[tuple[str, Identity]]:
        """fsspec's own `find` passes over a folder that it fails to read."""
        for name, info in self._infos(folder).items():
            path = posixpath.join(folder, name)
            if info["type"] == "directory":
                yield from self.list_files(path)
            else:
                yield path, self.look_up(path) if info.get("size") is None else _identity(info)

    def list_entries(self, folder: str) -> dict[str, Kind]:
        return {name: "folder" if one["type"] == "directory" else "file" for name, one in self._infos(folder).items()}

    def look_up(self, name: str) -> Identity:
        with self._asking(name) as (system, path):
            info = system.info(path)
        if info["type"] == "directory" or info.get("size") is None:
            raise FileNotFoundError(errno.ENOENT, "no such file")
        return _identity(info)

    def read_range(self, name: str, identity: Identity, start: int, stop: int) -> bytes:
        with self._asking(name) as (system, path):
            content = system.cat_file(path, start=start, end=stop)
        if self.look_up(name) != identity:  # fsspec has no conditional read
            raise changed(self.file(name), "it has been replaced since set-up")
        return bytes(content)

    def put(self, name: str, content: bytes) -> None:
        with self._asking(name) as (system, path):
            folder, _, last = path.rpartition("/")
            system.makedirs(folder, exist_ok=True)
            system.pipe_file(partial := f"{folder}/.{last}.{secrets.token_hex(8)}.partial", content)
            system.mv(partial, path)

    def remove(self, name: str) -> None:
        with self._asking(name) as (system, path):
            system.rm_file(path)

    def _infos(self, folder: str) -> dict[str, dict[str, Any]]:
        with suppress(FileNotFoundError), self._asking(folder) as (system, path):
            infos = {info["name"].rstrip("/"): info for info in system.ls(path, detail=True)}
            return {name.rpartition("/")[2]: info for name, info in infos.items() if name != path}
        return {}

    @contextmanager
    def _asking(self, name: str) -> Iterator[tuple[Any, str]]:
        try:
            system, root = fsspec.core.url_to_fs(self.address)
            system.invalidate_cache()
            yield system, posixpath.join(root, name).rstrip("/")
        except (FileNotFoundError, CotrainError):
            raise
        except Exception as error:  # noqa: BLE001 - each file system has errors of its own
            kind = Refused if isinstance(error, PermissionError) else Failure
            raise kind(brief(type(error).__name__), "Check the address, and fsspec's configuration") from None


def _identity(info: dict[str, Any]) -> Identity:
    fields = {key.lower(): value for key, value in info.items() if value is not None}
    return Identity(int(info["size"]), next((str(fields[key]) for key in _VERSIONS if key in fields), ""))
