"""The base of every storage that is reached by requests."""

import errno
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import BinaryIO, Self, cast

from cotrain.storage.changes import Changed, Identity, changed
from cotrain.storage.connection import Connection
from cotrain.storage.file import File, Storage
from cotrain.storage.listing import Listing
from cotrain.storage.retrying import BRIEF_RETRY_S, RETRY_S, Failure
from cotrain.storage.turns import answer_once

_MOST_LOOKED_UP = 32  # one by one; for more, listing the folder is quicker


class Refused(Failure):
    """The store answered, and said no."""


@dataclass
class Snapshot:
    """What is known of a folder. The first look at a file is final."""

    listing: Listing | None = None
    looked_up: dict[str, Identity | None] = field(default_factory=dict)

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
    def list_files(self, folder: str) -> Iterable[tuple[str, Identity]]:
        """Every file below a folder, in any order, named from the root. A folder that is absent has none."""

    @abstractmethod
    def look_up(self, name: str) -> Identity: ...

    @abstractmethod
    def read_range(self, name: str, identity: Identity, start: int, stop: int) -> bytes:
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

    def listed(self, listing: Listing | None = None) -> Self:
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
        return File(self, name).identity() is not None or bool(listing and listing.has_folder(name))

    def identify(self, name: str) -> Identity:
        if (identity := self._identity(name)) is None:
            raise FileNotFoundError(errno.ENOENT, "no such file")
        return identity

    def connect(self, name: str) -> BinaryIO:
        identity = self.identify(name)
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

    def _identity(self, name: str) -> Identity | None:
        if not (snapshot := self.snapshot):
            return self._looked_up(name).get(name)
        if name not in snapshot.looked_up:
            if snapshot.listing is None and len(snapshot.looked_up) >= _MOST_LOOKED_UP:
                snapshot.listing = self._whole_listing()
            if snapshot.listing is not None:
                return snapshot.listing.get(name)
            packed = self.answer_once(f"file {name}", lambda: self._looked_up(name).packed)
            snapshot.looked_up[name] = Listing(packed).get(name)
        return snapshot.looked_up[name]

    def _looked_up(self, name: str) -> Listing:
        try:
            return Listing.of([(name, self.look_up(name))])
        except FileNotFoundError:
            return Listing.of([])

    def _listing(self, folder: str) -> Listing:
        return Listing.of(self.list_files(folder))

    def _whole_listing(self) -> Listing:
        return Listing(self.attempt("", partial(self.answer_once, "files", lambda: self._listing("").packed)))

    def _read(self, name: str, identity: Identity, start: int, stop: int) -> bytes:
        try:
            return self.read_range(name, identity, start, stop)
        except FileNotFoundError:
            if not self.snapshot:
                raise
            # A gateway whose store is away says the same, so this must not cost a sample.
            raise Failure("it was there at set-up, and has gone", "Restore it, or resume from a checkpoint") from None
