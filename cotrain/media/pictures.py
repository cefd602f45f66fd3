"""Footage stored as one encoded picture a row."""

import io
from collections.abc import Iterable

import numpy as np
from PIL import Image

from cotrain.errors import DataFault
from cotrain.media.clip import Clip
from cotrain.media.memory import allocate_frames, check_memory
from cotrain.media.video_files import check_frame_size
from cotrain.storage.file import RESTORE, File

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF")


def decode_pictures(file: File, pictures: Iterable[tuple[str, bytes]], count: int) -> Clip:
    """`pictures` gives `count` pairs: where a picture is, for messages, and its bytes."""
    clip: Clip | None = None
    for index, (where, content) in enumerate(pictures):
        picture = decode_picture(content, where)
        if clip is None:
            clip = Clip(
                allocate_frames(file, count, picture.size), picture.shape[0], picture.shape[1], np.arange(count)
            )
        if picture.shape[:2] != (clip.height, clip.width):
            raise DataFault("the picture has another size than those before it.", RESTORE, file=where)
        clip.pixels[index] = picture.reshape(-1)
    assert clip is not None
    return clip


def decode_picture(content: bytes, where: str) -> np.ndarray:
    """uint8 [H, W, 3]."""
    pixels = 0
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            check_frame_size(where, image.height, image.width)
            pixels = image.height * image.width
            if image.mode.startswith("I;16"):  # converting would clip it to white
                return (np.asarray(image) >> 8).astype(np.uint8)[..., None].repeat(3, axis=2)
            return np.asarray(image.convert("RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        check_memory(pixels)
        raise DataFault(f"the picture cannot be decoded ({error}).", RESTORE, file=where) from error
