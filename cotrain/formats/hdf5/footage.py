"""Pictures inside an HDF5 file: raw pixels, or one encoded picture a row."""

import math
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from cotrain.errors import DataFault
from cotrain.formats.hdf5.sandbox import OpenFile, with_file
from cotrain.storage.base import RESTORE, Missing
from cotrain.storage.prefetch import fetch_ranges
from cotrain.video.container import check_frame_size
from cotrain.video.frames import Clip, EpisodeRows, Footage, Frames, allocate_frames
from cotrain.video.images import decode_jpegs, decode_pictures

_JPEG, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
SIGNATURES = (_JPEG, b"\x89PNG", b"RIFF")
_READ_BYTES = 64 << 20
_HEADER_BYTES = 128  # in which a marker is looked for
_LONGER = "the camera has more frames than the episode has rows; its extra frames are ignored"
_ONE_SHORT = "the camera is one frame short; the frame before stands in, with frame_mask false"


def holds_pixels(shape: tuple[int, ...], kind: str) -> bool:
    """Whether an array is uint8 [T, H, W, 3 or 4] or [T, 3, H, W]."""
    return kind == "uint8" and len(shape) == 4 and min(shape[1:]) > 1 and (shape[3] in (3, 4) or shape[1] == 3)


def holds_entries(shape: tuple[int, ...], kind: str) -> bool:
    """Whether each row of an array is a string of bytes."""
    return (kind, len(shape)) in (("uint8", 2), ("bytes", 1), ("ragged", 1))


