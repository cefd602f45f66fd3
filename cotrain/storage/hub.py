"""Datasets on the Hugging Face Hub: from an address to one commit, whose files are downloaded or streamed."""

import errno
import logging
import os
import posixpath
import re
import secrets
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import PurePosixPath
from typing import BinaryIO, Self, TypeVar

import numpy as np

from cotrain.cache import Arrays, cached, digest, locked
from cotrain.errors import CotrainError, Outage, listing
from cotrain.output import write_atomically
from cotrain.parallel import map_ahead
from cotrain.progress import tracked
from cotrain.set_up_cache import known, once
from cotrain.storage import hub_requests
from cotrain.storage.base import File, FileInfo, Storage
from cotrain.storage.hub_requests import NoRevision, Unreachable
from cotrain.storage.remote import FileList, Refused, Remote
from cotrain.storage.retry import BRIEF_RETRY_S, retry

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Tags = Sequence[tuple[str, str]]  # a format's tag, and the file that shows that the tag is meant as one

_ADDRESS = re.compile(r"hf://(?:datasets/)?(\w[\w.-]*/\w[\w.-]*)(?:/([^@]*))?(?:@(.+))?")
_REVISION_THEN_PATH = re.compile(r"(refs/[^/]+/[^/]+|(?!refs/)[^/]+)/(.*)")
_NO_DATASETS = ("hf://buckets/", "hf://models/", "hf://spaces/")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_ANY_FILE = ".gitattributes"
_DEFAULT_REVISION = ".cotrain_default"  # beside `refs`: what the address stood for when it named no revision

_DOWNLOADS_AT_ONCE = 8


@dataclass(frozen=True)
class Place:
    """A folder or a file in one commit of a repository."""

    repository: str
    commit: str
    path: str  # empty for the root
    named: str | None  # the revision, if the address names it

    @classmethod
    def of(cls, address: str, revision: str | None, tags: Tags, retry_seconds: float) -> Self:
        """`address` is hf://owner/name, then optionally a path and @revision in either order."""
        if address.startswith(_NO_DATASETS):
            raise CotrainError(
                f"{address}: only the Hub's datasets are read, and this is none.",
                "Copy it to a folder or to a dataset repository, or use an s3:// address.",
            )
        if not (match := _ADDRESS.fullmatch(address)):
            raise CotrainError(f"{address}: not a hub address.", "Write hf://owner/name, or hf://owner/name/folder.")
        repository, path, named = match[1], match[2] or "", match[3]
        readings = [(named or revision, path)]
        if named and not path and (split := _REVISION_THEN_PATH.fullmatch(named)):
            readings.insert(0, (split[1], split[2]))  # or else it is a branch with a slash in its name
        if not (readings := [one for one in readings if revision in (None, one[0])]):
            raise CotrainError(f"{address}: `revision` says {revision!r}.", "Name one revision only.")
        for wanted, spelt in readings:
            if (path := "/".join(PurePosixPath(spelt.strip("/")).parts)) and ".." in path.split("/"):
                raise CotrainError(f"{address}: has `..` in its path.", "Give the path from the repository's root.")
            # A format's tags describe the dataset at the root.
            if commit := _commit(repository, wanted or ("main" if path or not tags else None), tags, retry_seconds):
                return cls(repository, commit, path, named and wanted)
        raise CotrainError(
            f"hf://{repository}: has no revision {' or '.join(repr(one or 'main') for one, _ in readings)}.",
            "Name a tag, branch or commit of it.",
        )

    @property
    def location(self) -> str:
        return f"hf://{self.repository}/{self.path}".rstrip("/")

    @property
    def address(self) -> str:
        """As a recipe could name it. The path comes last where it can, as a dataset is called after that."""
        if not self.named or "/" in self.named:
            return self.location + (f"@{self.named}" if self.named else "")
        return f"hf://{self.repository}@{self.named}/{self.path}".rstrip("/")

    def at(self, path: str) -> Self:
        return replace(self, path=path)

    def files(self, retry_seconds: float) -> FileList:
        """All below this folder, named from it. A commit never changes, so it is listed once and for all."""
        for above in PurePosixPath(self.path).parents:  # such as the folder of a glob that matched this one
            if (whole := known("hub files", self.at("/".join(above.parts))._subject)) is not None:
                return whole.below(f"{PurePosixPath(self.path).relative_to(above)}/")

        def stored() -> FileList:
            arrays = cached("hub", digest(self._subject), partial(self._listed, retry_seconds))
            return FileList(zlib.decompress(arrays["files"].tobytes()))

        return once("hub files", self._subject, stored)

    @property
    def _subject(self) -> str:
        return f"{self.repository}@{self.commit}/{self.path}"

    def _listed(self, retry_seconds: float) -> Arrays:
        """Without the list, an offline run could not tell a file that does not exist from one not yet downloaded."""
        files = from_the_hub(self._listing, f"{self.location}, the list of files", retry_seconds)
        return {"files": np.frombuffer(zlib.compress(files.packed, 1), np.uint8)}

    def _listing(self) -> FileList:
        try:
            files = hub_requests.list_files(self.repository, self.commit, self.path)
        except FileNotFoundError:
            return FileList(b"")  # there is no such folder
        except NoRevision:
            raise CotrainError(
                f"hf://{self.repository}: has no commit {self.commit}.",
                "If its history was rewritten, name a commit that it has under `revision`.",
            ) from None
        return FileList.of(files).below(self.path and f"{self.path}/")


