"""A store: what made it, its safetensors shards, and the index that says which holds each key."""

import io
import json
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
import xxhash

from cotrain.artifacts.state import check_version
from cotrain.cache import from_array, to_array
from cotrain.cached_property import cached_property
from cotrain.errors import CotrainError, DataFault
from cotrain.mixture.fingerprint import differences
from cotrain.parallel import map_ahead
from cotrain.progress import tracked
from cotrain.recipe.section import Section
from cotrain.sampling.windows import StoredSet
from cotrain.storage.addresses import storage_at
from cotrain.storage.base import File, Storage
from cotrain.storage.local import Folder
from cotrain.storage.text_files import read_json

MANIFEST = "manifest.json"
StoreKind = Literal["text", "latents", "actions"]
Facts = dict[str, str]  # by name, as `differences` compares them

Tensors = dict[str, torch.Tensor]  # of one entry: equally many rows each, and none for a window whose video is bad

ENTRY = np.dtype([("key", np.int64), ("first", np.int32), ("rows", np.int32), ("checksum", np.int32)])
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
}
DAMAGE = (ValueError, LookupError, TypeError, AttributeError)  # what reading a damaged shard raises
_TABLE = "entries."

log = logging.getLogger(__name__)

SUFFIX = ".safetensors"
_READS_AT_ONCE = 16

Tables = Mapping[str, np.ndarray]  # ENTRY [entries], by the shard's name


class EncoderIdentity(Section):
    name: str  # a hub name, an absolute path, or module:callable
    weights: str | None = None  # a digest of its files, if it has any
    precision: str | None = None
    facts: Facts = {}  # noqa: RUF012 - what an encoder of the user's own says of itself

    def __str__(self) -> str:
        own = [f"{key} {value}" for key, value in sorted(self.facts.items())]
        details = ", ".join(filter(None, [self.weights and f"weights {self.weights[:8]}", self.precision, *own]))
        return f"{self.name} ({details})" if details else self.name

    @property
    def fact(self) -> str:
        """The same wherever its files lie."""
        return self.weights or str(self)


class Manifest(Section):
    format: Literal["cotrain.store"] = "cotrain.store"
    version: Literal[2] = 2
    kind: StoreKind
    encoder: EncoderIdentity
    facts: Facts
    datasets: dict[str, Facts] = {}  # noqa: RUF012 - pydantic copies it
    every: int = 1
    augmentations: int = 0
    late_starts: bool = True  # whether short spans have them
    augmentation_facts: Facts | None = None  # from the first run that stored any

    @property
    def stored_set(self) -> StoredSet:
        return StoredSet(self.every, self.augmentations, self.late_starts)


def read_manifest(storage: Storage, kind: StoreKind) -> Manifest | None:
    if not storage.has(MANIFEST):
        return None
    stored = read_json(file := storage.file(MANIFEST))
    check_version(stored, "cotrain.store", file, newest=2)
    if stored["version"] == 1:
        stored |= {"version": 2, "late_starts": False}
    manifest = Manifest.parse(stored, file)
    if manifest.kind != kind:
        raise CotrainError(
            f"is a store of {manifest.kind}, not of {kind}.", "Give each a folder of its own.", file=storage.location
        )
    return manifest


def refuse_changes(storage: Storage, what: str, stored: Mapping[str, str], current: Mapping[str, str]) -> None:
    if changes := differences(stored, current):
        raise stale(storage, what, changes)


def stale(storage: Storage, what: str, changes: str) -> CotrainError:
    """For a change that spoils every entry."""
    return CotrainError(
        f"the store is stale: it was made with {what} (then -> now):{changes}\n",
        "Undo the change, or run `cotrain precompute` into a new folder.",
        file=storage.location,
    )