@dataclass(frozen=True)
class Pictures(Footage):
    array: str  # its path in the file
    raw_is_bgr: bool = False
    encoded_is_bgr: bool = False  # as an ordinary decoder shows it
    opencv_colours: str | None = None  # the path of an array that overrules that
    rgb_marker: bytes = b""  # which overrules both
    raw_sizes: tuple[tuple[int, int], ...] = ()  # heights and widths, of entries that are bare pixels
    spare_rows: int = 0  # that the file has beyond the episode's

    @property
    def place(self) -> tuple[object, ...]:
        return self.array, self.raw_is_bgr, self.encoded_is_bgr, self.opencv_colours, self.rgb_marker

    def read(self, rows: np.ndarray, episode: EpisodeRows) -> Frames:
        return with_file(self.file, partial(self._frames, rows, episode.length))

    def fetch(self, rows: np.ndarray, episode: EpisodeRows) -> None:
        fetch_ranges(self.file, with_file(self.file, partial(self._left_to_fetch, rows.tolist())))

    def _left_to_fetch(self, rows: list[int], opened: OpenFile) -> list[tuple[int, int]]:
        """Rows that only the library can find are read now."""
        shape, _, row_bytes, chunk_rows, offsets = opened.ask("locate", self.array, rows)
        if offsets is None:
            if tiling := opened.ask("tiles", self.array, rows):
                return [(tile.offset, tile.offset + tile.size) for tile in map(Tile._make, tiling[1])]
            deque(self._through_library(opened, [row for row in rows if row < shape[0]], chunk_rows, row_bytes), 0)
        return [(offset, offset + row_bytes) for offset in offsets or ()]

    def _frames(self, rows: np.ndarray, length: int, opened: OpenFile) -> Frames:
        # A last row that is missing shows the one before.
        wanted = np.union1d(rows, [length - 2] if rows[-1] == length - 1 > 0 else rows[:1]).tolist()
        if not opened.ask("has", self.array):
            raise Missing(f"there is no array {self.array!r}.", RESTORE, file=self.file)
        shape, kind, row_bytes, chunk_rows, offsets = opened.ask("locate", self.array, wanted)
        if not (holds_pixels(shape, kind) or holds_entries(shape, kind)):
            raise self._fault(f"has the shape {list(shape)}, and holds no uint8 or encoded pictures")
        if (count := shape[0]) < max(1, length - 1):
            raise self._fault(f"has {count} frames for the episode's {length} rows")
        stored, order = np.unique(np.minimum(rows, count - 1), return_inverse=True)
        contents: Iterator[bytes]
        if offsets is not None:
            starts = dict(zip(wanted, offsets, strict=False))
            contents = (self._direct(opened, starts[row], row_bytes) for row in stored.tolist())
        elif tiling := opened.ask("tiles", self.array, stored.tolist()):
            contents = self._from_tiles(opened, stored, shape[1:], *tiling)
        else:
            contents = self._through_library(opened, stored.tolist(), chunk_rows, row_bytes)
        if len(shape) == 4:
            pictures = (_channels_last(np.frombuffer(content, np.uint8).reshape(shape[1:])) for content in contents)
            clip = self._clip(((picture, self.raw_is_bgr) for picture in pictures), len(stored))
        else:
            clip = self._from_entries(stored.tolist(), contents, self._encoded_is_bgr(opened))
        adjustment = _ONE_SHORT if count < length else _LONGER if count > length + self.spare_rows else None
        return Frames(clip.take(order), rows < count, adjustment)

    def _direct(self, opened: OpenFile, offset: int, size: int) -> bytes:
        if len(content := opened.read(offset, size)) < size:
            raise self._fault("goes on past the end of the file")
        return content

    def _from_tiles(
        self, opened: OpenFile, rows: np.ndarray, shape: tuple[int, ...], tile: tuple[int, ...], listed: list[tuple]
    ) -> Iterator[bytes]:
        tiles = sorted(map(Tile._make, listed))
        for first, layer in groupby(tiles, lambda one: one.corner[0]):
            within = rows[(first <= rows) & (rows < first + tile[0])]
            block = allocate_frames(self.file, len(within), math.prod(shape))
            try:
                paste_tiles(block.reshape(-1, *shape), within, tile, layer, partial(self._direct, opened))
            except zlib.error as error:
                raise self._fault(f"has a damaged chunk at row {first} ({error})") from None
            yield from map(np.ndarray.tobytes, block)

    def _through_library(self, opened: OpenFile, rows: list[int], chunk_rows: int, row_bytes: int) -> Iterator[bytes]:
        most = max(1, _READ_BYTES // max(1, row_bytes))
        for _, together in groupby(rows, lambda row: (row // chunk_rows, row % chunk_rows // most)):
            yield from opened.ask("row_bytes", self.array, list(together))

    def _encoded_is_bgr(self, opened: OpenFile) -> bool:
        if not self.opencv_colours:
            return self.encoded_is_bgr
        order = opened.ask("values", self.opencv_colours)
        if not isinstance(order, str) or order.lower() not in ("rgb", "bgr"):
            cause = f"{self.opencv_colours!r} says neither rgb nor bgr, so the colours are not known."
            raise DataFault(cause, "Set `options: {opencv_colours: null, encoded_colours: ...}`.", file=self.file)
        return order.lower() == "rgb"  # OpenCV takes what it is given for BGR

    def _from_entries(self, rows: list[int], contents: Iterable[bytes], is_bgr: bool) -> Clip:
        names = (f"{self.file}, {self.array}, row {row}" for row in rows)
        entries = list(zip(names, map(self._without_padding, rows, contents), strict=True))
        swaps = [is_bgr and not (self.rgb_marker and self.rgb_marker in one[:_HEADER_BYTES]) for _, one in entries]
        if len(set(swaps)) == 1 and (clip := decode_jpegs(self.file, entries)):
            return _with_red_and_blue_swapped(clip) if swaps[0] else clip
        return self._clip((self._picture(*entry, swap) for entry, swap in zip(entries, swaps, strict=True)), len(rows))

    def _without_padding(self, row: int, content: bytes) -> bytes:
        if self._raw_size(content) or not content.startswith(_JPEG):
            return content
        if (end := content.rfind(_JPEG_END)) < 0:  # its padding would be decoded as picture
            raise self._fault(f"has a JPEG that is cut short in row {row}")
        return content[: end + len(_JPEG_END)]

    def _raw_size(self, content: bytes) -> tuple[int, int] | None:
        return next((size for size in self.raw_sizes if len(content) == size[0] * size[1] * 3), None)

    def _picture(self, where: str, content: bytes, is_bgr: bool) -> tuple[np.ndarray, bool]:
        """uint8 [H, W, 3], and whether it has blue first."""
        if size := self._raw_size(content):
            return np.frombuffer(content, np.uint8).reshape(*size, 3), self.raw_is_bgr
        clip = decode_pictures(self.file, [(where, content)], 1)
        return clip.pixels.reshape(clip.height, clip.width, 3), is_bgr

    def _clip(self, pictures: Iterable[tuple[np.ndarray, bool]], count: int) -> Clip:
        frames = None
        for index, (picture, is_bgr) in enumerate(pictures):
            if frames is None:
                check_frame_size(self.file, *picture.shape[:2])
                frames = allocate_frames(self.file, count, picture.size).reshape(count, *picture.shape)
            if picture.shape != frames.shape[1:]:
                raise self._fault("has pictures of several sizes")
            frames[index] = picture
            if is_bgr:  # a plane at a time is several times faster than reversing the last axis
                frames[index, ..., 0], frames[index, ..., 2] = picture[..., 2], picture[..., 0]
        assert frames is not None
        return Clip.from_rgb(frames)

    def _fault(self, cause: str) -> DataFault:
        return DataFault(f"{self.array!r} {cause}.", RESTORE, file=self.file)


def _channels_last(picture: np.ndarray) -> np.ndarray:
    return picture[..., :3] if picture.shape[2] in (3, 4) else picture.transpose(1, 2, 0)


def _with_red_and_blue_swapped(clip: Clip) -> Clip:
    """Of a 4:2:0 clip, in place. Exchanging U and V is exact only with the weights of red and blue exchanged too."""
    assert clip.yuv
    for chroma in clip.pixels[:, clip.height * clip.width :]:
        chroma[:] = np.roll(chroma, len(chroma) // 2)
    return replace(clip, yuv=replace(clip.yuv, red_weight=clip.yuv.blue_weight, blue_weight=clip.yuv.red_weight))


class Tile(NamedTuple):
    """One chunk."""

    corner: tuple[int, ...]  # in the array
    offset: int  # in the file
    size: int
    is_deflated: bool


def paste_tiles(
    target: np.ndarray,
    rows: np.ndarray,
    shape: tuple[int, ...],
    tiles: Iterable[Tile],
    read: Callable[[int, int], bytes],
) -> None:
    """Fill uint8 [len(rows), ...] with `rows`, which all lie in each tile. Bad bytes are a `zlib.error`."""
    for tile in tiles:
        content, size = read(tile.offset, tile.size), math.prod(shape)
        if tile.is_deflated:
            content = (inflater := zlib.decompressobj()).decompress(content, size + 1)
        if len(content) != size or (tile.is_deflated and not inflater.eof):
            raise zlib.error(f"it is not {size} bytes")
        area = target[:, *(slice(start, start + side) for start, side in zip(tile.corner[1:], shape[1:], strict=True))]
        # Those at the array's edges are stored whole.
        area[:] = np.frombuffer(content, np.uint8).reshape(shape)[rows - tile.corner[0], *map(slice, area.shape[1:])]
