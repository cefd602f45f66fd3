"""Notice that a file is no longer the one that was there at set-up."""

from typing import NamedTuple

from cotrain.errors import Outage


class Identity(NamedTuple):
    """The three together change whenever the content may have."""

    size: int  # bytes
    version: str  # an ETag, or the time of the last writing
    changed_ns: int = 0  # when it was last written, renamed or given other permissions, as `time.time_ns`; 0 if unknown


class Changed(Outage):
    """A file was rewritten under a run, whose index describes the old one. It says nothing against the new one."""


def changed(file: object, how: str = "it has changed since set-up") -> Changed:
    return Changed(
        f"{how}, so frames could be paired with the wrong rows.",
        "Once nothing writes to the dataset, start again or resume from a checkpoint.",
        file=file,
    )


class Seal(NamedTuple):
    """Vouches for a file, even without a look at it at set-up, which a million videos would make slow."""

    set_up_ns: int
    identity: Identity | None = None  # if it was looked at

    def holds(self, now: Identity) -> bool:
        if self.identity:  # new permissions or a new link change nothing in it
            return (now.size, now.version) == (self.identity.size, self.identity.version)
        return now.changed_ns <= self.set_up_ns
