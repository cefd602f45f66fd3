"""Turn a key's stored bytes into numbers, text or pixels."""

import io
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from PIL import Image

from cotrain.formats.rlds.records import MOST_FIELDS, Extent, ListKind, Malformed, strings, varints

MOST_VALUES = 2**27  # of one column in one read, which is 1 GiB as float64
TEXT = "string"
_LARGE_BYTES = 256 << 10


@dataclass(frozen=True)
class Feature:
    """One leaf of the tree that describes an episode."""

    path: tuple[str, ...]  # a name may itself hold a slash
    dtype: str  # numpy's name, or `TEXT`
    shape: tuple[int, ...] = ()  # of one value, with -1 where it varies
    encoding: str = "none"  # none, bytes, zlib or image
    sequences: tuple[int, ...] = ()  # the lengths of the sequences round it, those of the steps apart; -1 if they vary

    @property
    def name(self) -> str:
        """What a recipe calls it."""
        return ".".join(self.path[self.is_per_step :])

    @property
    def is_per_step(self) -> bool:
        return self.path[0] == "steps" and len(self.path) > 1

    @property
    def size(self) -> int | None:
        """How many numbers or texts a step has; None if that varies."""
        sides = (*self.sequences, *self.shape)
        return None if -1 in sides else math.prod(sides)

    @property
    def keys(self) -> tuple[str, ...]:
        """Its values' key in a record, and then those of its sequences' lengths, from the outermost."""
        key = "/".join(self.path)
        if self.encoding in ("bytes", "zlib") and self.shape.count(-1) > 1:
            key += "/value"
        if not self.sequences:
            return (key,)
        lengths = (f"{key}/ragged_row_lengths_{depth}" for depth in range(len(self.sequences)))
        return f"{key}/ragged_flat_values", *lengths


class Stored(NamedTuple):
    kind: int
    content: bytes


Record = Mapping[str, Stored]  # by key


def step_count(feature: Feature, record: Record) -> int:
    """By a feature that has one string a step, or a fixed count of numbers. The count itself is stored nowhere."""
    kind, content = record[feature.keys[0]]
    found = len(strings(content)) if kind == ListKind.STRINGS else len(_plain(feature, record))
    count = found // (feature.size or 1) if feature.encoding == "none" else found
    if count > MOST_FIELDS:
        raise Malformed(f"its steps are past the limit of {MOST_FIELDS:,}")
    return count


def numbers(feature: Feature, record: Record, steps: int, width: int, rows: range) -> np.ndarray:
    """float64 [rows, width], of an episode with this many steps. A step with fewer numbers is filled with NaN."""
    if len(rows) * width > MOST_VALUES:
        raise Malformed(f"{feature.name} is past the limit of {MOST_VALUES:,} numbers in one read")
    with np.errstate(invalid="ignore"):  # signalling NaNs
        if feature.encoding == "none" and not feature.sequences:
            values = _plain(feature, record)
            _check_count(feature, len(values), steps * width)
            return values.reshape(steps, width)[rows.start : rows.stop].astype(np.float64)
        found = np.full((len(rows), width), np.nan)
        items = _plain(feature, record) if feature.encoding == "none" else _strings(feature, record)
        edges = _step_edges(feature, record, steps, len(items))
        for row, step in zip(found, rows, strict=True):
            own, filled = items[edges[step] : edges[step + 1]], 0
            for values in [own] if isinstance(own, np.ndarray) else (decoded(feature, one, width) for one in own):
                if (filled := filled + len(values)) > width:
                    raise Malformed(f"{feature.name} has more than its width of {width} numbers at step {step}")
                row[filled - len(values) : filled] = values
            if feature.size is not None:
                _check_count(feature, filled, width)
        return found


def is_large_and_even(feature: Feature, extent: Extent) -> bool:
    """Whether some of its rows can be read by themselves, and that is worth a request."""
    is_even = extent.kind == ListKind.FLOATS and feature.encoding == "none" and not feature.sequences
    return is_even and extent.stop - extent.start > _LARGE_BYTES


