"""Decode JPEG pictures as frames of video. Left in 4:2:0, they take a third of Pillow's time and half its memory."""

from collections.abc import Sequence

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext

from cotrain import limits
from cotrain.errors import DataFault
from cotrain.media.clip import Clip
from cotrain.media.memory import allocate_frames, check_memory
from cotrain.media.pixels import copy_planes, yuv_matrix
from cotrain.storage.file import RESTORE, File

_START, _END = b"\xff\xd8\xff", b"\xff\xd9"
_OPTIONS = {"threads": "1", "max_pixels": str(limits.FRAME_PIXELS), "err_detect": "explode"}


def decode_jpegs(file: File, pictures: Sequence[tuple[str, bytes]]) -> Clip | None:
    """As `decode_pictures`, which is left to judge (None) unless all are whole 4:2:0 JPEGs of one even size."""
    if not all(content.startswith(_START) and content.endswith(_END) for _, content in pictures):
        return None
    decoder = av.CodecContext.create("mjpeg", "r")
    assert isinstance(decoder, VideoCodecContext)
    decoder.thread_count, decoder.options = 1, dict(_OPTIONS)
    clip: Clip | None = None
    for index, (where, content) in enumerate(pictures):
        try:
            frames = decoder.decode(av.Packet(content))
        except av.FFmpegError as error:
            check_memory(min(decoder.height * decoder.width, limits.FRAME_PIXELS))
            raise DataFault(f"the picture cannot be decoded ({error.strerror}).", RESTORE, file=where) from error
        if len(frames) != 1 or (matrix := yuv_matrix(frame := frames[0])) is None:
            return None
        if clip is None:
            pixels = allocate_frames(file, len(pictures), frame.height * frame.width * 3 // 2)
            clip = Clip(pixels, frame.height, frame.width, np.arange(len(pictures)), matrix)
        if (frame.height, frame.width, matrix) != (clip.height, clip.width, clip.yuv):
            return None
        copy_planes(frame, clip.pixels[index])
    return clip
