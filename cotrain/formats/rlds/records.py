"""Find the records of a TFRecord file, and each key's values in a record, by walking its protobuf in place."""

import io
from collections.abc import Callable, Container, Iterator, Sequence
from enum import IntEnum
from itertools import islice
from typing import NamedTuple

import google_crc32c
import numpy as np

from cotrain import limits

Read = Callable[[int, int], bytes]  # from an offset and a count; it may give fewer bytes at the end

MOST_FIELDS = 1_000_000  # in one message, and so the most steps of an episode
_LONGEST_HEADER = 6  # one byte for the field's number, and five for a length below 2**35
_LONGEST_VARINT = 10
_LENGTH_DELIMITED = 2

LONGEST_RECORD = 2**32 - 1  # bytes; protobuf itself stops at half of that
HEADER_BYTES, FOOTER_BYTES = 12, 4
_LONGEST_KEY = 4096
_SCANNED_BYTES = 1 << 20  # at a time
_CHECKSUM_MASK = 0xA282EAD8

_LONGEST_REQUEST = 32 * limits.MIB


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


class ListKind(IntEnum):
    """What a key's list holds. The numbers are those of the format's fields."""

    ABSENT = 0
    STRINGS = 1
    FLOATS = 2
    INTEGERS = 3


class Extent(NamedTuple):
    """Where one key's values are, for all steps: packed numbers, or strings that each have a header."""

    kind: int
    start: int
    stop: int


def verify(read: Read, start: int, stop: int) -> None:
    """A whole record's checksum."""
    crc = 0
    for offset in range(start, stop, _SCANNED_BYTES):
        crc = google_crc32c.extend(crc, read(offset, min(_SCANNED_BYTES, stop - offset)))
    if _masked(crc) != read(stop, FOOTER_BYTES):
        raise Malformed("its checksum is wrong")


def records(read: Read, size: int) -> Iterator[tuple[int, int]]:
    """Where each record's payload starts and stops, in a file of `size` bytes."""
    offset = 0
    while offset < size:
        head = read(offset, HEADER_BYTES)
        if len(head) == HEADER_BYTES and _masked(google_crc32c.value(head[:8])) != head[8:]:
            is_gzip = not offset and head.startswith(b"\x1f\x8b")
            raise Malformed("the shard is compressed with gzip" if is_gzip else f"no record starts at byte {offset:,}")
        start, length = offset + HEADER_BYTES, int.from_bytes(head[:8], "little")
        if (offset := start + length + FOOTER_BYTES) > size:
            raise Malformed("the file is cut")
        if length > LONGEST_RECORD:
            raise Malformed("a record is past the limit of 4 GiB")
        yield start, start + length


def extents(read: Read, start: int, stop: int, wanted: Container[bytes]) -> dict[bytes, Extent]:
    """Of the wanted keys that a record has."""
    found = {}
    for _, *entry in fields(read, *_only_field(read, start, stop)[1:]):
        key, extent = b"", Extent(ListKind.STRINGS, start, start)
        for number, first, end in islice(fields(read, *entry), 2):
            if number == 1:
                key = read(first, min(end - first, _LONGEST_KEY))
            elif first < end:
                extent = _extent(read, first, end)
        if key in wanted:
            found[key] = extent
    return found


def picture_edges(read: Read, extent: Extent, pixel_values: int) -> np.ndarray:
    """int64 [steps + 1]: where each step's picture starts, and the last one stops, counted from the extent's start.

    A picture is one string with its header, or else `pixel_values` integers.
    """
    if extent.kind == ListKind.STRINGS:
        stops = [stop for _, _, stop in fields(read, extent.start, extent.stop)]
    elif extent.kind == ListKind.INTEGERS and pixel_values:
        stops, seen = [], 0
        for offset in range(extent.start, extent.stop, _SCANNED_BYTES):
            ends = varint_stops(read(offset, min(_SCANNED_BYTES, extent.stop - offset)))
            stops += (ends[(-seen - 1) % pixel_values :: pixel_values] + offset).tolist()
            seen += len(ends)
            if len(stops) > MOST_FIELDS:
                raise Malformed(f"a list is past the limit of {MOST_FIELDS:,} entries")
        if seen % pixel_values:
            raise Malformed("the last picture is not whole")
    else:
        raise Malformed("there are no pictures")
    return np.array([extent.start, *stops], np.int64) - extent.start


def _masked(crc: int) -> bytes:
    """A CRC-32C as it is stored."""
    return (((crc >> 15 | crc << 17) + _CHECKSUM_MASK) & 0xFFFFFFFF).to_bytes(4, "little")


def _extent(read: Read, start: int, stop: int) -> Extent:
    kind, start, stop = _only_field(read, start, stop)
    if kind not in (ListKind.STRINGS, ListKind.FLOATS, ListKind.INTEGERS):
        raise Malformed("a list is of no known kind")
    if kind != ListKind.STRINGS and start < stop:
        _, start, stop = _only_field(read, start, stop)
    return Extent(kind, start, stop)


def _only_field(read: Read, start: int, stop: int) -> tuple[int, int, int]:
    field = next(fields(read, start, stop), None)
    if field is None or field[2] != stop:
        raise Malformed("it is not a tf.train.Example as TensorFlow Datasets writes one")
    return field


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
