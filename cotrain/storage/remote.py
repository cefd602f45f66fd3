"""The base of every storage that is reached by requests, and its listing of files."""

import errno
import json
from abc import abstractmethod
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import BinaryIO, Self, cast

import numpy as np

from cotrain.storage.base import Changed, File, FileInfo, Storage, changed
from cotrain.storage.block_cache import Connection, answer_once
from cotrain.storage.local import EntryKind
from cotrain.storage.retry import BRIEF_RETRY_S, RETRY_S, Failure

_MOST_LOOKED_UP = 32  # one by one; for more, listing the folder is quicker


class FileList:
    """`packed` has a record for each file, sorted by name: the name, the size and the version."""

    def __init__(self, packed: bytes) -> None:
        self.packed = packed
        ends = np.flatnonzero(np.frombuffer(packed, np.uint8) == 0)[2::3] + 1
        self._edges = array("q", np.concatenate([[0], ends]).astype(np.int64).tobytes())  # quicker to index

    @classmethod
    def of(cls, files: Iterable[tuple[str, FileInfo]]) -> Self:
        records = (f"{name}\0{one.size}\0{one.version}\0" for name, one in files if "\0" not in name)
        return cls(b"".join(sorted(map(_encoded, records))))

    def __len__(self) -> int:
        return len(self._edges) - 1

    def get(self, name: str) -> FileInfo | None:
        if (record := self._first_starting_with(f"{name}\0")) is None:
            return None
        _, size, version, _ = record.split(b"\0")
        return FileInfo(int(size), version.decode())

    def has_folder(self, name: str) -> bool:
        return self._first_starting_with(f"{name}/") is not None

    def names(self, prefix: str = "") -> list[str]:
        names = (self._record(index).partition(b"\0")[0] for index in self._starting_with(prefix))
        return [name.decode(errors="surrogatepass") for name in names]

    def items(self, prefix: str = "") -> Iterator[tuple[str, FileInfo]]:
        for index in self._starting_with(prefix):
            name, size, version, _ = self._record(index).decode(errors="surrogatepass").split("\0")
            yield name, FileInfo(int(size), version)

    def below(self, prefix: str) -> Self:
        """Those whose names start with it, named without it."""
        cut = len(_encoded(prefix))
        return type(self)(b"".join(self._record(index)[cut:] for index in self._starting_with(prefix)))

    def _starting_with(self, prefix: str) -> range:
        return range(self._place(low := _encoded(prefix)), self._place(low + b"\xff"))

    def _first_starting_with(self, prefix: str) -> bytes | None:
        index = self._place(low := _encoded(prefix))
        return record if index < len(self) and (record := self._record(index)).startswith(low) else None

    def _place(self, record: bytes) -> int:
        return bisect_left(range(len(self)), record, key=self._record)

    def _record(self, index: int) -> bytes:
        return self.packed[self._edges[index] : self._edges[index + 1]]


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


class Refused(Failure):
    """The store answered, and said no."""


@dataclass
class Snapshot:
    """What is known of a folder. The first look at a file is final."""

    listing: FileList | None = None
    looked_up: dict[str, FileInfo | None] = field(default_factory=dict)

    @property
    def is_begun(self) -> bool:
        return self.listing is not None or bool(self.looked_up)


