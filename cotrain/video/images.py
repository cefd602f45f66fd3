"""Footage that is stored as one picture a row: as arrays of pixels, or encoded."""

import io
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext
from PIL import ExifTags, Image

from cotrain import limits
from cotrain.errors import DataFault
from cotrain.storage.base import RESTORE, File
from cotrain.video.container import check_frame_size
from cotrain.video.frames import (
    EXIF_ORIENTATIONS,
    Clip,
    EpisodeRows,
    Footage,
    Frames,
    Orientation,
    allocate_frames,
    check_memory,
)
from cotrain.video.pixel_formats import copy_planes, yuv_matrix

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF")
_START, _END = b"\xff\xd8\xff", b"\xff\xd9"
_OPTIONS = {"threads": "1", "max_pixels": str(limits.FRAME_PIXELS), "err_detect": "explode"}


@dataclass(frozen=True)
class ArrayFootage(Footage):
    """Pictures that a reader has as pixels. `load(file, rows)` gives uint8 [len(rows), H, W, 3] in RGB."""

    load: Callable[[File, np.ndarray], np.ndarray]

    def read(self, rows: np.ndarray, episode: EpisodeRows) -> Frames:
        pixels = np.asarray(self.load(self.file, rows))
        if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[::3] != (len(rows), 3) or not pixels.size:
            cause = f"{len(rows)} of its pictures are {pixels.dtype} {list(pixels.shape)}, and not uint8 [N, H, W, 3]."
            raise DataFault(cause, RESTORE, file=self.file)
        check_frame_size(self.file, *pixels.shape[1:3])
        return Frames(Clip.from_rgb(pixels), np.ones(len(rows), bool))


@dataclass(frozen=True)
class EncodedFootage(Footage):
    """Pictures in JPEG, PNG, WebP, BMP or TIFF. `load(file, rows)` gives the bytes of each row's."""

    load: Callable[[File, np.ndarray], Iterable[bytes]]

    def read(self, rows: np.ndarray, episode: EpisodeRows) -> Frames:
        contents = list(self.load(self.file, rows))
        if len(contents) != len(rows):
            raise DataFault(f"it has {len(contents)} pictures for {len(rows)} rows.", RESTORE, file=self.file)
        names = (f"{self.file}, row {row}" for row in rows)
        return read_pictures(self.file, zip(names, contents, strict=True), len(rows))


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
