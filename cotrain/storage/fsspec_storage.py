"""A folder at any address that fsspec knows."""

import errno
import logging
import os
import posixpath
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any, Self, TypeVar
from urllib.parse import quote, unquote

import fsspec

from cotrain import limits
from cotrain.errors import CotrainError, brief
from cotrain.storage.base import FileInfo
from cotrain.storage.local import EntryKind
from cotrain.storage.remote import ObjectStore, Refused
from cotrain.storage.retry import Failure

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# Each file system has its own word for a file's version.
_VERSIONS = (
    *("etag", "generation", "sha", "checksum", "crc", "content-md5", "digest"),
    *("mtime", "last_modified", "last-modified", "lastmodified", "modificationtime", "modify", "created"),
)


@dataclass(frozen=True)
class FileSystem(ObjectStore):
    """Its options come from fsspec's own configuration."""

    @classmethod
    def at(cls, address: str, retry_seconds: float) -> Self:
        for link in address.split("::"):
            try:
                fsspec.get_filesystem_class(link.partition("://")[0] if "://" in link else "file")
            except ImportError as error:
                raise CotrainError("fsspec lacks a package for it.", f"{brief(error)}.", file=address) from None
            except ValueError:
                advice = "Use a path, s3://, gs://, az://, hf://, or an address that fsspec knows."
                raise CotrainError("this kind of address is not known.", advice, file=address) from None
        return cls(address, retry_seconds)

    def list_files(self, folder: str) -> Iterator[tuple[str, FileInfo]]:
        """fsspec's own `find` passes over a folder that it fails to read."""
        for name, info in self._infos(folder).items():
            path = posixpath.join(folder, name)
            if path.count("/") > limits.FOLDER_DEPTH:
                cause = f"its folders are more than {limits.FOLDER_DEPTH} deep"
                raise Refused(cause, "Remove any link that leads in a circle")
            if info["type"] == "directory":
                yield from self.list_files(path)
            else:
                yield path, self._listed_identity(path, info)

    def list_entries(self, folder: str) -> dict[str, EntryKind]:
        return {name: "folder" if one["type"] == "directory" else "file" for name, one in self._infos(folder).items()}

    def look_up(self, name: str) -> FileInfo:
        info = self._request(name, lambda system, path: system.info(path))
        if info["type"] == "directory" or info.get("size") is None:
            raise FileNotFoundError(errno.ENOENT, "no such file")
        return self._described(info)

    def read_range(self, name: str, identity: FileInfo, start: int, stop: int) -> bytes:
        content = self._request(name, lambda system, path: system.cat_file(path, start=start, end=stop))
        # fsspec has no conditional read, and some file systems word a version differently in a listing.
        if self.look_up(name) != identity:
            folder, last = posixpath.split(name)
            if not (info := self._infos(folder).get(last)) or self._listed_identity(name, info) != identity:
                raise self.replaced(name)
        return bytes(content[start:stop] if len(content) == identity.size else content)  # a server may ignore the range

    def put(self, name: str, content: bytes) -> None:
        def write(system: Any, path: str) -> None:
            folder, _, last = path.rpartition("/")
            system.makedirs(folder, exist_ok=True)
            system.pipe_file(partial := f"{folder}/.{last}.{secrets.token_hex(8)}.partial", content)
            system.mv(partial, path)

        self._request(name, write)

    def remove(self, name: str) -> None:
        self._request(name, lambda system, path: system.exists(path) and system.rm_file(path))

    @property
    def _is_on_the_web(self) -> bool:
        return self.address.lower().startswith(("http://", "https://"))

    def _listed_identity(self, name: str, info: dict[str, Any]) -> FileInfo:
        try:
            return self.look_up(name) if info.get("size") is None else self._described(info)
        except FileNotFoundError:
            raise Failure(f"{name} is listed, and is not there") from None

    def _described(self, info: dict[str, Any]) -> FileInfo:
        fields = {key.lower(): value for key, value in info.items() if value is not None}
        if (version := next((fields[key] for key in _VERSIONS if key in fields), "")) == "":
            _warn_of_no_versions(self.address)
        return FileInfo(int(info["size"]), str(version.timestamp() if isinstance(version, datetime) else version))

    def _infos(self, folder: str) -> dict[str, dict[str, Any]]:
        def listed(system: Any, path: str) -> dict[str, dict[str, Any]]:
            infos = {info["name"].rstrip("/"): info for info in system.ls(path, detail=True)}
            named = {}
            for name, info in infos.items():
                last = name.rpartition("/")[2]
                if name == path or (self._is_on_the_web and re.search("[?#]", last)):  # an index page's own links
                    continue
                with suppress(FileNotFoundError):  # a link that leads nowhere
                    is_link = info.get("islink") or info["type"] not in ("file", "directory")
                    named[unquote(last) if self._is_on_the_web else last] = system.info(name) if is_link else info
            return named

        try:
            return self._request(folder, listed)
        except FileNotFoundError:
            return {}

    def _request(self, name: str, make: Callable[[Any, str], Result]) -> Result:
        """`make` is given the file system, and the name as a path in it."""
        system = None
        try:
            system, root = fsspec.core.url_to_fs(self.address)
            system.invalidate_cache()
            return make(system, posixpath.join(root, quote(name) if self._is_on_the_web else name).rstrip("/"))
        except Exception as error:  # noqa: BLE001 - each file system has errors of its own
            failure = _failure(error)
        if system and not isinstance(failure, FileNotFoundError):
            system.clear_instance_cache()  # or a connection that has dropped would be used for every try
        raise failure  # outside the handler, so that it does not carry the file system's error along


def _failure(error: BaseException) -> OSError:
    """Without the error's text, which may quote a credential."""
    if isinstance(error, FileNotFoundError) and error.__cause__:  # over HTTP, any failure is called that
        error = error.__cause__
    status, code = getattr(error, "status", None), getattr(error, "errno", 0)
    if isinstance(error, FileNotFoundError | NotADirectoryError) or status == 404:
        return FileNotFoundError(errno.ENOENT, "no such file")
    cause = os.strerror(code) if code in errno.errorcode else type(error).__name__
    cause = f"status {status}" if status else cause
    if isinstance(error, PermissionError) or status in (401, 403):
        return Refused(f"access was refused: {cause}", "Check the credentials in fsspec's configuration")
    return Failure(cause, "Check the address, the network and fsspec's configuration")


@cache
def _warn_of_no_versions(address: str) -> None:
    log.warning(
        "%s gives its files no version, so one that is replaced by another of its size goes unnoticed.", address
    )