def from_the_hub(ask: Callable[[], Result], what: str, retry_seconds: float, *, can_do_without: bool = False) -> Result:
    """A refusal is final. A lost connection, a server's error and a rate limit are waited out."""

    def timeout_s(error: Exception) -> float:
        if can_do_without and isinstance(error, Unreachable):
            return min(retry_seconds, BRIEF_RETRY_S)
        return 0 if isinstance(error, Refused) else retry_seconds

    try:
        return retry(ask, what, timeout_s)
    except Outage as error:
        if isinstance(refusal := error.__cause__, Refused):
            raise Outage(f"{refusal}.", f"{refusal.advice}.", file=what) from None
        raise


def _commit(repository: str, revision: str | None, tags: Tags, retry_seconds: float) -> str | None:
    """None if there is no such revision. A checkpoint holds these answers, and a resumed run starts from them."""

    def find() -> str | None:
        name, commit = _resolved(repository, revision, tags, retry_seconds)
        if commit:
            log.info("hf://%s@%s is commit %s.", repository, name, commit)
        return commit

    return once("commit", f"hf://{repository}" + (f"@{revision}" if revision else ""), find)


def _resolved(repository: str, revision: str | None, tags: Tags, retry_seconds: float) -> tuple[str, str | None]:
    """The revision that was chosen, and its commit."""
    if revision and _COMMIT.fullmatch(revision):
        return revision, revision
    remembered = _remembered(repository, revision, tags)
    if hub_requests.is_offline() and remembered:
        return remembered
    if (
        hub_requests.is_offline()
        and revision
        and (hub_requests.repository_folder(repository) / "refs" / revision).is_dir()
    ):
        return revision, None  # it is only the first part of a branch's name
    ask = partial(_asked, repository, revision, tags)
    try:
        name, commit = from_the_hub(ask, f"hf://{repository}", retry_seconds, can_do_without=bool(remembered))
    except Outage as error:
        if not (remembered and isinstance(error.__cause__, Unreachable)):
            raise
        log.warning(
            "hf://%s: the Hub cannot be reached, so %s is taken to be commit %s, as it last was on this machine. "
            "Set HF_HUB_OFFLINE=1 if that is as meant.",
            *(repository, *remembered),
        )
        return remembered
    if commit:
        _remember(repository, name, commit, is_default=not revision)
    return name, commit


def _asked(repository: str, revision: str | None, tags: Tags) -> tuple[str, str | None]:
    """Only the Hub's own word that a tag is absent leads to the next one. Any failure begins the search again."""
    ask = partial(hub_requests.commit_at, repository)
    for tag, marker in () if revision else tags:
        with suppress(NoRevision):
            if (found := ask(tag, marker))[1]:
                return tag, found[0]
    commit, name = None, revision or "main"
    for marker in [_ANY_FILE] if revision else dict.fromkeys(marker for _, marker in tags):
        with suppress(NoRevision):
            commit, has_marker = ask(name, marker)
            if has_marker and not revision:  # `main` may hold unfinished work
                raise CotrainError(
                    f"hf://{repository}: has none of the format tags {listing(tag for tag, _ in tags)}.",
                    f"Choose a revision: `revision: main`, or hf://{repository}@main.",
                )
    return name, commit


def _remembered(repository: str, revision: str | None, tags: Tags) -> tuple[str, str] | None:
    """As huggingface_hub's cache has it."""
    folder = hub_requests.repository_folder(repository)
    with suppress(OSError, ValueError):
        revision = revision or (folder / _DEFAULT_REVISION).read_text()
    for name, marker in [(revision, "")] if revision else tags:
        with suppress(OSError, ValueError):
            commit = (folder / "refs" / name).read_text().strip()
            if _COMMIT.fullmatch(commit) and (folder / "snapshots" / commit / marker).exists():
                return name, commit
    return None


def _remember(repository: str, revision: str, commit: str, *, is_default: bool) -> None:
    """For offline runs, and because `hf cache prune` deletes a snapshot that no revision names."""
    folder = hub_requests.repository_folder(repository)
    draft = folder / f".{secrets.token_hex(8)}"
    with suppress(OSError):  # the cache may be read-only, and complete
        (folder / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
        write_atomically(folder / "refs" / revision, commit.encode(), by_way_of=draft)
        if is_default:
            write_atomically(folder / _DEFAULT_REVISION, revision.encode(), by_way_of=draft)


def hub_storage(place: Place, files: FileList, retry_seconds: float, *, stream: bool) -> Storage:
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

    def list_files(self, folder: str) -> Iterable[tuple[str, FileInfo]]:
        return self.place.files(self.retry_seconds).items(folder and f"{folder.rstrip('/')}/")

    def look_up(self, name: str) -> FileInfo:
        return _identity(self.place.files(self.retry_seconds), name)

    def read_range(self, name: str, identity: FileInfo, start: int, stop: int) -> bytes:
        repository, commit, path = self.place.repository, self.place.commit, _path(self.place, name)
        return hub_requests.read_range(repository, commit, path, identity.size, start, stop)


@dataclass(frozen=True)
class HubDownload(Storage):
    """`root` is its folder in the cache. A file is identified by the listing, and so alike on every machine."""

    place: Place
    root: str
    files: FileList = field(compare=False, repr=False)
    retry_seconds: float

    @property
    def location(self) -> str:
        return self.place.location

    def has(self, name: str) -> bool:
        return self.files.get(name) is not None

    def names(self, folder: str = "") -> list[str]:
        return self.files.names(folder and f"{folder.rstrip('/')}/")

    def stat(self, name: str) -> FileInfo:
        return _identity(self.files, name)

    def lacks(self, name: str) -> bool:
        return not self.has(name)

    def connect(self, name: str) -> BinaryIO:
        listed, path = self.stat(name).size, f"{self.root}/{name}"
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


def _identity(files: FileList, name: str) -> FileInfo:
    if (identity := files.get(name)) is None:
        raise FileNotFoundError(errno.ENOENT, "no such file")
    return identity
