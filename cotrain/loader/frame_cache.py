"""Decoded frames, shared by a rank's workers, so that data which fits in memory is decoded once.

Each row of each camera has a fixed place. Under a shuffle no frame is likelier to return than another, so nothing is
evicted. Two workers can only ever write the same bytes to a place, so there is no lock.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cotrain.mixture.dataset import BoundDataset, FrameFormat
from cotrain.render.memory import Buffer
from cotrain.video.frames import Clip, Frames

_LEAST_HIT_RATE = 0.1  # that the whole budget would buy; a dataset that offers less is given no memory
_ALIGNMENT = 4096


@dataclass(frozen=True)
class _Shelf:
    """The places of one camera's first `rows` rows, counted through its dataset."""

    format: FrameFormat
    rows: int
    offset: int  # bytes; a flag for each row lies here, and then the frames

    @property
    def frames_offset(self) -> int:
        return _aligned(self.offset + self.rows)

    @property
    def end(self) -> int:
        return _aligned(self.frames_offset + self.rows * self.format.nbytes)


class FrameCache:
    """Memory is taken only as frames arrive. A frame of another size or colour format than its camera's is not kept."""

    def __init__(self, datasets: Sequence[BoundDataset] = (), shares: Sequence[float] = (), budget: float = 0) -> None:
        """`budget` is in bytes. It goes first to the datasets that give the most samples for a byte."""
        wanted = [number for number, share in enumerate(shares) if share and budget]
        row_bytes = {at: sum(form.nbytes for form in datasets[at].frame_formats.values()) for at in wanted}
        worth = {at: shares[at] / (row_bytes[at] * datasets[at].index.readable_rows) for at in wanted if row_bytes[at]}
        self._shelves: dict[tuple[int, str], _Shelf] = {}
        self._first_rows: dict[int, np.ndarray] = {}  # by dataset: int64 [E], of each episode
        size = 0
        for number in sorted(worth, key=lambda number: -worth[number]):
            dataset = datasets[number]
            rows = min(dataset.index.readable_rows, int((budget - size) // row_bytes[number]))
            if rows <= 0 or worth[number] * budget < _LEAST_HIT_RATE:
                continue
            self._first_rows[number] = dataset.index.offsets
            for camera, form in dataset.frame_formats.items():
                self._shelves[number, camera] = shelf = _Shelf(form, rows, size)
                size = shelf.end
        self._buffer = Buffer(size, shared=True) if size else None

    def get(self, dataset: int, camera: str, episode: int, rows: np.ndarray) -> Frames | None:
        """The frames of these rows, with no copy, if it has them all."""
        shelf = self._shelves.get((dataset, camera))
        if shelf is None:
            return None
        places, (is_kept, pixels) = self._first_rows[dataset][episode] + rows, self._arrays(shelf)
        if places.max() >= shelf.rows or not is_kept[places].all():
            return None
        form = shelf.format
        clip = Clip(pixels, form.height, form.width, places, form.yuv)
        return Frames(clip, np.ones(len(rows), bool), upright=form.upright)

    def put(self, dataset: int, camera: str, episode: int, rows: np.ndarray, frames: Frames) -> None:
        shelf = self._shelves.get((dataset, camera))
        if shelf is None or FrameFormat.of(frames) != shelf.format:
            return
        places, (is_kept, pixels) = self._first_rows[dataset][episode] + rows, self._arrays(shelf)
        new = [nth for nth in np.flatnonzero(frames.real & (places < shelf.rows)) if not is_kept[places[nth]]]
        for nth in new:
            pixels[places[nth]] = frames.clip.pixels[frames.clip.order[nth]]
        is_kept[places[new]] = True  # last, as another worker may look, or this one be killed

    def _arrays(self, shelf: _Shelf) -> tuple[Any, Any]:
        """bool [rows] and uint8 [rows, bytes]."""
        assert self._buffer
        memory, shape = self._buffer.memory, (shelf.rows, shelf.format.nbytes)
        return np.ndarray(shelf.rows, bool, memory, shelf.offset), np.ndarray(
            shape, np.uint8, memory, shelf.frames_offset
        )


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT
