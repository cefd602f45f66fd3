"""The checksum of a whole record, compiled, as there may be terabytes of them."""

import numpy as np

from cotrain.compiling import compiled
from cotrain.formats.rlds.protobuf import Malformed, Read
from cotrain.formats.rlds.records import FOOTER_BYTES, crc_of_byte, masked

_AT_ONCE = 8 << 20  # bytes
_TABLE = np.array([crc_of_byte(byte) for byte in range(256)], np.int64)


def verify(read: Read, start: int, stop: int) -> None:
    crc = 0xFFFFFFFF
    for offset in range(start, stop, _AT_ONCE):
        crc = _continued(crc, np.frombuffer(read(offset, min(_AT_ONCE, stop - offset)), np.uint8), _TABLE)
    if masked(crc) != read(stop, FOOTER_BYTES):
        raise Malformed("its checksum is wrong")


@compiled()
def _continued(crc: int, content: np.ndarray, table: np.ndarray) -> int:
    for byte in content:
        crc = table[(crc ^ byte) & 0xFF] ^ crc >> 8
    return crc
