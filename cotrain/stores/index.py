"""Which shard holds each key. Index files save a look into every shard, and a store is whole without them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Self

import numpy as np
import safetensors.numpy
import xxhash

from cotrain.cache import from_array, to_array
from cotrain.errors import CotrainError, DataFault
from cotrain.parallel import map_ahead
from cotrain.progress import tracked
from cotrain.storage.file import File, Storage
from cotrain.stores.shards import DAMAGE, ENTRY, read_table

log = logging.getLogger(__name__)

SUFFIX = ".safetensors"
_READS_AT_ONCE = 16

Tables = Mapping[str, np.ndarray]  # ENTRY [entries], by the shard's name


@dataclass(frozen=True)
class Index:
    shards: list[str]
    keys: np.ndarray  # int64 [N], rising
    entries: np.ndarray  # ENTRY [N]
    shard_numbers: np.ndarray  # int32 [N]
    unindexed: Tables  # of shards that no index file covers, as a killed run leaves them

    @classmethod
    def read(cls, storage: Storage) -> Self:
        shards = _names(storage, "shards")
        tables: dict[str, np.ndarray] = {}
        for found in map_ahead(partial(_indexed_tables, storage), _names(storage, "index"), _READS_AT_ONCE):
            tables |= found
        rest = [name for name in shards if name not in tables]
        read = map_ahead(partial(_own_table, storage), rest, _READS_AT_ONCE)
        unindexed = dict(zip(rest, tracked(read, f"Listing {storage.location}", len(rest)), strict=True))
        tables |= unindexed
        numbers = np.repeat(np.arange(len(shards), dtype=np.int32), [len(tables[name]) for name in shards])
        entries = np.concatenate([np.zeros(0, ENTRY), *(tables.pop(name) for name in shards)])
        order = np.argsort(entries["key"])
        if (is_bad := entries["rows"] == 0).any():  # such a window may have been mended since
            order = order[~(is_bad & np.isin(entries["key"], entries["key"][~is_bad]))[order]]
        return cls(shards, entries["key"][order], entries[order], numbers[order], unindexed)

    def holds(self, keys: np.ndarray) -> np.ndarray:
        """bool, like `keys`."""
        return self.keys.searchsorted(keys, "right") > self.keys.searchsorted(keys, "left")

    def holds_sound(self, keys: np.ndarray) -> np.ndarray:
        """As `holds`, but false for a window that is stored as bad."""
        return self.holds(keys) & ~np.isin(keys, self.keys[self.entries["rows"] == 0])

    def find(self, key: int) -> tuple[str, np.void] | None:
        at = self.keys.searchsorted(key)
        if at == len(self.keys) or self.keys[at] != key:
            return None
        return self.shards[self.shard_numbers[at]], self.entries[at]


def index_file(tables: Tables) -> bytes:
    joined = np.concatenate(list(tables.values()))
    counts = to_array({name: len(table) for name, table in tables.items()})
    return safetensors.numpy.save({"shards": counts, **{name: joined[name].copy() for name in ENTRY.names or ()}})


def name_by_content(folder: str, content: bytes) -> str:
    """So that no file of a store is ever rewritten, and ranks never write to the same one."""
    return f"{folder}/{xxhash.xxh3_128_hexdigest(content)}{SUFFIX}"


def damaged(file: File, fault: DataFault) -> CotrainError:
    """No `DataFault`, as leaving samples out would hide it."""
    return CotrainError(fault.cause, "Delete it, and run `cotrain precompute` again to make it anew.").about(
        file=str(file)
    )


def _names(storage: Storage, folder: str) -> list[str]:
    return [name for name in storage.names(folder) if name.endswith(SUFFIX) and PurePosixPath(name).name[0] != "."]


def _indexed_tables(storage: Storage, name: str) -> Tables:
    if name_by_content("index", content := storage.file(name).read_bytes()) != name:
        log.warning("%s is damaged, so its shards are looked at one by one. Delete it.", storage.file(name))
        return {}
    columns = safetensors.numpy.load(content)
    counts, joined = from_array(columns.pop("shards")), np.zeros(len(columns["key"]), ENTRY)
    for column, values in columns.items():
        joined[column] = values
    return dict(zip(counts, np.split(joined, np.cumsum(list(counts.values()))[:-1]), strict=True))


def _own_table(storage: Storage, name: str) -> np.ndarray:
    try:
        return storage.file(name).read_with(read_table, *DAMAGE)
    except DataFault as fault:
        raise damaged(storage.file(name), fault) from None