@dataclass(frozen=True)
class Remote(Storage):
    """A subclass is a frozen dataclass that fills in `list_files`, `look_up` and `read_range`.

    Those raise `FileNotFoundError` for an absent file, `Refused`, or else any `OSError`, and all are retried.
    Until it is `opened`, each question is put to the store. From then on every file is held to one version.
    """

    address: str
    retry_seconds: float = RETRY_S
    snapshot: Snapshot | None = field(default=None, compare=False, repr=False, kw_only=True)

    @abstractmethod
    def list_files(self, folder: str) -> Iterable[tuple[str, FileInfo]]:
        """Every file below a folder, in any order, named from the root. A folder that is absent has none."""

    @abstractmethod
    def look_up(self, name: str) -> FileInfo: ...

    @abstractmethod
    def read_range(self, name: str, identity: FileInfo, start: int, stop: int) -> bytes:
        """Raises `Changed` if the store no longer has that version."""

    def cache_name(self, name: str) -> str:
        """With its identity, this tells a file from every other in the block cache."""
        return f"{self.address}/{name}"

    @property
    def is_remote(self) -> bool:
        return True

    @property
    def location(self) -> str:
        return self.address

    @property
    def is_empty(self) -> bool:
        """Once it is `listed`."""
        return not (self.snapshot and self.snapshot.listing)

    def opened(self, marker: str) -> Self:
        return self if self.snapshot else self.listed()

    def listed(self, listing: FileList | None = None) -> Self:
        """Held to a listing, which is fetched now unless it is given."""
        return replace(self, snapshot=Snapshot(self._whole_listing() if listing is None else listing))

    def held(self) -> Self:
        """As `listed`, but it lists the folder only if many of its files are asked for."""
        return replace(self, snapshot=Snapshot())

    def unlisted(self) -> Self:
        return replace(self, snapshot=None)

    def names(self, folder: str = "") -> list[str]:
        if not self.snapshot:
            return self.attempt(folder, partial(self._listing, folder)).names()
        if self.snapshot.listing is None:
            self.snapshot.listing = self._whole_listing()
        return self.snapshot.listing.names(folder and f"{folder.rstrip('/')}/")

    def has(self, name: str) -> bool:
        listing = self.snapshot and self.snapshot.listing
        return File(self, name).info() is not None or bool(listing and listing.has_folder(name))

    def stat(self, name: str) -> FileInfo:
        if (identity := self._identity(name)) is None:
            raise FileNotFoundError(errno.ENOENT, "no such file")
        return identity

    def connect(self, name: str) -> BinaryIO:
        identity = self.stat(name)
        version = f"{self.cache_name(name)} {identity.size} {identity.version}"
        return cast(BinaryIO, Connection(version, identity.size, partial(self._read, name, identity)))

    def timeout_s(self, error: Exception) -> float:
        """Credentials lapse and are renewed, but a store that has never let us in is unlikely to."""
        is_barred = isinstance(error, Refused) and not (self.snapshot and self.snapshot.is_begun)
        return min(self.retry_seconds, BRIEF_RETRY_S) if is_barred else self.retry_seconds

    def replaced(self, name: str) -> Changed:
        return changed(File(self, name), "it has been replaced since set-up")

    def answer_once(self, question: str, ask: Callable[[], bytes]) -> bytes:
        """For all of a machine's ranks."""
        return answer_once(f"{self.cache_name('')} {question}", ask)

    def _identity(self, name: str) -> FileInfo | None:
        if not (snapshot := self.snapshot):
            return self._looked_up(name).get(name)
        if name not in snapshot.looked_up:
            if snapshot.listing is None and len(snapshot.looked_up) >= _MOST_LOOKED_UP:
                snapshot.listing = self._whole_listing()
            if snapshot.listing is not None:
                return snapshot.listing.get(name)
            packed = self.answer_once(f"file {name}", lambda: self._looked_up(name).packed)
            snapshot.looked_up[name] = FileList(packed).get(name)
        return snapshot.looked_up[name]

    def _looked_up(self, name: str) -> FileList:
        try:
            return FileList.of([(name, self.look_up(name))])
        except FileNotFoundError:
            return FileList.of([])

    def _listing(self, folder: str) -> FileList:
        return FileList.of(self.list_files(folder))

    def _whole_listing(self) -> FileList:
        return FileList(self.attempt("", partial(self.answer_once, "files", lambda: self._listing("").packed)))

    def _read(self, name: str, identity: FileInfo, start: int, stop: int) -> bytes:
        try:
            return self.read_range(name, identity, start, stop)
        except FileNotFoundError:
            if not self.snapshot:
                raise
            # A gateway whose store is away says the same, so this must not cost a sample.
            raise Failure("it was there at set-up, and has gone", "Restore it, or resume from a checkpoint") from None


@dataclass(frozen=True)
class ObjectStore(Remote):
    """It can also be walked for a glob, and hold what cotrain derives. Each method makes one try."""

    @abstractmethod
    def list_entries(self, folder: str) -> dict[str, EntryKind]:
        """What is directly in a folder."""

    @abstractmethod
    def put(self, name: str, content: bytes) -> None:
        """Whole or not at all."""

    @abstractmethod
    def remove(self, name: str) -> None: ...

    def entries(self, folder: str) -> dict[str, EntryKind]:
        def listed() -> bytes:
            return json.dumps(self.list_entries(folder)).encode()

        return dict(json.loads(self.attempt(folder, lambda: self.answer_once(f"entries {folder}", listed))))
