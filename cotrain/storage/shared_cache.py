"""The folder or bucket that a recipe's `shared_cache` names."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from cotrain.errors import Outage
from cotrain.storage.addresses import delete_file, is_remote, storage_at, write_file
from cotrain.storage.base import Changed, Missing
from cotrain.storage.remote import Remote
from cotrain.storage.retry import BRIEF_RETRY_S

log = logging.getLogger(__name__)


@dataclass
class SharedFolder:
    """One that cannot be read ends set-up, since every machine would otherwise spend hours for want of a credential."""

    location: str
    retry_seconds: float
    is_writable: bool = True  # until a try has failed

    def has(self, name: str) -> bool:
        with _named():
            return storage_at(self.location, self.retry_seconds).has(name)

    def read(self, name: str) -> bytes | None:
        storage = storage_at(self.location, self.retry_seconds)
        with _named(), suppress(Missing, Changed):  # the latter if another job is replacing it
            if not isinstance(storage, Remote):
                return storage.file(name).read_bytes()
            return storage.attempt(name, partial(_whole, storage, name))
        return None

    def write(self, name: str, content: bytes) -> None:
        self._change(partial(write_file, self.location, name, content))

    def delete(self, name: str) -> None:
        self._change(partial(delete_file, self.location, name))

    def _change(self, change: Callable[[float], None]) -> None:
        try:
            if self.is_writable:
                change(self.retry_seconds if is_remote(self.location) else min(self.retry_seconds, BRIEF_RETRY_S))
        except Outage as error:
            self.is_writable = False
            log.warning(
                "`shared_cache` cannot be written, so this run adds nothing to it. Let it write there, or fill it with "
                "`cotrain stats` from an account that may. %s",
                error.cause,
            )


@contextmanager
def _named() -> Iterator[None]:
    try:
        yield
    except Outage as error:
        raise error.within("`shared_cache`") from error.__cause__


def _whole(storage: Remote, name: str) -> bytes:
    """Not through the block cache, as the entry is about to be put on this machine's disk anyway."""
    identity = storage.look_up(name)
    content = storage.read_range(name, identity, 0, identity.size) if identity.size else b""
    if len(content) != identity.size:
        raise OSError(f"{len(content)} bytes came, where {identity.size} were asked for")
    return content
