"""The files of a remote folder, in about a hundred bytes each."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np

from cotrain.storage.changes import Identity


class Listing:
    """`packed` has a record for each file, sorted by name: the name, the size and the version."""

    def __init__(self, packed: bytes) -> None:
        self.packed = packed
        ends = np.flatnonzero(np.frombuffer(packed, np.uint8) == 0)[2::3] + 1
        self._edges = array("q", np.concatenate([[0], ends]).astype(np.int64).tobytes())  # quicker to index

    @classmethod
    def of(cls, files: Iterable[tuple[str, Identity]]) -> Self:
        records = (f"{name}\0{one.size}\0{one.version}\0" for name, one in files if "\0" not in name)
        return cls(b"".join(sorted(map(_encoded, records))))

    def __len__(self) -> int:
        return len(self._edges) - 1

    def get(self, name: str) -> Identity | None:
        if (record := self._first_starting_with(f"{name}\0")) is None:
            return None
        _, size, version, _ = record.split(b"\0")
        return Identity(int(size), version.decode())

    def has_folder(self, name: str) -> bool:
        return self._first_starting_with(f"{name}/") is not None

    def names(self, prefix: str = "") -> list[str]:
        names = (self._record(index).partition(b"\0")[0] for index in self._starting_with(prefix))
        return [name.decode(errors="surrogatepass") for name in names]

    def items(self, prefix: str = "") -> Iterator[tuple[str, Identity]]:
        for index in self._starting_with(prefix):
            name, size, version, _ = self._record(index).decode(errors="surrogatepass").split("\0")
            yield name, Identity(int(size), version)

    def below(self, prefix: str) -> Self:
        """Those whose names start with it, named without it."""
        cut = len(_encoded(prefix))
        return type(self)(b"".join(self._record(index)[cut:] for index in self._starting_with(prefix)))

    def _starting_with(self, prefix: str) -> range:
        return range(self._place(low := _encoded(prefix)), self._place(low + b"\xff"))

    def _first_starting_with(self, prefix: str) -> bytes | None:
        index = self._place(low := _encoded(prefix))
        return record if index < len(self) and (record := self._record(index)).startswith(low) else None

    def _place(self, record: bytes) -> int:
        return bisect_left(range(len(self)), record, key=self._record)

    def _record(self, index: int) -> bytes:
        return self.packed[self._edges[index] : self._edges[index + 1]]


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