class TensorPlace(NamedTuple):
    """Of a tensor in its file."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int  # bytes

    def extent(self, first: int, rows: int) -> range:
        """The bytes of some of its rows."""
        row_bytes = prod(self.shape[1:]) * self.dtype.itemsize
        return range(self.offset + first * row_bytes, self.offset + (first + rows) * row_bytes)

    def tensor(self, raw: bytearray) -> torch.Tensor:
        return torch.frombuffer(raw, dtype=self.dtype).view(-1, *self.shape[1:])


ShardLayout = dict[str, TensorPlace]


def packed(entries: Sequence[tuple[int, Tensors]]) -> tuple[bytes, np.ndarray]:
    """A shard of these keys and tensors, and its ENTRY [entries]."""
    table = np.zeros(len(entries), ENTRY)
    table["key"] = [key for key, _ in entries]
    table["rows"] = [max(map(len, tensors.values()), default=0) for _, tensors in entries]
    table["first"] = table["rows"].cumsum() - table["rows"]
    table["checksum"] = [_checksum(_bytes_of(tensors)) for _, tensors in entries]
    filled = [tensors for _, tensors in entries if tensors]
    joined = {name: torch.cat([tensors[name] for tensors in filled]) for name in (filled[0] if filled else ())}
    columns = {_TABLE + name: torch.from_numpy(table[name].copy()) for name in ENTRY.names or ()}
    return safetensors.torch.save(joined | columns), table


def read_layout(content: io.RawIOBase) -> ShardLayout:
    """The safetensors library reads only whole files, or those on a disk."""
    content.seek(0)
    size = int.from_bytes(content.read(8) or b"", "little")
    header = json.loads(content.read(min(size, 1 << 20)) or b"")
    layout = {
        name: TensorPlace(DTYPES[one["dtype"]], tuple(one["shape"]), 8 + size + one["data_offsets"][0])
        for name, one in header.items()
    }
    end = max(one.offset + prod(one.shape) * one.dtype.itemsize for one in layout.values())
    if end != content.seek(0, io.SEEK_END):
        raise ValueError("its size is not what its header says")
    return layout


def read_table(content: io.RawIOBase) -> np.ndarray:
    """ENTRY [entries]."""
    layout = read_layout(content)
    table = np.zeros(layout[f"{_TABLE}key"].shape, ENTRY)
    for name in ENTRY.names or ():
        table[name] = np.frombuffer(_read(content, layout[_TABLE + name].extent(0, len(table))), ENTRY[name])
    return table


def read_entry(content: io.RawIOBase, layout: ShardLayout, entry: np.void) -> Tensors:
    _, first, rows, checksum = entry.item()
    raw = {name: _read(content, layout[name].extent(first, rows)) for name in _own(layout)} if rows else {}
    if _checksum(raw.values()) != checksum:
        raise ValueError("an entry has the wrong checksum")
    return {name: layout[name].tensor(values) for name, values in raw.items()}


def extents(layout: ShardLayout, entry: np.void) -> list[range]:
    """The bytes that `read_entry` reads."""
    _, first, rows, _ = entry.item()
    return [layout[name].extent(first, rows) for name in _own(layout)] if rows else []


def _own(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith(_TABLE))


def _read(content: io.RawIOBase, extent: range) -> bytearray:
    content.seek(extent.start)
    if len(raw := bytearray(content.read(len(extent)) or b"")) != len(extent):
        raise ValueError("an entry lies outside it")
    return raw


def _bytes_of(tensors: Tensors) -> list[memoryview]:
    return [tensors[name].reshape(-1).view(torch.uint8).numpy().data for name in _own(tensors)]


def _checksum(parts: Iterable[bytearray | memoryview]) -> int:
    hasher = xxhash.xxh3_64()
    for part in parts:
        hasher.update(part)
    return hasher.intdigest() >> 33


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


class Store:
    def __init__(self, storage: Storage, manifest: Manifest) -> None:
        self.storage, self.manifest = storage, manifest
        self._layouts: dict[str, ShardLayout] = {}
        self._readers: dict[int, ThreadPoolExecutor] = {}  # by process, as a fork has none of its parent's threads

    @classmethod
    def open(cls, address: str, kind: StoreKind, retry_seconds: float) -> Self:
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
