"""Replay buffers in Zarr, as Diffusion Policy and UMI write them. This uses only the public protocol of formats."""

import asyncio
import json
import math
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any, TypeVar

import numpy as np

from cotrain import CotrainError
from cotrain.formats import (
    ArrayFootage,
    DataFault,
    File,
    Format,
    Listing,
    NumericColumn,
    Schema,
    Section,
    Settings,
    Storage,
    Table,
)

Result = TypeVar("Result")

_ENDS = "meta/episode_ends"
_METADATA = (".zarray", "zarr.json")  # in Zarr 2 and 3
_PICTURE_CODECS = {f"imagecodecs_{name}" for name in ("jpegxl", "jpeg2k", "jpeg", "png", "webp")}
# By name, since numcodecs also has one that unpickles, and a file could ask for any installed plug-in.
_CODECS = {
    *("blosc", "zstd", "lz4", "zlib", "gzip", "bz2", "lzma", "delta", "shuffle", "fixedscaleoffset", "quantize"),
    *("bytes", "transpose", "crc32c", "sharding_indexed", "vlen-utf8", *_PICTURE_CODECS),
}
_WIDEST = 4096  # numbers in a row of a column
_MOST_CHUNK_BYTES = 2**31
_RESTORE = "Restore it from its source."


@dataclass(frozen=True)
class _Pictures(ArrayFootage):
    fetch_chunks: Callable[[np.ndarray], None]

    def fetch(self, rows: np.ndarray, episode: object) -> None:
        with suppress(ValueError, zipfile.BadZipFile, zlib.error):  # reading meets it again
            self.fetch_chunks(rows)


