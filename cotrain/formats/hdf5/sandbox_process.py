"""The program that runs h5py, within limits of memory and CPU time. `sandbox` starts it and asks it questions.

It opens no file: it asks its parent for bytes. It imports nothing of cotrain, so that it starts quickly.
"""

import io
import math
import resource
import signal
import sys
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import Any

import h5py
import numpy as np
import psutil

_BLOCK_BYTES, _BLOCKS_KEPT = 1 << 15, 256
_MEMORY_BYTES = 512 << 20
_READ_BYTES = 128 << 20
_HEAD_BYTES = 26  # as far as the colour type of a PNG
_MOST_OBJECTS = 10_000
_MOST_LINKS = 64
_IDLE_S = 120
_COPY_IT_IN = "cotrain reads only what is in the file itself, so copy the data into it."


class Refusal(Exception):
    """Its arguments are a cause and, unless the file is simply damaged, advice."""


class RemoteFile(io.RawIOBase):
    """The library can loop for ever on a damaged file, so the process ends after `cpu_s` without new bytes."""

    def __init__(self, parent: Connection, size: int, cpu_s: float) -> None:
        self._parent, self._size, self._cpu_s, self._offset = parent, size, cpu_s, 0
        self._seen: set[int] = set()
        self._block = lru_cache(_BLOCKS_KEPT)(lambda number: self._fetch(number * _BLOCK_BYTES, _BLOCK_BYTES))

    def renew_time(self) -> None:
        signal.setitimer(signal.ITIMER_PROF, self._cpu_s)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        number, within = divmod(self._offset, _BLOCK_BYTES)
        if within + len(target) <= _BLOCK_BYTES:
            content = self._block(number)[within : within + len(target)]
        else:
            content = self._fetch(self._offset, len(target))
        target[:] = content.ljust(len(target), b"\0")
        self._offset += len(content)
        return len(content)

    def close(self) -> None:
        self._block.cache_clear()

    def _fetch(self, offset: int, count: int) -> bytes:
        if offset < self._size and offset // _BLOCK_BYTES not in self._seen:
            self._seen.add(offset // _BLOCK_BYTES)
            self.renew_time()
        self._parent.send(("read", (offset, count)))
        return self._parent.recv_bytes()


class Questions:
    """What can be asked of an open file. Paths start at its root, and answers are plain data."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file
        self._find = lru_cache(64)(self._follow)
        self._chunks = lru_cache(1)(self._list_chunks)

    def has(self, path: str) -> bool:
        return self._find(path) is not None

    def members(self, group: str) -> list[str]:
        found = self._find(group)
        return [_text(name) for name in found.id] if isinstance(found, h5py.Group) else []

    def attribute_names(self, group: str) -> list[str]:
        return sorted({_text(name) for holder in self._lineage(group) for name in holder.attrs})

    def attributes(self, group: str, names: list[str]) -> dict[str, Any]:
        """The group's own, or else those of the nearest group above it."""
        holders = self._lineage(group) if names else []
        return {name: _plain(holder.attrs[name]) for holder in holders for name in names if name in holder.attrs}

    def links(self, group: str) -> list[str]:
        """The paths of all that is below a group, from that group."""
        if not isinstance(found := self._find(group), h5py.Group):
            raise Refusal(f"there is no group {group!r}.")
        links: dict[str, int] = {}

        def note(name: bytes, link: Any) -> bool | None:
            links[_text(name)] = link.type
            return len(links) > _MOST_OBJECTS or None

        found.id.links.visit(note, info=True)
        if len(links) > _MOST_OBJECTS:
            raise Refusal(
                f"an episode has more than the limit of {_MOST_OBJECTS:,} arrays and groups.",
                "If each episode is a group, say so with `options.episodes`.",
            )
        for name, kind in links.items():
            _check_link(f"{group}/{name}", kind)
        return list(links)

    def arrays(self, group: str) -> dict[str, tuple[tuple[int, ...], str, str, bytes | None]]:
        """By path from the group: the shape, kind and dtype, and the first bytes of what might be a picture."""
        found = {}
        for name in self.links(group):
            if isinstance(array := self._find(f"{group}/{name}"), h5py.Dataset) and array.shape is not None:
                kind, head = _kind(array), None
                if array.size and (kind, array.ndim) in (("uint8", 2), ("bytes", 1), ("ragged", 1)):
                    with suppress(OSError):  # it is reported if the array is ever used
                        head = array[:1][0].tobytes()[:_HEAD_BYTES]
                found[name] = (array.shape, kind, array.dtype.name, head)
        return found

    def shape(self, path: str) -> tuple[int, ...] | None:
        array = self._written(path)
        return None if array is None else array.shape

    def values(self, path: str, rows: slice = slice(None)) -> Any:
        """Numbers as an array, text as a string or a list of them, and None if there is no such array."""
        if (array := self._written(path)) is None:
            return None
        shape = (len(range(*rows.indices(len(array)))), *array.shape[1:]) if array.ndim else ()
        _check_size(path, math.prod(shape) * max(array.dtype.itemsize, 8))
        values = array[rows if array.ndim else ()]
        return np.asarray(values) if _kind(array) in ("uint8", "number") else _plain(values)

    def locate(self, path: str, rows: list[int]) -> tuple[tuple[int, ...], str, int, int, list[int] | None]:
        """The shape and kind, the bytes in a row, the rows stored together, and where those rows that exist begin.

        The last is None unless each row is one plain run of the file's bytes.
        """
        if not isinstance(array := self._find(path), h5py.Dataset) or not array.shape:
            raise Refusal(f"there is no array {path!r}.")
        rows = [row for row in rows if row < array.shape[0]]
        row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
        _check_size(path, row_bytes)
        is_plain = _kind(array) != "ragged" and not _filters(array, path) and not self._file.userblock_size
        if array.chunks is None:
            self._written(path)
            start = array.id.get_offset()
            offsets = [start + row * row_bytes for row in rows] if is_plain and start is not None else None
            return array.shape, _kind(array), row_bytes, 1, offsets
        if not _lists_its_chunks(array):
            self._written(path)
            return array.shape, _kind(array), row_bytes, array.chunks[0], None
        chunks = self._chunks(path)
        step, counts = array.chunks[0], Counter(chunk.chunk_offset[0] for chunk in chunks)
        for row in rows:
            if counts[row - row % step] < _chunk_count(array.shape[1:], array.chunks[1:]):
                raise Refusal(f"row {row} of {path!r} was never written.")
        starts = {chunk.chunk_offset[0]: chunk.byte_offset for chunk in chunks}
        is_plain = is_plain and array.chunks[1:] == array.shape[1:]
        offsets = [starts[row - row % step] + row % step * row_bytes for row in rows] if is_plain else None
        return array.shape, _kind(array), row_bytes, 1 if _kind(array) == "ragged" else step, offsets

    def tiles(self, path: str, rows: list[int]) -> tuple[tuple[int, ...], list[tuple]] | None:
        """A chunk's shape, and each `footage.Tile` with some of these rows; None if only the library can read them."""
        array = self._find(path)
        filters = [number for number in _filters(array, path) if number != h5py.h5z.FILTER_SHUFFLE]  # idle on bytes
        if _kind(array) != "uint8" or not _lists_its_chunks(array) or self._file.userblock_size:
            return None
        if filters not in ([], [h5py.h5z.FILTER_DEFLATE]) or math.prod(array.chunks) > _READ_BYTES:
            return None
        firsts = {row - row % array.chunks[0] for row in rows}
        chunks = [chunk for chunk in self._chunks(path) if chunk.chunk_offset[0] in firsts]
        if any(chunk.filter_mask or chunk.size > 2 * _READ_BYTES for chunk in chunks):
            return None
        return array.chunks, [(one.chunk_offset, one.byte_offset, one.size, bool(filters)) for one in chunks]

    def row_bytes(self, path: str, rows: list[int]) -> list[bytes]:
        """`rows` rise, and are read in one go, so that a chunk which they share is inflated once."""
        block = self._find(path)[rows[0] : rows[-1] + 1]
        within = [row - rows[0] for row in rows]
        return [(block[row] if block.dtype.hasobject else block[row : row + 1]).tobytes() for row in within]

    def _list_chunks(self, path: str) -> list[Any]:
        """A damaged index may list a chunk twice, or one that lies outside the array or between others."""
        array, chunks = self._find(path), list[Any]()
        array.id.chunk_iter(chunks.append)
        corners = np.array([chunk.chunk_offset for chunk in chunks], np.uint64).reshape(len(chunks), array.ndim)
        shape, sides = np.array([array.shape, array.chunks], np.uint64)
        is_placed = (corners < shape).all() and not (corners % sides).any()
        if not is_placed or len({chunk.chunk_offset for chunk in chunks}) < len(chunks):
            raise Refusal(f"the index of the chunks of {path!r} is damaged.")
        return chunks

    def _written(self, path: str) -> h5py.Dataset | None:
        """The library would give zeros for what a recorder that was killed never wrote."""
        if not isinstance(array := self._find(path), h5py.Dataset) or array.shape is None:
            return None
        _filters(array, path)
        if array.chunks:
            is_whole = array.id.get_num_chunks() >= _chunk_count(array.shape, array.chunks)
        else:
            is_whole = array.id.get_storage_size() >= math.prod(array.shape) * array.dtype.itemsize
        if not is_whole:
            raise Refusal(f"{path!r} has the shape {list(array.shape)}, but not all of it was written.")
        return array

    def _lineage(self, group: str) -> list[h5py.Group]:
        parts = group.split("/") if group else []
        found = (self._find("/".join(parts[:depth])) for depth in range(len(parts) + 1))
        return [holder for holder in found if holder is not None]

    def _follow(self, path: str) -> Any:
        """One link at a time, as the library would follow any of them out of the file."""
        found, rest, followed = self._file["/"], path.split("/"), 0
        while rest:
            if (name := rest.pop(0).encode(errors="surrogateescape")) in (b"", b"."):
                continue
            if not isinstance(found, h5py.Group) or not found.id.links.exists(name):
                return None
            _check_link(path, kind := found.id.links.get_info(name).type)
            if kind == h5py.h5l.TYPE_HARD:
                found = found[name]
                continue
            if (followed := followed + 1) > _MOST_LINKS:
                raise Refusal(f"the links at {path!r} go round in a circle.")
            target = found.id.links.get_val(name).decode(errors="surrogateescape")
            found, rest = self._file["/"] if target.startswith("/") else found, target.split("/") + rest
        if isinstance(found, h5py.Dataset):
            creation = found.id.get_create_plist()
            if creation.get_layout() == h5py.h5d.VIRTUAL:
                raise Refusal(f"{path.lstrip('/')!r} is a virtual dataset, made from other files.", _COPY_IT_IN)
            if creation.get_external_count():
                raise Refusal(f"{path.lstrip('/')!r} has external storage, in another file.", _COPY_IT_IN)
        return found


def _check_link(path: str, kind: int) -> None:
    if kind not in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT):
        raise Refusal(f"{path.lstrip('/')!r} is an external link, to another file.", _COPY_IT_IN)


