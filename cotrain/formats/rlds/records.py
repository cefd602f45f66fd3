"""Find the records of a TFRecord file, and the values of each key in a record. A record is a `tf.train.Example`."""

from collections.abc import Container, Iterator
from enum import IntEnum
from itertools import islice
from typing import NamedTuple

import google_crc32c
import numpy as np

from cotrain.formats.rlds.protobuf import MOST_FIELDS, Malformed, Read, fields, varint_stops

LONGEST_RECORD = 2**32 - 1  # bytes; protobuf itself stops at half of that
HEADER_BYTES, FOOTER_BYTES = 12, 4
_LONGEST_KEY = 4096
_SCANNED_BYTES = 1 << 20  # at a time
_CHECKSUM_MASK = 0xA282EAD8


class Kind(IntEnum):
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
        key, extent = b"", Extent(Kind.STRINGS, start, start)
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
    if extent.kind == Kind.STRINGS:
        stops = [stop for _, _, stop in fields(read, extent.start, extent.stop)]
    elif extent.kind == Kind.INTEGERS and pixel_values:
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
    if kind not in (Kind.STRINGS, Kind.FLOATS, Kind.INTEGERS):
        raise Malformed("a list is of no known kind")
    if kind != Kind.STRINGS and start < stop:
        _, start, stop = _only_field(read, start, stop)
    return Extent(kind, start, stop)


def _only_field(read: Read, start: int, stop: int) -> tuple[int, int, int]:
    field = next(fields(read, start, stop), None)
    if field is None or field[2] != stop:
        raise Malformed("it is not a tf.train.Example as TensorFlow Datasets writes one")
    return field
