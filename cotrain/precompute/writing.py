"""Add entries to a store. Every file is written whole, so a kill loses only what was still in memory."""

import time

from cotrain.storage.addresses import write_file
from cotrain.storage.file import Storage
from cotrain.stores.index import Tables, index_file, name_by_content
from cotrain.stores.shards import Tensors, packed

_SHARD_BYTES = 256 << 20
_LEAST_WAIT_S = 1.0
_MOST_LOST = 0.1  # of the time spent so far


class ShardWriter:
    def __init__(self, storage: Storage, unindexed: Tables) -> None:
        self._storage, self._tables = storage, dict(unindexed)
        self._waiting: list[tuple[int, Tensors]] = []
        self._bytes = 0
        self._form: dict[str, object] = {}
        self._began = self._flushed = time.monotonic()

    def add(self, entries: list[tuple[int, Tensors]]) -> None:
        """Those of one batch, which are stored all or none."""
        for _, tensors in filter(lambda entry: entry[1], entries):
            form: dict[str, object] = {name: (tensor.dtype, tensor.shape[1:]) for name, tensor in tensors.items()}
            if form != self._form:  # a shard's rows are all alike
                self.flush()
            self._bytes, self._form = self._bytes + size_of(tensors), form
        self._waiting += entries
        now = time.monotonic()
        if self._bytes >= _SHARD_BYTES or now - self._flushed > max(_LEAST_WAIT_S, _MOST_LOST * (now - self._began)):
            self.flush()

    def close(self) -> None:
        self.flush()
        if self._tables:
            self._write("index", index_file(self._tables))

    def flush(self) -> None:
        if self._waiting:
            content, table = packed(self._waiting)
            self._tables[self._write("shards", content)] = table
        self._waiting, self._bytes, self._flushed = [], 0, time.monotonic()

    def _write(self, folder: str, content: bytes) -> str:
        name = name_by_content(folder, content)
        write_file(self._storage.location, name, content, self._storage.retry_seconds)
        return name


def size_of(tensors: Tensors) -> int:
    """In bytes."""
    return sum(tensor.nbytes for tensor in tensors.values())
