"""Memory for decoded frames. A lack of it is a `MemoryError`, and never the file's fault."""

import contextlib
import mmap

import numpy as np
from av.video.codeccontext import VideoCodecContext

from cotrain import limits
from cotrain.errors import CotrainError
from cotrain.storage.file import File

_DECODER_BYTES_A_PIXEL = 32  # a few frames and their tables
_DECODER_BYTES = 8 * limits.MIB


def allocate_frames(file: File, count: int, frame_bytes: int) -> np.ndarray:
    if count * frame_bytes > limits.CLIP_BYTES:
        raise CotrainError(
            f"{count} frames of this size are past the limit of {limits.CLIP_BYTES >> 30} GiB for one read.",
            "Scale the videos down, or use a shorter window.",
            file=file,
        )
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.empty((count, frame_bytes), np.uint8)
    # Straight from the system: malloc would keep the gaps that visits of different sizes leave, a third as much again.
    memory = _mapped(count * frame_bytes)
    with contextlib.suppress(OSError):  # a kernel without huge pages is only slower
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8).reshape(count, frame_bytes)


def check_memory(decoder: VideoCodecContext) -> None:
    """Call this before blaming a file: decoders report some failed allocations as invalid data, or lose a frame."""
    np.empty(_DECODER_BYTES + _DECODER_BYTES_A_PIXEL * decoder.height * decoder.width, np.uint8)  # never touched


def _mapped(size: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"no {size:,} bytes for decoded frames ({error.strerror})") from error
