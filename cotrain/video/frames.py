"""Where an episode's frames are, and decoded frames: their memory, their colours, and which way up they are."""

import contextlib
import mmap
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, TypeVar

import numpy as np

from cotrain import limits
from cotrain.cached_property import cached_property
from cotrain.errors import CotrainError, DataFault
from cotrain.storage.base import File

_DECODER_BYTES_A_PIXEL = 32  # a few frames and their tables
_DECODER_BYTES = 8 * limits.MIB
_SPARE_BYTES = 16 * limits.MIB

# The last few blocks that were let go. The system would clear each page of a new one, at a tenth of a window's cost.
_spares: deque[mmap.mmap] = deque(maxlen=8)

YUV_BITS = 13

Result = TypeVar("Result")


def allocate_frames(file: File, count: int, frame_bytes: int) -> np.ndarray:
    """uint8 [count, frame_bytes], not cleared."""
    size = count * frame_bytes
    if size > limits.CLIP_BYTES:
        raise CotrainError(
            f"{count} frames of this size are past the limit of {limits.CLIP_BYTES >> 30} GiB for one read.",
            "Scale the videos down, or use a shorter window.",
            file=file,
        )
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.empty((count, frame_bytes), np.uint8)
    is_small = size <= _SPARE_BYTES
    memory = (is_small and _spare(size)) or _mapped(size)
    pixels = np.frombuffer(memory, np.uint8, size)  # the base of every view that is taken of it
    if is_small:
        weakref.finalize(pixels, _spares.append, memory).atexit = False
    return pixels.reshape(count, frame_bytes)


def check_memory(frame_pixels: int) -> None:
    """Call this before blaming a file: decoders report some failed allocations as invalid data, or lose a frame."""
    np.empty(_DECODER_BYTES + _DECODER_BYTES_A_PIXEL * frame_pixels, np.uint8)  # never touched


def _spare(size: int) -> mmap.mmap | None:
    """Cut or grown to this very size."""
    with contextlib.suppress(IndexError, BufferError, OSError):  # none, still being let go, or no room to grow
        (memory := _spares.pop()).resize(size)
        return memory
    return None


def _mapped(size: int) -> mmap.mmap:
    """Straight from the system: malloc would keep the gaps between clips of different sizes, a third as much again."""
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        _spares.clear()
        raise MemoryError(f"no {size:,} bytes for decoded frames ({error.strerror})") from error
    with contextlib.suppress(OSError):  # a kernel without huge pages is only slower
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


@dataclass(frozen=True)
class Orientation:
    """The arguments of `Clip.oriented`: flip, then turn clockwise. False if there is nothing to do."""

    quarter_turns: int = 0
    flip_axes: tuple[int, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.quarter_turns or self.flip_axes)


EXIF_ORIENTATIONS: dict[object, Orientation] = {
    2: Orientation(0, (1,)),
    3: Orientation(2),
    4: Orientation(2, (1,)),
    5: Orientation(3, (1,)),
    6: Orientation(1),
    7: Orientation(1, (1,)),
    8: Orientation(3),
}


@dataclass(frozen=True)
class YuvMatrix:
    """How a video's luma and chroma become RGB."""

    red_weight: float  # Kr
    blue_weight: float  # Kb
    full_range: bool

    @cached_property
    def fixed_point(self) -> np.ndarray:
        """int32 [6]: black level, then the gains of Y, V in red, U in green, V in green and U in blue.

        Rounded as FFmpeg's converter rounds them, so frames kept as YUV give the pixels that PyAV gives as RGB.
        """
        red, blue = self.red_weight, self.blue_weight
        green = 1 - red - blue
        black, luma, chroma = (0, 1.0, 2.0) if self.full_range else (16, 255 / 219, 2 * 255 / 224)
        gains = [1 - red, -blue * (1 - blue) / green, -red * (1 - red) / green, 1 - blue]
        scaled = [round(gain * (1 << YUV_BITS)) for gain in (luma, *(chroma * gain for gain in gains))]
        return np.array([black, *scaled], np.int32)


