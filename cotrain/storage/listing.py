"""The files of a remote folder, in about a hundred bytes each."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import Self

import numpy as np

from cotrain.storage.changes import Identity


class Listing:
    """`packed` has a record for each file, sorted by name: the name, the size and the version."""

    def __init__(self, packed: bytes) -> None:
        self.packed = packed
        ends = np.flatnonzero(np.frombuffer(packed, np.uint8) == 0)[2::3] + 1
        self._edges = np.concatenate([[0], ends])

    @classmethod
    def of(cls, files: Iterable[tuple[str, Identity]]) -> Self:
        records = (f"{name}\0{one.size}\0{one.version}\0" for name, one in files if "\0" not in name)
        return cls(b"".join(sorted(map(_encoded, records))))

    def __len__(self) -> int:
        return len(self._edges) - 1

    def get(self, name: str) -> Identity | None:
        for index in self._starting_with(f"{name}\0")[:1]:
            _, size, version, _ = self._record(index).split(b"\0")
            return Identity(int(size), version.decode())
        return None

    def names(self, prefix: str = "") -> list[str]:
        names = (self._record(index).partition(b"\0")[0] for index in self._starting_with(prefix))
        return [name.decode(errors="surrogatepass") for name in names]

    def _starting_with(self, prefix: str) -> range:
        everything, low = range(len(self)), _encoded(prefix)
        return range(*(bisect_left(everything, bound, key=self._record) for bound in (low, low + b"\xff")))

    def _record(self, index: int) -> bytes:
        return self.packed[self._edges[index] : self._edges[index + 1]]


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
