"""Rows of a uint8 array whose chunks are deflated, or cut across its pictures. This is quicker than the library."""

import math
import zlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np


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
