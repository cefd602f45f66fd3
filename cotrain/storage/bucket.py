"""A folder in S3, Google Cloud Storage or Azure Blob Storage, through obstore."""

import errno
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from obstore import exceptions

from cotrain.parallel import map_ahead
from cotrain.storage.base import FileInfo
from cotrain.storage.credentials import Client, client_of, forget_client
from cotrain.storage.local import EntryKind
from cotrain.storage.relay import relayed
from cotrain.storage.remote import ObjectStore, Refused
from cotrain.storage.retry import Failure

_WITHOUT_ANSWER = {
    "connection refused": "refuses connections",
    "dns error": "has no address",
    "certificate": "has a certificate that is not trusted",
    "timed out": "does not answer in time",
    "timedout": "does not answer in time",
}
_OTHER_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
_PASSING = ("RequestTimeout", "IncompleteBody", "SlowDown")  # although their status is 400

Result = TypeVar("Result")
Objects = list[tuple[str, FileInfo]]

_PAGE = 1000  # files, as S3 and Google give them
_LISTINGS_AT_ONCE = 32
_LARGE_FOLDERS_A_PAGE = 4  # with more, a request for each would cost more than it saves


class Outdated(Exception):
    """The object is not the one that was listed."""


def failure(error: Exception, client: Client, *, is_about_a_file: bool) -> Exception:
    text = re.sub(r'https?://\S+|(path|uri|location): (Some\(\s*)?".*', "", str(error))  # a name may hold any word
    status = next(iter(re.findall(r"status code: (\d{3})", text)), "")
    code = next(iter(re.findall(r"<Code>(\w+)</Code>", text)), "")
    answer = " ".join(filter(None, (status, code)))
    if "token request" in text.lower():
        return Refused(f"no access token could be had{answer and ': '}{answer}", client.advice)
    if isinstance(error, FileNotFoundError) or status == "404":
        if is_about_a_file:
            return FileNotFoundError(errno.ENOENT, "no such file")
        return Refused(f"{client.endpoint} has no such bucket", "Check the address and the endpoint")
    if isinstance(error, exceptions.InvalidPathError) or "illegal character" in text or "empty path segment" in text:
        return Refused("an object's name has `//`, `..` or a control character in it", "Rename or remove that object")
    if status == "416":
        return Outdated()
    if "redirect" in text.lower() or code in _OTHER_REGION:
        kind = Failure if client.follow_redirect() else Refused
        return kind("the bucket is in another region", "Set AWS_REGION to the bucket's")
    if status in ("400", "401", "403") and code not in _PASSING:
        return Refused(f"{client.endpoint} refused {client.credentials}: {answer}", client.advice)
    if answer:
        return Failure(f"{client.endpoint} answered {answer}", "Check the store, and its limit on requests")
    how = next((how for sign, how in _WITHOUT_ANSWER.items() if sign in text.lower()), "broke off the connection")
    return Failure(f"{client.endpoint} {how}", "Check the endpoint and the network")


@dataclass(frozen=True)
class Bucket(ObjectStore):
    @relayed
    def list_files(self, folder: str) -> Objects:
        """Pages come one after another, so large folders are listed side by side."""
        folders, skipped = [self._key(folder)], len(root := self._key("")) + bool(root)
        found: Objects = []
        while folders:
            level, folders = folders, []
            for files, inner in map_ahead(self._files_or_folders, level, _LISTINGS_AT_ONCE):
                found += [(key[skipped:], identity) for key, identity in files]
                folders += inner
        return found

    @relayed
    def list_entries(self, folder: str) -> dict[str, EntryKind]:
        files, folders = self._directly_in(self._key(folder))
        entries: dict[str, EntryKind] = {key.rpartition("/")[2]: "file" for key, _ in files}
        return entries | {key.rpartition("/")[2]: "folder" for key in folders}

    @relayed
    def look_up(self, name: str) -> FileInfo:
        return _identity(self._request(lambda store: store.head(self._key(name)), is_about_a_file=True))

    @relayed
    def read_range(self, name: str, identity: FileInfo, start: int, stop: int) -> bytes:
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

    def _files_or_folders(self, prefix: str) -> tuple[Objects, list[str]]:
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

    def _directly_in(self, prefix: str) -> tuple[Objects, list[str]]:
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

    def __init__(self, request: Callable[[Callable[[Any], Objects]], Objects], prefix: str) -> None:
        self.next = partial(request, self._next)
        self._prefix = prefix or None
        self._stream: Any = None
        self._last: str | None = None

    def _next(self, store: Any) -> Objects:
        stream, self._stream = self._stream or store.list(self._prefix, offset=self._last, chunk_size=_PAGE), None
        page = [(one["path"], _identity(one)) for one in next(stream, [])]
        self._stream, self._last = stream, page[-1][0] if page else self._last
        return page


def _identity(meta: Any) -> FileInfo:
    return FileInfo(meta["size"], (meta["e_tag"] or meta["last_modified"].isoformat()).strip('"'))


def _without_folder_markers(files: Objects, prefix: str) -> Objects:
    """Consoles and mounts make an empty object for a folder, which comes just before the folder's files."""
    following = [key for key, _ in files[1:]] + [""]
    return [
        (key, identity)
        for (key, identity), after in zip(files, following, strict=False)
        if identity.size or not (key == prefix or after.startswith(f"{key}/"))
    ]
