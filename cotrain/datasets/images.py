"""Cameras stored as one picture a row: encoded bytes in the table, or the path of a file."""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

from cotrain.clip import Clip
from cotrain.datasets.decoding import allocate_frames
from cotrain.datasets.files import RESTORE, read_file
from cotrain.datasets.tables import column_of, row_batches, with_table
from cotrain.datasets.video_files import check_frame_size
from cotrain.errors import DataFault

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF")
_BATCH_ROWS = 32


def read_images(path: Path, column: str, rows: np.ndarray, find: Callable[[str], Path]) -> Clip:
    """`rows` are rising rows of the file. `find` locates a picture that is stored as a path."""
    clip: Clip | None = None
    for place, (row, cell) in enumerate(
        zip(rows, with_table(path, lambda file: _cells(file, path, column, rows)), strict=True)
    ):
        where = f"{path}, column {column!r}, row {row}"
        picture = _decoded(_content(cell, where, find), where)
        if clip is None:
            pixels = allocate_frames(path, len(rows), picture.size)
            clip = Clip(pixels, picture.shape[0], picture.shape[1], np.arange(len(rows)))
        if picture.shape[:2] != (clip.height, clip.width):
            raise DataFault(f"{where}: the picture has another size than those before it. {RESTORE}")
        clip.pixels[place] = picture.reshape(-1)
    assert clip is not None
    return clip


def _cells(file: pq.ParquetFile, path: Path, column: str, rows: np.ndarray) -> list[object]:
    cells: list[object] = []
    start = int(rows[0])
    for batch in row_batches(file, [column], start, int(rows[-1]) + 1, _BATCH_ROWS):
        inside = rows[(rows >= start) & (rows < start + len(batch))]
        cells += column_of(batch, column, path).take(inside - start).to_pylist()
        start += len(batch)
    if len(cells) != len(rows):
        raise DataFault(f"{path}: column {column!r} has fewer rows than the table had at set-up. {RESTORE}")
    return cells


def _content(cell: object, where: str, find: Callable[[str], Path]) -> bytes:
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, str):
        file = find(cell)
        return read_file(file, file.read_bytes, ())
    if not isinstance(cell, bytes):
        raise DataFault(f"{where}: holds no picture. {RESTORE}")
    return cell


def _decoded(content: bytes, where: str) -> np.ndarray:
    """uint8 [H, W, 3]."""
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            check_frame_size(where, image.height, image.width)
            if image.mode.startswith("I;16"):  # converting would clip it to white
                return (np.asarray(image) >> 8).astype(np.uint8)[..., None].repeat(3, axis=2)
            return np.asarray(image.convert("RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataFault(f"{where}: the picture cannot be decoded ({error}). {RESTORE}") from error
