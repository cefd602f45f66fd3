"""What the files behind a dataset's tables were at set-up, in eight bytes each."""

import hashlib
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

    @classmethod
    def of(cls, storage: Storage, names: Iterable[str]) -> Self:
        joined = bytearray()
        for name in names:
            joined += stamp(name, File(storage, name).identity())  # `storage.file` would double the cost
        return cls(np.sort(np.frombuffer(joined, np.uint64)))

    def __contains__(self, one: bytes) -> bool:
        value = np.frombuffer(one, np.uint64)[0]
        index = self.values.searchsorted(value)
        return bool(index < len(self.values) and self.values[index] == value)