@dataclass(frozen=True)
class Clip:
    """Stored frames and the order to show them in, so that a window needs no copy of cached frames."""

    pixels: np.ndarray  # uint8 [stored, bytes]: packed RGB, or the Y, U and V planes of 4:2:0 when `yuv` is set
    height: int
    width: int
    order: np.ndarray  # int64 [T]: rows of `pixels`
    yuv: YuvMatrix | None = None

    def __post_init__(self) -> None:
        """The kernel checks no bounds."""
        if self.yuv and (self.height % 2 or self.width % 2):
            raise ValueError(f"4:2:0 needs even sides, not {self.height}×{self.width}")
        size = self.height * self.width * 3 // (2 if self.yuv else 1)
        if self.pixels.dtype != np.uint8 or self.pixels.shape[1:] != (size,) or not size:
            raise ValueError(f"expected uint8 [stored, {size}], not {self.pixels.dtype} {list(self.pixels.shape)}")
        if len(self.order) and not 0 <= self.order.min() <= self.order.max() < len(self.pixels):
            raise ValueError(f"`order` must be rows of the {len(self.pixels)} stored frames")

    @classmethod
    def from_rgb(cls, frames: np.ndarray) -> Self:
        """Wrap uint8 [T, H, W, 3]."""
        count, height, width, _ = frames.shape
        return cls(np.ascontiguousarray(frames).reshape(count, -1), height, width, np.arange(count))

    def __len__(self) -> int:
        return len(self.order)

    def take(self, indices: np.ndarray) -> Self:
        """These frames of the clip, without copying pixels."""
        return replace(self, order=self.order[indices])

    def oriented(self, *, quarter_turns: int, flip_axes: tuple[int, ...]) -> Self:
        """Flipped along the given axes (0 is top to bottom), then turned clockwise."""
        if not quarter_turns and not flip_axes:
            return self
        axes = tuple(axis + 1 for axis in flip_axes)
        planes = [np.rot90(np.flip(plane, axes), -quarter_turns, (1, 2)) for plane in self._planes()]
        pixels = np.concatenate([plane.reshape(len(self), -1) for plane in planes], axis=1)
        height, width = planes[0].shape[1:3]
        return type(self)(pixels, height, width, np.arange(len(self)), self.yuv)

    def _planes(self) -> list[np.ndarray]:
        shown = self.pixels[self.order]
        if self.yuv is None:
            return [shown.reshape(-1, self.height, self.width, 3)]
        area = self.height * self.width
        luma, *chroma = np.split(shown, [area, area + area // 4], axis=1)
        half = (-1, self.height // 2, self.width // 2)
        return [luma.reshape(-1, self.height, self.width), *(plane.reshape(half) for plane in chroma)]


@dataclass(frozen=True)
class Frames:
    """One camera's pictures for the rows asked for."""

    clip: Clip
    real: np.ndarray  # bool [rows]: false where the frame is missing and the one before stands in
    adjustment: str | None = None  # what had to be tolerated, worded alike for every file that needs it
    upright: Orientation = field(default_factory=Orientation)  # what the file asks for; `clip` is as stored

    def take(self, indices: np.ndarray) -> Self:
        return replace(self, clip=self.clip.take(indices), real=self.real[indices])


class EpisodeRows(NamedTuple):
    """What the index knows of the rows that the frames belong to."""

    length: int
    fps: float
    first_row: int  # in the table's file
    trusts_video_times: bool = False  # where a shared video's frames do not add up to its episodes' rows


@dataclass(frozen=True)
class Footage(ABC):
    """One camera's frames for one episode. Its methods raise `DataFault` for a bad file."""

    file: File

    @abstractmethod
    def read(self, rows: np.ndarray, episode: EpisodeRows) -> Frames:
        """`rows` is int64, strictly rising."""

    def fetch(self, rows: np.ndarray, episode: EpisodeRows) -> None:
        """Read the bytes of a remote file that `read` will, so that they are cached. It need decode nothing."""
        self.read(rows, episode)

    @property
    def place(self) -> tuple[object, ...] | None:
        """Numbers or texts that say which of the file's pictures these are. A change makes stored latents stale.

        With None, the episode's number stands in.
        """
        return None

    def bounds(self, first: int, last: int, episode: EpisodeRows) -> str:
        """Where in the file the frames of these two rows are, for people."""
        return f"rows {first} to {last}"

    def examine(self, episode: EpisodeRows) -> str | None:
        """Check cheaply that the frames are there to the episode's end. Returns any `Frames.adjustment`."""
        return self.read(np.array([episode.length - 1]), episode).adjustment


class Track(NamedTuple):
    """Footage, with all that it takes to read it."""

    footage: Footage
    episode: EpisodeRows

    def read(self, rows: np.ndarray) -> Frames:
        """`rows` is int64, and may repeat."""
        distinct, indices = np.unique(rows, return_inverse=True)
        return self._twice(lambda: self.footage.read(distinct, self.episode)).take(indices)

    def fetch(self, rows: np.ndarray) -> None:
        self.footage.fetch(np.unique(rows), self.episode)

    def examine(self) -> str | None:
        return self._twice(lambda: self.footage.examine(self.episode))

    def _twice(self, read: Callable[[], Result]) -> Result:
        """A decoder may report a failed allocation as invalid data. Bad bytes are bad twice, and a shortage passes."""
        try:
            return self.footage.file.reading(read)
        except DataFault:
            pass  # leaving the handler frees the first try's frames
        return self.footage.file.reading(read)
