"""A folder in S3, Google Cloud Storage or Azure Blob Storage, through obstore."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from obstore import exceptions

from cotrain.parallel import map_ahead
from cotrain.storage.answers import Outdated, failure
from cotrain.storage.changes import Identity
from cotrain.storage.clients import client_of, forget_client
from cotrain.storage.folder import Kind
from cotrain.storage.object_store import ObjectStore
from cotrain.storage.relay import relayed
from cotrain.storage.remote import Refused

Result = TypeVar("Result")
Files = list[tuple[str, Identity]]

_PAGE = 1000  # files, as S3 and Google give them
_LISTINGS_AT_ONCE = 32
_LARGE_FOLDERS_A_PAGE = 4  # with more, a request for each would cost more than it saves


@dataclass(frozen=True)
class Bucket(ObjectStore):
    @relayed
    def list_files(self, folder: str) -> Files:
        """Pages come one after another, so large folders are listed side by side."""
        folders, skipped = [self._key(folder)], len(root := self._key("")) + bool(root)
        found: Files = []
        while folders:
            level, folders = folders, []
            for files, inner in map_ahead(self._files_or_folders, level, _LISTINGS_AT_ONCE):
                found += [(key[skipped:], identity) for key, identity in files]
                folders += inner
        return found

    @relayed
    def list_entries(self, folder: str) -> dict[str, Kind]:
        files, folders = self._directly_in(self._key(folder))
        entries: dict[str, Kind] = {key.rpartition("/")[2]: "file" for key, _ in files}
        return entries | {key.rpartition("/")[2]: "folder" for key in folders}

    @relayed
    def look_up(self, name: str) -> Identity:
        return _identity(self._request(lambda store: store.head(self._key(name)), is_about_a_file=True))

    @relayed
    def read_range(self, name: str, identity: Identity, start: int, stop: int) -> bytes:
        def read(store: Any) -> bytes:
            answer = store.get(self._key(name), options={"range": (start, stop)})
            if _identity(answer.meta) != identity:
                raise Outdated
            return bytes(answer.bytes())

        try:
            return self._request(read, is_about_a_file=True)
        except Outdated:
            raise self.replaced(name) from None

    @relayed
    def put(self, name: str, content: bytes) -> None:
        self._request(lambda store: store.put(self._key(name), content))

    @relayed
    def remove(self, name: str) -> None:
        self._request(lambda store: store.delete(self._key(name)), is_about_a_file=True)

    def _files_or_folders(self, prefix: str) -> tuple[Files, list[str]]:
        """Files below a prefix, and the folders whose files are still to be listed."""
        pages = _Pages(self._request, prefix)
        files = list(page := self.attempt("", pages.next))
        tops = {key[len(prefix) :].lstrip("/").partition("/")[0] for key, _ in page}
        if len(page) >= _PAGE and len(tops) <= _LARGE_FOLDERS_A_PAGE:
            return self.attempt("", partial(self._directly_in, prefix))
        while len(page) >= _PAGE:
            files += (page := self.attempt("", pages.next))
        # obstore drops the slash that ends a folder's marker, so a listing that resumes from one goes back a little.
        return _without_folder_markers(list(dict(files).items()), prefix), []

    def _directly_in(self, prefix: str) -> tuple[Files, list[str]]:
        found = self._request(lambda store: store.list_with_delimiter(prefix or None))
        folders = found["common_prefixes"]
        markers = {prefix, *folders}
        return [(one["path"], _identity(one)) for one in found["objects"] if one["path"] not in markers], folders

    def _key(self, name: str) -> str:
        return "/".join(part for part in [*self.address.split("/")[3:], *name.split("/")] if part not in ("", "."))

    def _request(self, make: Callable[[Any], Result], *, is_about_a_file: bool = False) -> Result:
        client = client_of(bucket := "/".join(self.address.split("/")[:3]))
        try:
            return make(client.store())
        except Refused as error:
            cause: Exception = error
        except (exceptions.BaseError, OSError, ValueError) as error:
            cause = failure(error, client, is_about_a_file=is_about_a_file)
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # Rust's, which cannot be imported
                raise
            cause = Refused("no URL can be made of the bucket's name and the endpoint", "Look for stray characters")
        if isinstance(cause, Refused):
            forget_client(bucket)
        raise cause  # outside the handler, so that it does not carry the client's error along


class _Pages:
    """After a failure it goes on from the last key, or a long listing would never get through a flaky network."""

    def __init__(self, request: Callable[[Callable[[Any], Files]], Files], prefix: str) -> None:
        self.next = partial(request, self._next)
        self._prefix = prefix or None
        self._stream: Any = None
        self._last: str | None = None

    def _next(self, store: Any) -> Files:
        stream, self._stream = self._stream or store.list(self._prefix, offset=self._last, chunk_size=_PAGE), None
        page = [(one["path"], _identity(one)) for one in next(stream, [])]
        self._stream, self._last = stream, page[-1][0] if page else self._last
        return page


def _identity(meta: Any) -> Identity:
    return Identity(meta["size"], (meta["e_tag"] or meta["last_modified"].isoformat()).strip('"'))


def _without_folder_markers(files: Files, prefix: str) -> Files:
    """Consoles and mounts make an empty object for a folder, which comes just before the folder's files."""
    following = [key for key, _ in files[1:]] + [""]
    return [
        (key, identity)
        for (key, identity), after in zip(files, following, strict=False)
        if identity.size or not (key == prefix or after.startswith(f"{key}/"))
    ]
