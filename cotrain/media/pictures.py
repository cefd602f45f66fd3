"""Footage stored as one encoded picture a row."""

import io
import struct
from collections.abc import Iterable

import numpy as np
from PIL import ExifTags, Image

from cotrain.errors import DataFault
from cotrain.media.clip import Clip
from cotrain.media.footage import Frames
from cotrain.media.memory import allocate_frames, check_memory
from cotrain.media.orientation import EXIF_ORIENTATIONS, Orientation
from cotrain.media.video_files import check_frame_size
from cotrain.storage.file import RESTORE, File

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF")


def read_pictures(file: File, pictures: Iterable[tuple[str, bytes]], count: int) -> Frames:
    """`pictures` gives `count` pairs: where a picture is, for messages, and its bytes."""
    frames: Frames | None = None
    for index, (where, content) in enumerate(pictures):
        picture, upright = _decode(content, where)
        height, width, _ = picture.shape
        if frames is None:
            clip = Clip(allocate_frames(file, count, picture.size), height, width, np.arange(count))
            frames = Frames(clip, np.ones(count, bool), upright=upright)
        if (height, width, upright) != (clip.height, clip.width, frames.upright):
            raise DataFault("the picture has another size or orientation than those before it.", RESTORE, file=where)
        clip.pixels[index] = picture.reshape(-1)
    assert frames is not None
    return frames


def decode_pictures(file: File, pictures: Iterable[tuple[str, bytes]], count: int) -> Clip:
    """As `read_pictures`, for a format whose own readers take pictures as they are stored."""
    return read_pictures(file, pictures, count).clip


def _decode(content: bytes, where: str) -> tuple[np.ndarray, Orientation]:
    """uint8 [H, W, 3], as stored."""
    pixels = 0
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            check_frame_size(where, image.height, image.width)
            pixels = image.height * image.width
            return _rgb(image), _orientation(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        if getattr(error, "errno", None):  # the system's, met as Pillow imports a plugin
            raise
        check_memory(pixels)
        raise DataFault(f"the picture cannot be decoded ({error}).", RESTORE, file=where) from error


def _rgb(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I;16"):  # converting would clip it to white
        return (np.asarray(image) >> 8).astype(np.uint8)[..., None].repeat(3, axis=2)
    return np.asarray(image.convert("RGB"))


def _orientation(image: Image.Image) -> Orientation:
    if "exif" not in image.info:
        return Orientation()
    try:
        return EXIF_ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation), Orientation())
    except (SyntaxError, struct.error):  # damaged tags harm no pixel
        return Orientation()