class ReplayBuffer(Format):
    """Each array in `data` joins all episodes, and `meta/episode_ends` says where they end. A folder, or a zip."""

    marker = f"{_ENDS}/.zarray"
    suffixes = (".zip",)
    options_type = Section

    def __init__(self, storage: Storage, settings: Settings) -> None:
        super().__init__(storage, settings)
        self._arrays: dict[str, Any] = {}
        self._zip: zipfile.ZipFile | None = None
        self._cameras: list[str] = []
        names = self._guarded(lambda: self._archive().namelist()) if settings.file else storage.names()
        marks = [name for name in names if name.endswith(tuple(f"{_ENDS}/{one}" for one in _METADATA))]
        if len(marks) != 1:
            cause = f"it holds {len(marks)} Zarr replay buffers, which are known by their {_ENDS}."
            raise CotrainError(cause, "Unpack it, and give the folder of one dataset.", file=self.location)
        self._root, _, self._metadata = marks[0].rpartition(f"{_ENDS}/")
        data, end = f"{self._root}data/", f"/{self._metadata}"
        found = [name for name in names if name.startswith(data) and name.endswith(end) and name != data + end[1:]]
        self._keys = sorted(name.removeprefix(data).removesuffix(end) for name in found)
        self._edges = np.append(0, self._guarded(lambda: self._array(_ENDS)[:])).astype(np.int64)
        if len(self._edges) < 2 or (np.diff(self._edges) < 0).any():
            raise CotrainError(f"its {_ENDS} is empty, or does not rise.", _RESTORE, file=self.location)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_arrays": {}, "_zip": None}

    @classmethod
    def recognises(cls, storage: Storage) -> bool:
        return any(storage.has(f"{_ENDS}/{name}") for name in _METADATA)

    def episodes(self) -> Listing:
        return Listing(np.arange(len(self._edges) - 1), np.diff(self._edges))

    def schema(self, episodes: np.ndarray) -> Schema:
        arrays = {key: self._guarded(partial(self._array, f"data/{key}")) for key in self._keys}
        arrays = {key: array for key, array in arrays.items() if array is not None}
        if short := [key for key, array in arrays.items() if array.shape[:1] < (self._edges[-1],)]:
            cause = f"{', '.join(short)} have fewer than the {self._edges[-1]} rows of its episodes."
            raise CotrainError(cause, _RESTORE, file=self.location)
        self._cameras = [key for key, array in arrays.items() if _holds_pictures(array.shape)]
        if not self._cameras:
            advice = "Give a buffer that holds them. A `videos` folder beside one is not read."
            raise CotrainError("none of its arrays holds colour pictures.", advice, file=self.location)
        columns = {
            key: NumericColumn(math.prod(array.shape[1:]), shape=array.shape[1:], dtype=array.dtype.name)
            for key, array in arrays.items()
            if key not in self._cameras and array.dtype.kind in "buif" and 0 < math.prod(array.shape[1:]) <= _WIDEST
        }
        texts = [key for key, array in arrays.items() if array.ndim == 1 and array.dtype.kind in "OUT"]
        return replace(Schema.of(fps=self.frame_rate(), cameras=self._cameras, texts=texts), columns=columns)

    def table(self, episode: int, columns: Sequence[str], texts: Sequence[str]) -> Table:
        start, stop = self._edges[episode : episode + 2].tolist()
        read = self._guarded(lambda: {key: self._array(f"data/{key}")[start:stop] for key in (*columns, *texts)})
        numbers = {key: read[key].reshape(stop - start, math.prod(read[key].shape[1:])) for key in columns}
        return Table(stop - start, numbers, {key: read[key].tolist() for key in texts})

    def footage(self, episode: int, camera: str) -> ArrayFootage:
        file = self.storage.file(self.settings.file or f"{self._root}data/{camera}/{self._metadata}")
        place = camera, self._edges.item(episode)
        return _Pictures(file, partial(self._pictures, *place), partial(self._fetch, *place))

    def files(self, episodes: np.ndarray) -> Iterable[str]:
        return [self.settings.file] if self.settings.file else self.storage.names()

    def _fetch(self, camera: str, first: int, rows: np.ndarray) -> None:
        array = self._array(f"data/{camera}")
        size = array.shards or array.chunks
        others = (range(-(-whole // part)) for whole, part in zip(array.shape[1:], size[1:], strict=True))
        for place in product(np.unique((first + rows) // size[0]).tolist(), *others):
            self._content(f"data/{camera}/{array.metadata.encode_chunk_key(place)}")

    def _pictures(self, camera: str, first: int, file: File, rows: np.ndarray) -> np.ndarray:
        pixels = self._guarded(lambda: self._array(f"data/{camera}").oindex[first + rows], file)
        pixels = pixels if pixels.shape[3] == 3 else np.moveaxis(pixels, 1, 3)
        if pixels.dtype == np.uint8:
            return pixels
        low, high = pixels.min(), pixels.max()
        if not 0 <= low <= high <= 255:
            raise DataFault(f"the pixels of {camera} run from {low} to {high}.", "Store them from 0 to 255.", file=file)
        return np.rint(pixels * 255 if pixels.dtype.kind == "f" and high <= 1 else pixels).astype(np.uint8)

    def _guarded(self, read: Callable[[], Result], file: File | None = None) -> Result:
        """What zarr and the codecs raise for bad bytes becomes a `DataFault`."""
        try:
            if file:  # opening it notices a change since set-up
                return file.read_with(lambda _: self._guarded(read))
            return read()
        except CotrainError:
            raise
        except (ValueError, RuntimeError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise DataFault(f"it is cut or corrupt ({error!s:.200}).", _RESTORE, file=self.location) from error

    def _archive(self) -> zipfile.ZipFile:
        if self._zip is None:
            self._zip = zipfile.ZipFile(self.storage.as_file_system().open(self.settings.file, cache_type="none"))
        return self._zip

    def _content(self, key: str) -> bytes | None:
        """None if it is absent, which in Zarr stands for a chunk of one value. No camera films that."""
        name = self._root + key
        try:
            return self._archive().read(name) if self.settings.file else self.storage.as_file_system().cat_file(name)
        except (KeyError, FileNotFoundError):
            if key.startswith((_ENDS, *(f"data/{camera}/" for camera in self._cameras))):
                raise DataFault(f"its chunk {key} is missing.", _RESTORE, file=self.location) from None
            return None

    def _array(self, path: str) -> Any:
        """None for a group."""
        if path not in self._arrays:
            metadata = json.loads(self._content(key := f"{path}/{self._metadata}") or b"")
            codecs = set(_codecs_in(metadata))
            if refused := sorted(codecs - _CODECS):
                cause = f"{path} needs the codec {', '.join(refused)}, which is not known to be safe."
                raise CotrainError(cause, "Write it again with a plain one, such as blosc.", file=self.location)
            if metadata.get("node_type") == "group":
                return None
            array = _opened(path, {key: json.dumps(metadata).encode()}, self._content, codecs & _PICTURE_CODECS)
            if math.prod(array.chunks) * array.dtype.itemsize > _MOST_CHUNK_BYTES:
                raise CotrainError(f"the chunks of {path} are past 2 GiB.", "Write smaller ones.", file=self.location)
            self._arrays[path] = array
        return self._arrays[path]


def _holds_pictures(shape: tuple[int, ...]) -> bool:
    """[rows, H, W, 3] or [rows, 3, H, W]. Smaller ones are numbers, such as a rotation for each joint."""
    return len(shape) == 4 and 3 in (shape[1], shape[3]) and sorted(shape[1:])[1] > 4


def _codecs_in(metadata: Mapping[str, Any]) -> Iterator[str]:
    for key in ("compressor", "filters", "codecs", "index_codecs"):
        given = metadata.get(key) or []
        for codec in given if isinstance(given, list) else [given]:
            if not isinstance(codec, dict):
                yield str(codec)
                continue
            yield from (str(codec[key]).removeprefix("numcodecs.") for key in ("id", "name") if key in codec)
            yield from _codecs_in(codec.get("configuration") or {})


def _opened(path: str, checked: dict[str, bytes], content: Callable[[str], bytes | None], codecs: set[str]) -> Any:
    """zarr sees only the metadata that was `checked`."""
    try:
        import zarr

        for name in codecs:
            _register(name)
    except ImportError as error:
        raise CotrainError(f"Reading Zarr needs {error.name}.", "Install it: pip install 'cotrain[zarr]'.") from None

    class Store(zarr.storage.MemoryStore):
        async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
            is_metadata = key.endswith((*_METADATA, ".zattrs"))
            found = checked.get(key) if is_metadata else await asyncio.to_thread(content, key)
            one = {} if found is None else {key: prototype.buffer.from_bytes(found)}
            return await zarr.storage.MemoryStore(one).get(key, prototype, byte_range)

    is_old = next(iter(checked)).endswith(_METADATA[0])
    return zarr.open_array(Store(read_only=True), path=path, mode="r", zarr_format=2 if is_old else 3)


@cache
def _register(codec: str) -> None:
    from imagecodecs.numcodecs import register_codecs

    register_codecs([codec], verbose=False)
