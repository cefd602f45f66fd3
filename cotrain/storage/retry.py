"""Wait out a failure of the storage or the machine."""

import errno
import logging
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import TypeVar

from cotrain.errors import Outage, brief

log = logging.getLogger(__name__)

Result = TypeVar("Result")

RETRY_S = 120.0  # the default of `on_error.retry_seconds`
BRIEF_RETRY_S = 5.0  # where a mistake is likelier than an outage
FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 5.0
_QUIET_FAILURES, _QUIET_S = 3, 2.0
_MOST_ASKED_S = 3600.0  # in all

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

    def __init__(
        self, cause: str, advice: str = "Check the storage and the network", asks_to_wait_s: float = 0
    ) -> None:
        super().__init__(cause)
        self.advice, self.asks_to_wait_s = advice, asks_to_wait_s


def retry(
    action: Callable[[], Result], file: object, timeout_s: Callable[[Exception], float], doing: str = "reading"
) -> Result:
    """Try again, with growing pauses, for as long after the first failure as `timeout_s` gives that error.

    A wait that the server asks for does not count, since a rate limit's window may be longer than the timeout.
    """
    began, pause, has_warned = time.monotonic(), FIRST_PAUSE_S, False
    first_failure = asked_s = 0.0
    for attempt in count():
        try:
            result = action()
            break
        except (OSError, MemoryError) as error:
            now = time.monotonic()
            first_failure = first_failure or now
            waited, timeout = now - first_failure - asked_s, timeout_s(error) if _may_wait.get() else 0
            if waited >= timeout:
                raise outage(error, file, waited, doing) from error
            asks_s = min(getattr(error, "asks_to_wait_s", 0), _MOST_ASKED_S - asked_s)
            # A store fails a request now and then, which is not worth a warning.
            is_routine = isinstance(error, Failure) and attempt < _QUIET_FAILURES and now - began < _QUIET_S
            if asks_s:
                log.warning("%s: %s. Waiting %d s, as it asks.", file, error, asks_s)
            elif not (has_warned or is_routine):
                has_warned = True
                log.warning("%s: %s failed (%s). Trying again for up to %g s.", file, doing, _cause(error), timeout)
        jitter = random.SystemRandom().uniform(0.5, 1)  # or all ranks would come back at once
        time.sleep(asks_s + min(pause * jitter, timeout - waited))
        pause, asked_s = min(2 * pause, _LONGEST_PAUSE_S), asked_s + asks_s
    if has_warned:
        log.warning("%s: %s works again, after %.1f s.", file, doing, time.monotonic() - began)
    return result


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
