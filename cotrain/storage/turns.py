"""Let one of a machine's threads and processes make a request that all of them are about to make."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import filelock

from cotrain.storage.blocks import block_cache

_LOCKS = 4096  # two requests that share one by chance go one after the other


@contextmanager
def turn(key: bytes, most_s: float, kind: str = "block") -> Iterator[None]:
    """It only saves requests, so a holder that hangs is waited for no longer than `most_s`."""
    path = block_cache().folder / "turns" / f"{kind}-{int.from_bytes(key[-4:]) % _LOCKS}"
    with ExitStack() as stack:
        # The cache itself says so if it cannot be written. Some file systems have no locks.
        with suppress(OSError, NotImplementedError):
            stack.enter_context(filelock.FileLock(path).acquire(timeout=most_s, poll_interval=0.005))
        yield
