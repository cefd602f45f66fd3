"""Read scattered bytes of a shard in few requests."""

import io
from collections.abc import Sequence

from cotrain import limits
from cotrain.formats.rlds.protobuf import Malformed

_LONGEST_REQUEST = 32 * limits.MIB


class ReadAhead:
    """For a walk that goes forwards: it takes `size` bytes at a time, but none past `stop`."""

    def __init__(self, content: io.RawIOBase, size: int, stop: int) -> None:
        self._content, self._size, self._stop = content, size, stop
        self._start, self._held = 0, b""

    def __call__(self, offset: int, count: int) -> bytes:
        at = offset - self._start
        if at < 0 or (at + count > len(self._held) and self._start + len(self._held) < self._stop):
            self._content.seek(offset)
            self._held = self._content.read(max(0, min(max(count, self._size), self._stop - offset))) or b""
            self._start, at = offset, 0
        return self._held[at : at + count]


def read_ranges(content: io.RawIOBase, ranges: Sequence[tuple[int, int]], gap: int) -> list[bytes]:
    """The bytes from each start to its stop. Ranges within `gap` bytes of each other are one request."""
    requests: list[list[int]] = []
    for index in sorted(range(len(ranges)), key=ranges.__getitem__):
        start, stop = ranges[index]
        last = requests[-1] if requests else None
        if last and start - ranges[last[-1]][1] <= gap and stop - ranges[last[0]][0] <= _LONGEST_REQUEST:
            last.append(index)
        else:
            requests.append([index])
    found = [b""] * len(ranges)
    for request in requests:
        first, end = ranges[request[0]][0], max(ranges[index][1] for index in request)
        content.seek(first)
        if len(read := content.read(end - first) or b"") < end - first:
            raise Malformed("the file ends too early")
        for index in request:
            found[index] = read[ranges[index][0] - first : ranges[index][1] - first]
    return found
