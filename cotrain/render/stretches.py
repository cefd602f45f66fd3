"""Decoded frames, kept for as long as their visit has windows to come."""

import numpy as np

from cotrain.errors import DataFault
from cotrain.media.footage import Frames
from cotrain.samples.shot import Stretch


class KeptStretches:
    """Within a budget. A stretch that does not fit, or cannot be read whole, is read window by window."""

    def __init__(self, budget_bytes: float) -> None:
        self._budget = budget_bytes
        self._kept: dict[int, tuple[Stretch, dict[int, Frames | None]]] = {}

    def frames(self, stretch: Stretch, view: int, rows: np.ndarray) -> Frames | None:
        """None if the window must be read on its own."""
        whole = self.decode(stretch, view)
        return whole and whole.take(np.searchsorted(stretch.rows, rows))

    def decode(self, stretch: Stretch, view: int) -> Frames | None:
        if stretch.key not in self._kept and self._nbytes() + stretch.expected_bytes > self._budget:
            return None
        _, views = self._kept.setdefault(stretch.key, (stretch, {}))
        if view not in views:
            track = stretch.tracks[view]
            try:
                views[view] = track.read(stretch.rows) if track else None
            except DataFault:
                views[view] = None  # each window meets the fault if it is its own
        return views[view]

    def release(self, position: float) -> None:
        """Let go of the stretches that have no window after `position`."""
        self._kept = {key: kept for key, kept in self._kept.items() if kept[0].last_position > position}

    def _nbytes(self) -> int:
        return sum(
            max(stretch.expected_bytes, sum(frames.clip.pixels.nbytes for frames in views.values() if frames))
            for stretch, views in self._kept.values()
        )
