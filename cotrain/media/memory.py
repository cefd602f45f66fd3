"""Memory for decoded frames. A lack of it is a `MemoryError`, and never the file's fault."""

import contextlib
import mmap
import weakref
from collections import deque

import numpy as np

from cotrain import limits
from cotrain.errors import CotrainError
from cotrain.storage.file import File

_DECODER_BYTES_A_PIXEL = 32  # a few frames and their tables
_DECODER_BYTES = 8 * limits.MIB
_SPARE_BYTES = 16 * limits.MIB

# The last few blocks that were let go. The system would clear each page of a new one, at a tenth of a window's cost.
_spares: deque[mmap.mmap] = deque(maxlen=8)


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
