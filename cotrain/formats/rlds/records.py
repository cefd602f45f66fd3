"""Find the records of a TFRecord file, and the values of each key in a record. A record is a `tf.train.Example`."""

from collections.abc import Container, Iterator
from enum import IntEnum
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from cotrain.formats.rlds.protobuf import MOST_FIELDS, Malformed, Read, fields, varint_stops

LONGEST_RECORD = 2**32 - 1  # bytes; protobuf itself stops at half of that
HEADER_BYTES, FOOTER_BYTES = 12, 4
_LONGEST_KEY = 4096
_SCANNED_BYTES = 1 << 20  # at a time
_CASTAGNOLI, _CHECKSUM_MASK = 0x82F63B78, 0xA282EAD8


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


@cache
def crc_of_byte(byte: int) -> int:
    """An entry of the table of CRC-32C, which is not zlib's CRC."""
    for _ in range(8):
        byte = byte >> 1 ^ _CASTAGNOLI * (byte & 1)
    return byte


def masked(crc: int) -> bytes:
    """The checksum as it is stored, from the register after the last byte."""
    crc ^= 0xFFFFFFFF
    return (((crc >> 15 | crc << 17) + _CHECKSUM_MASK) & 0xFFFFFFFF).to_bytes(4, "little")


def records(read: Read, size: int) -> Iterator[tuple[int, int]]:
    """Where each record's payload starts and stops, in a file of `size` bytes."""
    offset = 0
    while offset < size:
        head = read(offset, HEADER_BYTES)
        if len(head) == HEADER_BYTES and _checksum(head[:8]) != head[8:]:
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


def _checksum(content: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in content:
        crc = crc_of_byte((crc ^ byte) & 0xFF) ^ crc >> 8
    return masked(crc)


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