def extent_of_rows(feature: Feature, extent: Extent, steps: int, rows: range) -> Extent:
    width = feature.size or 0
    _check_count(feature, (extent.stop - extent.start) // 4, steps * width)
    return Extent(extent.kind, extent.start + 4 * width * rows.start, extent.start + 4 * width * rows.stop)


def texts(feature: Feature, record: Record, steps: int) -> list[str | None]:
    """One for each step: the first, where a step has several."""
    if feature.dtype != TEXT:
        return _spelt(feature, record, steps)
    if not feature.is_per_step:
        return [_own_text(feature, record)] * steps
    items = _strings(feature, record)
    edges = _step_edges(feature, record, steps, len(items))
    read = {item: item.decode(errors="replace") for item in set(items)}
    return [read[items[start]] if start < stop else None for start, stop in pairwise(edges)]


def scalar(feature: Feature, record: Record) -> object:
    """An episode's own text, number or flag; None if it has none."""
    if not record[feature.keys[0]].content:
        return None
    if feature.dtype == TEXT:
        return _own_text(feature, record)
    if feature.encoding != "none":
        return numbers(feature, record, 1, 1, range(1)).item()
    values = _plain(feature, record)
    _check_count(feature, len(values), 1)
    if feature.dtype == "bool":
        return bool(values[0])
    return float(str(values[0])) if values.dtype.kind == "f" else values.item()  # 0.1 as it was written


def decoded(feature: Feature, content: bytes, most: int) -> np.ndarray:
    """The values in one string of an encoded feature, flat and in their own type. More than `most` are refused."""
    if feature.encoding == "image":
        return _pixels(feature, content, most)
    dtype = np.dtype(feature.dtype).newbyteorder("<")
    if feature.encoding == "zlib":
        inflater = zlib.decompressobj()
        try:
            content = inflater.decompress(content, most * dtype.itemsize + 1)
        except zlib.error as error:
            raise Malformed(f"{feature.name} cannot be inflated ({error})") from None
        if not inflater.eof:
            raise Malformed(f"{feature.name} does not end within {most} numbers")
    if len(content) % dtype.itemsize:
        raise Malformed(f"{feature.name} is not whole numbers of the type {feature.dtype}")
    return np.frombuffer(content, dtype)


def _pixels(feature: Feature, content: bytes, most: int) -> np.ndarray:
    """A map of depths or labels. A float32 is kept in the four bytes of an RGBA pixel."""
    try:
        with Image.open(io.BytesIO(content), formats=("PNG", "JPEG")) as image:
            if image.height * image.width > most or (image.mode == "RGBA") != (feature.dtype == "float32"):
                raise Malformed(f"{feature.name} has a picture of another size or type than is declared")
            pixels = np.asarray(image).reshape(-1)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise Malformed(f"{feature.name} has a picture that cannot be decoded ({error})") from None
    return pixels.view("<f4") if feature.dtype == "float32" else pixels


def _own_text(feature: Feature, record: Record) -> str | None:
    items = _strings(feature, record) if record[feature.keys[0]].content else []
    return items[0].decode(errors="replace") if items else None


def _spelt(feature: Feature, record: Record, steps: int) -> list[str | None]:
    """Text as integers that are padded with zeros: the bytes of UTF-8, or else code points."""
    codes = numbers(feature, record, steps, feature.size or 0, range(steps))
    if not ((codes >= 0) & (codes <= 0x10FFFF)).all():
        raise Malformed(f"{feature.name} holds integers that are no characters")
    rows = (row[row != 0] for row in codes.astype("<u4"))
    return [
        row.astype(np.uint8).tobytes().decode(errors="replace")
        if row.max(initial=0) < 256
        else row.tobytes().decode("utf-32-le", errors="replace")
        for row in rows
    ]


def _step_edges(feature: Feature, record: Record, steps: int, items: int) -> list[int]:
    """[steps + 1]: where each step's own begin, among so many plain numbers or strings."""
    edges = np.arange(steps + 1)
    for key in feature.keys[1:]:
        lengths = varints(_content(feature, record[key], ListKind.INTEGERS))
        if len(lengths) != edges[-1] or ((lengths < 0) | (lengths > MOST_VALUES)).any():
            raise Malformed(f"the lengths of {feature.name} do not fit its steps")
        edges = np.append(0, np.cumsum(lengths))[edges]
    each = math.prod(feature.shape) if feature.encoding == "none" else 1
    _check_count(feature, items, int(edges[-1]) * each)
    return list((edges * each).tolist())


def _plain(feature: Feature, record: Record) -> np.ndarray:
    """All steps' numbers, flat. Whatever is declared, a float is stored as float32 and an integer as int64."""
    stored = record[feature.keys[0]]
    if "float" not in feature.dtype:
        values = varints(_content(feature, stored, ListKind.INTEGERS))
        return values.view(np.uint64) if feature.dtype == "uint64" else values
    if len(content := _content(feature, stored, ListKind.FLOATS)) % 4:
        raise Malformed(f"{feature.name} is not whole floats")
    return np.frombuffer(content, "<f4")


def _strings(feature: Feature, record: Record) -> list[bytes]:
    return strings(_content(feature, record[feature.keys[0]], ListKind.STRINGS))


def _content(feature: Feature, stored: Stored, kind: ListKind) -> bytes:
    if stored.kind == ListKind.ABSENT:
        raise Malformed(f"it has no {feature.name}")
    if stored.content and stored.kind != kind:
        raise Malformed(f"{feature.name} is stored as {ListKind(stored.kind).name.lower()}, not as {kind.name.lower()}")
    return stored.content


def _check_count(feature: Feature, found: int, expected: int) -> None:
    if found != expected:
        raise Malformed(f"{feature.name} has {found:,} values where there should be {expected:,}, by features.json")
