"""Datasets on the Hugging Face Hub: downloaded file by file into huggingface_hub's cache, or streamed."""

import errno
import os
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import BinaryIO

from cotrain.cache import digest, locked
from cotrain.errors import Outage
from cotrain.parallel import map_ahead
from cotrain.progress import tracked
from cotrain.storage import hub_requests
from cotrain.storage.changes import Identity
from cotrain.storage.file import File, Storage
from cotrain.storage.hub_commits import Place, from_the_hub
from cotrain.storage.listing import Listing
from cotrain.storage.remote import Remote

_DOWNLOADS_AT_ONCE = 8


def hub_storage(place: Place, files: Listing, retry_seconds: float, *, stream: bool) -> Storage:
    if stream:
        return HubStream(place.location, retry_seconds, place=place).listed(files)
    snapshot = hub_requests.repository_folder(place.repository) / "snapshots" / place.commit
    return HubDownload(place, str(snapshot / place.path), files, retry_seconds)


def hub_file(address: str, retry_seconds: float) -> File:
    place = Place.of(address, None, [], retry_seconds)
    folder, name = posixpath.split(place.path)
    return hub_storage(place.at(folder), place.at(folder).files(retry_seconds), retry_seconds, stream=False).file(name)


@dataclass(frozen=True, kw_only=True)
class HubStream(Remote):
    place: Place

    def list_files(self, folder: str) -> Iterable[tuple[str, Identity]]:
        return self.place.files(self.retry_seconds).items(folder and f"{folder.rstrip('/')}/")

    def look_up(self, name: str) -> Identity:
        return _identity(self.place.files(self.retry_seconds), name)

    def read_range(self, name: str, identity: Identity, start: int, stop: int) -> bytes:
        repository, commit, path = self.place.repository, self.place.commit, _path(self.place, name)
        return hub_requests.read_range(repository, commit, path, identity.size, start, stop)


@dataclass(frozen=True)
class HubDownload(Storage):
    """`root` is its folder in the cache. A file is identified by the listing, and so alike on every machine."""

    place: Place
    root: str
    files: Listing = field(compare=False, repr=False)
    retry_seconds: float

    @property
    def location(self) -> str:
        return self.place.location

    def has(self, name: str) -> bool:
        return self.files.get(name) is not None

    def names(self, folder: str = "") -> list[str]:
        return self.files.names(folder and f"{folder.rstrip('/')}/")

    def identify(self, name: str) -> Identity:
        return _identity(self.files, name)

    def lacks(self, name: str) -> bool:
        return not self.has(name)

    def connect(self, name: str) -> BinaryIO:
        listed, path = self.identify(name).size, f"{self.root}/{name}"
        self.fetch([name])
        if (size := os.stat(path).st_size) != listed:  # noqa: PTH116
            raise Outage(
                f"the downloaded copy has {size:,} bytes, and the Hub's file has {listed:,}.",
                f"Delete {os.path.realpath(path)}, and it is downloaded again.",
                file=File(self, name),
            )
        return open(path, "rb")  # noqa: PTH123

    def fetch(self, names: Iterable[str]) -> None:
        """One of a machine's ranks downloads, and the others find the files there."""
        if absent := list(filter(self._is_to_download, dict.fromkeys(names))):
            with locked(f"downloads/{digest(self.root, absent[-1])}"):
                absent = list(filter(self._is_to_download, absent))
                downloads = map_ahead(self._download, absent, _DOWNLOADS_AT_ONCE)
                for _ in tracked(downloads, f"Downloading {self.location}", len(absent)):
                    pass

    def _is_to_download(self, name: str) -> bool:
        return not os.path.exists(f"{self.root}/{name}") and self.has(name)  # noqa: PTH110

    def _download(self, name: str) -> None:
        place, timeout_s = self.place, self.retry_seconds
        download = partial(hub_requests.download, place.repository, place.commit, _path(place, name))
        from_the_hub(download, str(File(self, name)), timeout_s)


def _path(place: Place, name: str) -> str:
    return f"{place.path}/{name}".lstrip("/")


def _identity(files: Listing, name: str) -> Identity:
    if (identity := files.get(name)) is None:
        raise FileNotFoundError(errno.ENOENT, "no such file")
    return identity
