"""Render the windows that a store lacks."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cotrain.errors import DataFault
from cotrain.loader.pool import Future, Pool
from cotrain.loader.prefetch import samples_ahead
from cotrain.loader.sample import fetch_row, memory_shape, render_row
from cotrain.recipe.mixture import Mixture
from cotrain.samples.scene import RenderResult
from cotrain.sampling.sampler import SampleIndex
from cotrain.stores.windows import Windows


class Window(NamedTuple):
    key: int
    start: int
    augmentation: int


@dataclass(frozen=True)
class Tile:
    """Windows of one episode that lie close together, in the batches that are encoded at once."""

    dataset: int
    episode: int
    batches: list[list[Window]]


class Rendered(NamedTuple):
    tile: Tile
    windows: list[Window]
    images: np.ndarray  # uint8 [B, T, H, W, 3]
    shown: list[RenderResult | DataFault]


def tiles_of(
    dataset: int, windows: Windows, keys: np.ndarray, chosen: np.ndarray, tile_steps: int, batch_size: int
) -> Iterator[Tile]:
    """Batches are cut from all windows, so that a run which was killed encodes the same ones as one that was not."""
    is_edge = (np.diff(windows.episodes) != 0) | (np.diff(windows.starts // tile_steps) != 0)
    for first, stop in pairwise([0, *(np.flatnonzero(is_edge) + 1).tolist(), len(keys)]):
        if chosen[first:stop].any():
            cuts = [slice(at, min(at + batch_size, stop)) for at in range(first, stop, batch_size)]
            columns = (keys, windows.starts, windows.augmentations)
            batches = [list(map(Window, *(one[cut][chosen[cut]].tolist() for one in columns))) for cut in cuts]
            yield Tile(dataset, int(windows.episodes[first]), list(filter(None, batches)))


def rendered(recipe: Mixture, pool: Pool, tiles: Iterable[Tile]) -> Iterator[Rendered]:
    waiting: deque[tuple[Tile, list[Window], list[Future]]] = deque()
    for tile in tiles:
        for windows in tile.batches:
            lease = pool.buffers.lease(memory_shape(recipe, len(windows)))
            pool.collect()
            futures = []
            for row, (key, start, augmentation) in enumerate(windows):
                index = SampleIndex(tile.dataset, tile.episode, start, augmentation)
                futures.append(pool.submit(render_row, lease, index, row, key, early=fetch_row))
            waiting.append((tile, windows, futures))
            if (len(waiting) - 1) * len(windows) > samples_ahead(pool):
                yield _finished(*waiting.popleft())
    while waiting:
        yield _finished(*waiting.popleft())


def _finished(tile: Tile, windows: list[Window], futures: list[Future]) -> Rendered:
    return Rendered(tile, windows, futures[0].lease.array, [future.result() for future in futures])
