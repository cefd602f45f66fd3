"""A folder in S3, Google Cloud Storage or Azure Blob Storage, through obstore."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from obstore import exceptions

from cotrain.storage.changes import Identity, changed
from cotrain.storage.clients import Client, client_of, forget_client
from cotrain.storage.folder import Kind
from cotrain.storage.remote import Refused
from cotrain.storage.retrying import Failure
from cotrain.storage.store import Store


@dataclass(frozen=True)
class Bucket(Store):
    def list_files(self, folder: str) -> Iterator[tuple[str, Identity]]:
        skipped = len(root := self._key("")) + bool(root)
        with self._asking(folder, is_listing=True) as store:
            for page in store.list(self._key(folder) or None, chunk_size=1000):
                yield from ((one["path"][skipped:], _identity(one)) for one in page)

    def list_entries(self, folder: str) -> dict[str, Kind]:
        with self._asking(folder, is_listing=True) as store:
            found = store.list_with_delimiter(self._key(folder) or None)
        files = (one["path"] for one in found["objects"] if one["path"] != self._key(folder))
        entries: dict[str, Kind] = {path.rpartition("/")[2]: "file" for path in files}
        return entries | {path.rpartition("/")[2]: "folder" for path in found["common_prefixes"]}

    def look_up(self, name: str) -> Identity:
        with self._asking(name) as store:
            return _identity(store.head(self._key(name)))

    def read_range(self, name: str, identity: Identity, start: int, stop: int) -> bytes:
        with self._asking(name) as store:
            answer = store.get(self._key(name), options={"range": (start, stop)})
            if _identity(answer.meta) != identity:
                raise changed(self.file(name), "it has been replaced since set-up")
            return bytes(answer.bytes())

    def put(self, name: str, content: bytes) -> None:
        with self._asking(name, is_listing=True) as store:
            store.put(self._key(name), content)

    def remove(self, name: str) -> None:
        with self._asking(name) as store:
            store.delete(self._key(name))

    @property
    def _bucket(self) -> str:
        return "/".join(self.address.split("/")[:3])

    def _key(self, name: str) -> str:
        return "/".join(part for part in [*self.address.split("/")[3:], *name.split("/")] if part not in ("", "."))

    @contextmanager
    def _asking(self, name: str, *, is_listing: bool = False) -> Iterator[Any]:
        """The client's own words never go further, as they quote signed addresses and the store's echo of a key."""
        client = client_of(self._bucket)
        try:
            yield client.store()
            return
        except (exceptions.BaseError, OSError) as error:
            failure = _failure(error, client, is_listing=is_listing)
        if isinstance(failure, Refused):
            forget_client(self._bucket)  # the next try reads the credentials again
        raise failure from None


def _identity(meta: Any) -> Identity:
    return Identity(meta["size"], (meta["e_tag"] or meta["last_modified"].isoformat()).strip('"'))


def _failure(error: Exception, client: Client, *, is_listing: bool) -> OSError:
    if isinstance(error, Failure):
        return error
    text = str(error)
    status = next(iter(re.findall(r"status code: (\d{3})", text)), "")
    code = next(iter(re.findall(r"<Code>(\w+)</Code>", text)), "")
    answer = " ".join(filter(None, (status, code)))
    if isinstance(error, FileNotFoundError) or status == "404":
        if is_listing:
            return Refused(f"there is no such bucket: {answer}", "Check the address and the endpoint")
        return FileNotFoundError(errno.ENOENT, "no such file")
    if status in ("400", "401", "403"):
        return Refused(f"the store refused {client.credentials}: {answer}", client.advice)
    return Failure(f"the store answered {answer}" if answer else "the connection failed", "Check the endpoint")
