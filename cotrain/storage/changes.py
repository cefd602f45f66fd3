"""Notice that a file is no longer the one that was there at set-up."""

import hashlib
from typing import NamedTuple

from cotrain.errors import Outage


class Identity(NamedTuple):
    """The three together change whenever the content may have."""

    size: int  # bytes
    version: str  # an ETag, or the time of the last writing
    changed_ns: int = 0  # when it was last written, renamed or given other permissions, as `time.time_ns`; 0 if unknown

    @property
    def content_stamp(self) -> int:
        """A uint64 that new permissions or a new link leave as it is."""
        return int.from_bytes(hashlib.blake2b(f"{self.size} {self.version}".encode(), digest_size=8).digest())


class Changed(Outage):
    """A file was rewritten under a run, whose index describes the old one. It says nothing against the new one."""


def changed(file: object, how: str = "it has changed since set-up") -> Changed:
    return Changed(
        f"{how}, so frames could be paired with the wrong rows.",
        "Once nothing writes to the dataset, start again or resume from a checkpoint.",
        file=file,
    )


class Seal(NamedTuple):
    """Vouches for a file. One that set-up did not look at must not have been touched since."""

    set_up_ns: int
    content_stamp: int | None = None

    def holds(self, now: Identity) -> bool:
        if self.content_stamp is None:
            return now.changed_ns <= self.set_up_ns
        return now.content_stamp == self.content_stamp
