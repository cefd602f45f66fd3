"""Render the windows that a store lacks, those that lie close together from one decoding."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from cotrain.errors import DataFault
from cotrain.mixture.mixture import BoundMixture
from cotrain.render.memory import Lease
from cotrain.render.pool import Pool, Promise, WorkerPool
from cotrain.samples.assembly import draw_scene
from cotrain.samples.reading import WindowReader
from cotrain.samples.shot import Shot, Shown, Stretch
from cotrain.stores.windows import Windows
from cotrain.stream.requests import memory_shape

_STRETCH_KEYS = count()
_TILES_AHEAD = 4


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
    shown: list[Shown | DataFault]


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


def rendered(mixture: BoundMixture, pool: Pool, tiles: Iterable[Tile]) -> Iterator[Rendered]:
    waiting: deque[tuple[Tile, list[Window], np.ndarray, list[Promise | DataFault]]] = deque()
    for tile, shots in _decoded_ahead(mixture, pool, tiles):
        for windows in tile.batches:
            lease = pool.buffers.lease(memory_shape(mixture.recipe, len(windows)))
            promises = [_submitted(pool, shots[window], lease, row) for row, window in enumerate(windows)]
            waiting.append((tile, windows, lease.array, promises))
            if len(waiting) * len(windows) > pool.samples_ahead + len(windows):
                yield _finished(*waiting.popleft())
    while waiting:
        yield _finished(*waiting.popleft())


def _decoded_ahead(
    mixture: BoundMixture, pool: Pool, tiles: Iterable[Tile]
) -> Iterator[tuple[Tile, dict[Window, Shot | DataFault]]]:
    coming: deque[tuple[Tile, dict[Window, Shot | DataFault]]] = deque()
    position = 0
    for lane, tile in enumerate(tiles):
        windows = [window for batch in tile.batches for window in batch]
        try:
            shots = _shots(mixture, tile, windows, position, lane % _TILES_AHEAD)
        except DataFault as fault:
            coming.append((tile, dict.fromkeys(windows, fault)))
        else:
            coming.append((tile, dict(zip(windows, shots, strict=True))))
            if isinstance(pool, WorkerPool) and shots[0].stretch:
                pool.decode_ahead(shots[0].stretch)
        position += len(windows)
        if len(coming) == _TILES_AHEAD:
            yield coming.popleft()
    yield from coming


def _shots(mixture: BoundMixture, tile: Tile, windows: Sequence[Window], position: int, lane: int) -> list[Shot]:
    dataset, recipe = mixture.datasets[tile.dataset], mixture.recipe
    reader = WindowReader(dataset, tile.episode)
    rows = [reader.window(window.start).steps[:: recipe.window.frame_stride] for window in windows]
    distinct, frame_bytes = np.unique(rows), sum(size.nbytes for size in dataset.frame_sizes.values())
    last = position + len(windows) - 1
    stretch = Stretch(next(_STRETCH_KEYS), reader.tracks, distinct, len(distinct) * frame_bytes, lane, last)
    shots = []
    for nth, window in enumerate(windows):
        # Drawn from the key, so that it does not depend on the rank, the run, or the recipe's other datasets.
        rng = np.random.default_rng(window.key % 2**64) if window.augmentation else None
        scene, _ = draw_scene(dataset.robot.embodiment, recipe, rng)
        shots.append(Shot(scene, reader.tracks, rows[nth], np.zeros(0, np.int64), position + nth, stretch))
    return shots


def _submitted(pool: Pool, shot: Shot | DataFault, lease: Lease, row: int) -> Promise | DataFault:
    return shot if isinstance(shot, DataFault) else pool.submit(shot, lease, row)


def _finished(tile: Tile, windows: list[Window], images: np.ndarray, promises: list[Promise | DataFault]) -> Rendered:
    shown: list[Shown | DataFault] = []
    for promise in promises:
        try:
            shown.append(promise if isinstance(promise, DataFault) else promise())
        except DataFault as fault:
            shown.append(fault)
    return Rendered(tile, windows, images, shown)
