"""The loader's threads, and their fair share of the GIL."""

import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

_NAME = "cotrain"
_SWITCH_INTERVAL_S = 2e-4
_intervals_before: list[float] = []  # one for each running pool; the first is the program's own


def worker_count(setting: int | str, ranks_on_this_machine: int) -> int:
    if isinstance(setting, int):
        return setting
    cores = os.cpu_count() or 1
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return min(max(min(usable, cores // ranks_on_this_machine), 2), 8)


@contextmanager
def loader_threads(workers: int) -> Iterator[ThreadPoolExecutor]:
    """A pool, with Python's switch interval shortened for as long as it runs.

    Decoding takes the GIL back some 300 times a sample, for microseconds. Beside a training loop that never lets go
    of it, each would wait the default 5 ms: the threads would starve, and the loop would end up waiting for data.
    """
    _intervals_before.append(sys.getswitchinterval())
    sys.setswitchinterval(min(_intervals_before[-1], _SWITCH_INTERVAL_S))
    pool = ThreadPoolExecutor(workers, thread_name_prefix=_NAME)
    try:
        yield pool
    finally:
        sys.setswitchinterval(_intervals_before.pop())
        # The garbage collector may close a forgotten iteration on a loader thread, which must not wait for itself.
        pool.shutdown(wait=not threading.current_thread().name.startswith(f"{_NAME}_"), cancel_futures=True)