def _check_size(path: str, size: int) -> None:
    if size > _READ_BYTES:
        raise Refusal(
            f"{path!r} is past the limit of {_READ_BYTES >> 20} MiB for one picture or one episode's column.",
            "Scale the pictures down, or split the episode.",
        )


def _filters(array: h5py.Dataset, path: str) -> list[int]:
    creation = array.id.get_create_plist()
    filters = [creation.get_filter(index) for index in range(creation.get_nfilters())]
    for number, _, _, name in filters:
        if not h5py.h5z.filter_avail(number):
            raise Refusal(
                f"{path!r} is compressed with filter {number} ({_text(name)[:40]!r}), which h5py lacks.",
                "Name its plug-in's folder in HDF5_PLUGIN_PATH, or repack the file with gzip.",
            )
    return [number for number, *_ in filters]


def _lists_its_chunks(array: h5py.Dataset) -> bool:
    """Where one axis can grow and it is not the first, the library may give a chunk's corner wrongly."""
    return bool(array.chunks) and (array.maxshape[0] is None or array.maxshape.count(None) != 1)


def _chunk_count(shape: tuple[int, ...], chunk: tuple[int, ...]) -> int:
    return math.prod(-(-side // step) for side, step in zip(shape, chunk, strict=True))


def _kind(array: h5py.Dataset) -> str:
    dtype = array.dtype
    if dtype.kind in "biuf":
        return "uint8" if dtype == np.uint8 else "number"
    if dtype.kind == "S" or (dtype.kind == "V" and not dtype.names and not dtype.subdtype):
        return "bytes"
    element = h5py.check_vlen_dtype(dtype)
    return "ragged" if isinstance(element, np.dtype) and element.itemsize == 1 else "other"


def _text(value: bytes | str) -> str:
    content = value.encode(errors="surrogateescape") if isinstance(value, str) else value
    return content.decode(errors="replace")


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return _text(value) if isinstance(value, bytes | str) else value if isinstance(value, int | float) else None


def _answer_about_one_file(parent: Connection) -> None:
    content = RemoteFile(parent, *parent.recv())
    file = questions = None
    while question := parent.recv():
        content.renew_time()
        try:
            if questions is None:
                questions = Questions(file := h5py.File(content, "r"))
            answer = "done", getattr(questions, question[0])(*question[1:])
        except Refusal as refusal:
            answer = "refused", refusal.args
        except MemoryError:
            answer = "damaged", f"it asks for more than {_MEMORY_BYTES >> 20} MiB of memory"
        except (OSError, RuntimeError, LookupError, ValueError, TypeError, ArithmeticError, SystemError) as error:
            answer = "damaged", str(error).strip("'\"")  # h5py has no class of its own for a bad file
        parent.send(answer)
    if file is not None:
        file.close()
    content.close()
    signal.setitimer(signal.ITIMER_PROF, 0)


def main(parent: Connection) -> None:
    process = psutil.Process()
    at_start = process.memory_info().vms
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # there is a lower limit already, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (at_start + _MEMORY_BYTES,) * 2)
    # The library leaks when it fails, and a sound file must not be blamed for that.
    while process.memory_info().vms < at_start + _MEMORY_BYTES // 4 and parent.poll(_IDLE_S):
        _answer_about_one_file(parent)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
