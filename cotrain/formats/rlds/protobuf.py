"""As much of the protobuf encoding as an episode uses, walked in place. A library would parse whole episodes."""

from collections.abc import Callable, Iterator

import numpy as np

Read = Callable[[int, int], bytes]  # from an offset and a count; it may give fewer bytes at the end

MOST_FIELDS = 1_000_000  # in one message, and so the most steps of an episode
_LONGEST_HEADER = 6  # one byte for the field's number, and five for a length below 2**35
_LONGEST_VARINT = 10
_LENGTH_DELIMITED = 2


class Malformed(Exception):
    """Bytes are not what they should be. The caller knows the file and the episode, and makes a `DataFault` of it."""


def fields(read: Read, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Of the message between two offsets: each field's number, and where its content starts and stops."""
    for _ in range(MOST_FIELDS + 1):
        if start >= stop:
            return
        number, skipped, size = header(read(start, _LONGEST_HEADER))
        start += skipped + size
        if start > stop:
            raise Malformed("a field runs past the end of what holds it")
        yield number, start - size, start
    raise Malformed(f"a list is past the limit of {MOST_FIELDS:,} entries")


def header(head: bytes) -> tuple[int, int, int]:
    """The number of the field that starts here, the size of its header, and the size of its content."""
    if head and head[0] & 0x87 == _LENGTH_DELIMITED:
        size = 0
        for place, byte in enumerate(head[1:_LONGEST_HEADER]):
            size |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                return head[0] >> 3, place + 2, size
    raise Malformed("a field's header is damaged")


def strings(content: bytes) -> list[bytes]:
    """The values of a list of byte strings."""
    if not content:
        return []
    _, skipped, size = header(content)
    count, rest = divmod(len(content), skipped + size)
    if not rest and count <= MOST_FIELDS and content == content[: skipped + size] * count:  # as instructions are
        return [content[skipped : skipped + size]] * count
    found = fields(lambda offset, count: content[offset : offset + count], 0, len(content))
    return [content[start:stop] for _, start, stop in found]


def varint_stops(content: bytes) -> np.ndarray:
    """int64: one past the last byte of each packed integer."""
    return np.flatnonzero(np.frombuffer(content, np.uint8) < 0x80) + 1


def varints(content: bytes) -> np.ndarray:
    """int64: packed integers, of which a negative one is in two's complement."""
    stored = np.frombuffer(content, np.uint8)
    if content.isascii():  # each is one byte
        return stored.astype(np.int64)
    stops = varint_stops(content)
    sizes = np.diff(stops, prepend=0)
    if stored[-1] >= 0x80 or sizes.max() > _LONGEST_VARINT:
        raise Malformed("an integer does not end")
    values = stored[stops - 1].astype(np.uint64)  # the last byte has the highest bits
    for back in range(2, int(sizes.max()) + 1):
        longer = np.flatnonzero(sizes >= back)
        values[longer] = values[longer] << np.uint64(7) | stored[stops[longer] - back] & np.uint8(0x7F)
    return values.view(np.int64)
