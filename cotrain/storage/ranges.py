"""Bring scattered bytes of a remote file into the block cache, in few requests."""

from collections import deque
from collections.abc import Iterable
from functools import partial

from cotrain.limits import MIB
from cotrain.parallel import map_ahead
from cotrain.storage.file import File
from cotrain.storage.retrying import without_waiting

_GAP_BYTES = 128 << 10  # between two ranges that are fetched as one
_LONGEST_BYTES = 8 * MIB
_REQUESTS_AT_ONCE = 8


def fetch_ranges(file: File, ranges: Iterable[tuple[int, int]]) -> None:
    """From each start to its stop. It does not wait for an outage to pass."""
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if joined and start - joined[-1][1] <= _GAP_BYTES and stop - joined[-1][0] <= _LONGEST_BYTES:
            start = joined.pop()[0]
        joined.append((start, stop))
    deque(map_ahead(partial(_fetch, file), joined, _REQUESTS_AT_ONCE), 0)


def _fetch(file: File, bounds: tuple[int, int]) -> None:
    with without_waiting(), file.open() as content:
        content.seek(bounds[0])
        content.read(bounds[1] - bounds[0])
