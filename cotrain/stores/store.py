"""A store's entries, read by key."""

import io
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, Self

from cotrain.errors import CotrainError, DataFault
from cotrain.lazy import cached_property
from cotrain.storage.addresses import storage_at
from cotrain.storage.file import Storage
from cotrain.storage.folder import Folder
from cotrain.stores.index import Index, damaged
from cotrain.stores.manifest import MANIFEST, Kind, Manifest, read_manifest
from cotrain.stores.shards import DAMAGE, Layout, Tensors, extents, read_entry, read_layout

_READS_AT_ONCE = 16


class Store:
    def __init__(self, storage: Storage, manifest: Manifest) -> None:
        self.storage, self.manifest = storage, manifest
        self._layouts: dict[str, Layout] = {}
        self._readers: dict[int, ThreadPoolExecutor] = {}  # by process, as a fork has none of its parent's threads

    @classmethod
    def open(cls, address: str, kind: Kind, retry_seconds: float) -> Self:
        storage = storage_at(address, retry_seconds)
        if (manifest := read_manifest(storage, kind)) is None:
            raise CotrainError(
                f"there is no store of {kind} here.",
                f"Make it with `cotrain precompute {kind} RECIPE --encoder NAME -o {storage.location}`.",
                file=storage.location,
            )
        return cls(storage.opened(MANIFEST), manifest)

    @cached_property
    def index(self) -> Index:
        return Index.read(self.storage)

    def read(self, key: int) -> Tensors | None:
        """None if it has no such entry."""
        if (found := self.index.find(key)) is None:
            return None
        shard, entry = found

        def read(content: io.RawIOBase) -> Tensors:
            layout = self._layouts.get(shard) or read_layout(content)
            tensors, self._layouts[shard] = read_entry(content, layout, entry), layout
            return tensors

        try:
            return self.storage.file(shard).read_with(read, *DAMAGE)
        except DataFault as fault:
            raise damaged(self.storage.file(shard), fault) from None

    def read_later(self, key: int) -> Callable[[], Tensors | None]:
        """Begins now, so that the training loop does not wait for a bucket or a disk."""
        found = self.index.find(key)  # here, or every thread might read the index
        if isinstance(self.storage, Folder):  # the kernel can do it, and a thread would cost more than the reading
            if found and found[0] in self._layouts:
                self.storage.read_ahead(found[0], extents(self._layouts[found[0]], found[1]))
            return cache(partial(self.read, key))
        process = os.getpid()
        if process not in self._readers:
            self._readers[process] = ThreadPoolExecutor(_READS_AT_ONCE, "cotrain-store")
        future = self._readers[process].submit(self.read, key)
        return lambda: future.result() if os.getpid() == process else self.read(key)

    def lacking(self, what: str) -> CotrainError:
        """For entries that are not there, but can be added."""
        return CotrainError(
            f"the store is stale: {what}",
            f"Run `cotrain precompute {self.manifest.kind} RECIPE -o {self.storage.location}`, which adds only what "
            "is new.",
            file=self.storage.location,
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_readers": {}}
