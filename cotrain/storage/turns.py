"""Let one of a machine's ranks make a request that all of them are about to make, or ask a set-up question for all."""

import hashlib
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import filelock
import psutil

from cotrain.cache import digest
from cotrain.output import write_atomically
from cotrain.storage.blocks import block_cache

_LOCKS = 4096  # two requests that share one by chance go one after the other
_TOGETHER_S = 60.0  # between the starts of two processes that have one parent
_FRESH_S = 120.0  # for which an answer is taken
_TURN_S = 600.0  # a listing may take minutes
_CHOOSING_THE_STORE = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AZURE_STORAGE_ACCOUNT_NAME")

_asked: Counter[str] = Counter()


@contextmanager
def turn(key: bytes, most_s: float, kind: str = "block") -> Iterator[None]:
    """It only saves requests, so a holder that hangs is waited for no longer than `most_s`."""
    path = block_cache().folder / "turns" / f"{kind}-{int.from_bytes(key[-4:]) % _LOCKS}"
    with ExitStack() as stack:
        # The cache itself says so if it cannot be written. Some file systems have no locks.
        with suppress(OSError, NotImplementedError):
            stack.enter_context(filelock.FileLock(path).acquire(timeout=most_s, poll_interval=0.005))
        yield


def answer_once(question: str, ask: Callable[[], bytes]) -> bytes:
    """A process that asks again gets a new answer, and never one that was asked for before the process began."""
    _asked[question] += 1
    stores = [os.environ.get(name) for name in _CHOOSING_THE_STORE]
    key = digest(question, _asked[question], stores, socket.gethostname(), os.getppid())
    path, started = _folder(block_cache().folder) / key, _start_s()
    with turn(bytes.fromhex(key), _TURN_S, "answer"):
        with suppress(OSError, ValueError):
            checksum, content = path.read_bytes().split(b" ", 1)
            their_start, began, ended, answer = content.split(b" ", 3)
            is_fresh = float(began) > started and 0 <= time.time() - float(ended) < _FRESH_S
            if is_fresh and abs(float(their_start) - started) < _TOGETHER_S and checksum == _checksum(content):
                return answer
        now, answer = time.time(), ask()
        content = b"%f %f %f %b" % (started, now, time.time(), answer)
        with suppress(OSError):  # each rank then asks for itself
            write_atomically(path, _checksum(content), b" ", content, by_way_of=path.with_suffix(".partial"))
        return answer


def _start_s() -> float:
    """On Linux, psutil counts from a boot time that is cut to whole seconds, and a rank's start must not seem early."""
    uptime_s = time.clock_gettime(time.CLOCK_BOOTTIME) if hasattr(time, "CLOCK_BOOTTIME") else None
    lost_s = 0.0 if uptime_s is None else time.time() - uptime_s - psutil.boot_time()
    return float(psutil.Process().create_time() + lost_s)


@cache
def _folder(blocks: Path) -> Path:
    folder = blocks / "answers"
    with suppress(OSError):
        for path in folder.iterdir():
            if time.time() - path.stat().st_mtime > _FRESH_S:
                path.unlink(missing_ok=True)
    return folder


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
