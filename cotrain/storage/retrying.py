"""Wait out a failure of the storage or the machine."""

import errno
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from cotrain.errors import Outage, brief

log = logging.getLogger(__name__)

Result = TypeVar("Result")

RETRY_S = 120.0  # the default of `on_error.retry_seconds`
BRIEF_RETRY_S = 5.0  # where a mistake is likelier than an outage
FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 5.0

_ADVICE = {
    errno.EACCES: "Check the permissions, and that your credentials have not expired",
    errno.EPERM: "Check the permissions, and that your credentials have not expired",
    errno.EMFILE: "Raise the limit on open files (`ulimit -n`)",
    errno.ENFILE: "Raise the system's limit on open files",
    errno.ENOMEM: "Free some memory, or lower `num_workers` or `frame_cache_mb`",
    errno.ENOSPC: "Free some space",
    errno.ENOENT: "Check that the storage is mounted, and that the dataset has not been moved",
}
_may_wait = ContextVar("may_wait", default=True)


class Failure(OSError):
    """A failed try that comes with its own advice. Neither text ends in a full stop."""

    def __init__(self, cause: str, advice: str = "Check the storage and the network") -> None:
        super().__init__(cause)
        self.advice = advice


def patiently(
    action: Callable[[], Result], file: object, patience_s: Callable[[Exception], float], doing: str = "reading"
) -> Result:
    """Try again, with growing pauses, for as long after the first failure as `patience_s` gives that error."""
    began, pause = None, FIRST_PAUSE_S
    while True:
        try:
            result = action()
        except (OSError, MemoryError) as error:
            is_first, began = began is None, began or time.monotonic()
            waited, patience = time.monotonic() - began, patience_s(error) if may_wait() else 0
            if waited >= patience:
                raise outage(error, file, waited, doing) from error
            if is_first:
                log.warning("%s: %s failed (%s). Trying again for up to %g s.", file, doing, _cause(error), patience)
        else:
            if began:
                log.warning("%s: %s works again, after %.1f s.", file, doing, time.monotonic() - began)
            return result
        time.sleep(min(pause, patience - waited))
        pause = min(2 * pause, _LONGEST_PAUSE_S)


def may_wait() -> bool:
    return _may_wait.get()


@contextmanager
def without_waiting() -> Iterator[None]:
    """In this thread a failure is an `Outage` at once, and is not logged."""
    token = _may_wait.set(False)
    try:
        yield
    finally:
        _may_wait.reset(token)


def outage(error: OSError | MemoryError, file: object, waited_s: float, doing: str = "reading") -> Outage:
    code = errno.ENOMEM if isinstance(error, MemoryError) else error.errno or 0
    advice = error.advice if isinstance(error, Failure) else _ADVICE.get(code, "Check the storage and the network")
    sound = " The data may well be sound." if doing == "reading" else ""
    return Outage(
        f"{doing} keeps failing ({_cause(error)}), after {waited_s:.0f} s of trying.{sound}",
        f"{advice}. `on_error.retry_seconds` sets how long a run waits.",
        file=file,
    )


def _cause(error: Exception) -> str:
    return brief(getattr(error, "strerror", None) or error) or "out of memory"
