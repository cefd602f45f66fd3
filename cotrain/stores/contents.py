"""Tell large files apart by their content, without reading all of it."""

import io

import numpy as np

from cotrain.cache import digest
from cotrain.spacing import evenly
from cotrain.storage.file import File

_PIECES, _PIECE_BYTES = 16, 1 << 16


def content_digest(file: File) -> str:
    """Of its size and of a mebibyte spread evenly over it, so a copy has the same."""

    def read(content: io.RawIOBase) -> str:
        size, pieces = content.seek(0, io.SEEK_END), []
        for number in evenly(-(-size // _PIECE_BYTES), _PIECES).tolist():
            content.seek(number * _PIECE_BYTES)
            pieces.append(np.frombuffer(content.read(_PIECE_BYTES) or b"", np.uint8))
        return digest(size, *pieces)

    return file.read_with(read)


def key_of(*parts: object) -> int:
    """An int64 that stands for JSON-like values."""
    return int.from_bytes(bytes.fromhex(digest(*parts))[:8], "little", signed=True)
