"""What the files behind a dataset's tables were at set-up, in eight bytes each."""

import hashlib
import zlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from cotrain.storage.changes import Identity
from cotrain.storage.file import File, Storage


def stamp(name: str, identity: Identity | None) -> bytes:
    """Changes when the file is written, replaced or removed."""
    return hashlib.blake2b(f"{name!a} {identity}".encode(), digest_size=8).digest()


@dataclass(frozen=True)
class Stamps:
    values: np.ndarray  # uint64 [files], sorted
    contents: np.ndarray  # likewise, of `Identity.content_stamp`

    @classmethod
    def of(cls, storage: Storage, names: Iterable[str]) -> Self:
        joined, contents = bytearray(), array("Q")
        for name in names:
            identity = File(storage, name).identity()  # `storage.file` would double the cost
            joined += stamp(name, identity)
            contents.append(_content(name, identity))
        return cls(np.sort(np.frombuffer(joined, np.uint64)), np.sort(np.frombuffer(contents, np.uint64)))

    def __contains__(self, one: bytes) -> bool:
        return _is_among(self.values, np.frombuffer(one, np.uint64)[0])

    def has_content_of(self, file: File) -> bool:
        """Whether at most its permissions or links have changed."""
        return _is_among(self.contents, np.uint64(_content(file.name, file.identity())))


def _content(name: str, identity: Identity | None) -> int:
    return zlib.crc32(name.encode(errors="surrogatepass")) ^ (identity.content_stamp if identity else 0)


def _is_among(rising: np.ndarray, value: np.uint64) -> bool:
    index = rising.searchsorted(value)
    return bool(index < len(rising) and rising[index] == value)
