"""A shard: a safetensors file of entries, any one of which can be read without the others.

Each of its tensors holds the entries' rows end to end. `entries.*` say which rows are whose.
"""

import io
import json
from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
import xxhash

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


class Placement(NamedTuple):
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


Layout = dict[str, Placement]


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


def read_layout(content: io.RawIOBase) -> Layout:
    """The safetensors library reads only whole files, or those on a disk."""
    content.seek(0)
    size = int.from_bytes(content.read(8) or b"", "little")
    header = json.loads(content.read(min(size, 1 << 20)) or b"")
    layout = {
        name: Placement(DTYPES[one["dtype"]], tuple(one["shape"]), 8 + size + one["data_offsets"][0])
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


def read_entry(content: io.RawIOBase, layout: Layout, entry: np.void) -> Tensors:
    _, first, rows, checksum = entry.item()
    raw = {name: _read(content, layout[name].extent(first, rows)) for name in _own(layout)} if rows else {}
    if _checksum(raw.values()) != checksum:
        raise ValueError("an entry has the wrong checksum")
    return {name: layout[name].tensor(values) for name, values in raw.items()}


def extents(layout: Layout, entry: np.void) -> list[range]:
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
