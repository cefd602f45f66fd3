"""Read once the numbers that several windows of one episode need."""

from itertools import count

import numpy as np

from cotrain.errors import DataFault
from cotrain.formats.protocol import Columns
from cotrain.lazy import cached_property
from cotrain.media.footage import Track
from cotrain.mixture.dataset import BoundDataset
from cotrain.samples.shot import PickledOnce, Stretch
from cotrain.sampling.plan import Pick
from cotrain.sampling.windows import WindowRows

_STRETCH_KEYS = count()
_READER_BYTES = 1024  # beside its arrays


class WindowReader:
    """The windows of one episode, each read on its own."""

    def __init__(self, dataset: BoundDataset, episode: int) -> None:
        self.dataset, self.episode, self.length = dataset, episode, int(dataset.index.lengths[episode])

    @cached_property
    def tracks(self) -> tuple[Track | None, ...]:
        """For each view."""
        reader, cameras = self.dataset.reader, self.dataset.robot.cameras
        return PickledOnce(reader.track(self.episode, camera) if camera else None for camera in cameras)

    @property
    def stretch(self) -> Stretch | None:
        return None

    def window(self, start: int, goal_draw: float = 1.0) -> WindowRows:
        span_stop = self.dataset.index.span_at(self.episode, start)[1]
        return self.dataset.shape.rows(start, span_stop, self.length, goal_draw)

    def frames_of(self, window: WindowRows) -> np.ndarray:
        """The rows whose pictures it shows."""
        return np.concatenate([window.steps[:: self.dataset.shape.window.frame_stride], window.context])

    def numbers(self, rows: np.ndarray) -> Columns:
        """`rows` is int64, in any order, and may repeat."""
        first = int(rows.min())
        return _taken(self._read(first, int(rows.max())), rows - first)

    def _read(self, first: int, last: int) -> Columns:
        dataset = self.dataset
        columns = [*dataset.robot.column_widths, *dataset.pseudo_action_columns, *dataset.extra_columns.values()]
        return dataset.reader.numbers(self.episode, list(dict.fromkeys(columns)), first, last + 1)


class StretchReader(WindowReader):
    """The windows of a pick's stretch, read together.

    If that fails, each is read on its own after all, so whether a window is bad never depends on its neighbours.
    """

    def __init__(self, dataset: BoundDataset, pick: Pick, lane: int) -> None:
        super().__init__(dataset, pick.episode)
        self._windows = {
            key: WindowReader.window(self, *key) for key in set(zip(pick.starts, pick.goal_draws, strict=True))
        }
        rows = np.concatenate([part for window in self._windows.values() for part in (window.steps, window.history)])
        spare = int(dataset.interpolates)  # a step may lie on either side of its nearest row
        self._first, self._last = max(int(rows.min()) - spare, 0), min(int(rows.max()) + spare, self.length - 1)
        self._lane, self.last_position = lane, pick.last_position

    @property
    def number_rows(self) -> np.ndarray:
        """The first and the last."""
        return np.array([self._first, self._last])

    @property
    def frame_rows(self) -> np.ndarray:
        return np.unique([self.frames_of(window) for window in self._windows.values()])

    @cached_property
    def stretch(self) -> Stretch:
        rows = self.frame_rows
        frame_bytes = sum(size.nbytes for size in self.dataset.frame_sizes.values())
        return Stretch(next(_STRETCH_KEYS), self.tracks, rows, len(rows) * frame_bytes, self._lane, self.last_position)

    def window(self, start: int, goal_draw: float = 1.0) -> WindowRows:
        return self._windows[start, goal_draw]

    def numbers(self, rows: np.ndarray) -> Columns:
        if self._shared is None:
            return super().numbers(rows)
        return _taken(self._shared, rows - self._first)

    @cached_property
    def _shared(self) -> Columns | None:
        try:
            return self._read(self._first, self._last)
        except DataFault:
            return None


class EpisodeReader(WindowReader):
    """All of an episode's rows, read once for as long as it is kept."""

    def __init__(self, dataset: BoundDataset, episode: int) -> None:
        super().__init__(dataset, episode)
        self._whole = self._read(0, self.length - 1)
        self.nbytes = sum(values.nbytes for values in self._whole.values()) + _READER_BYTES

    def numbers(self, rows: np.ndarray) -> Columns:
        return _taken(self._whole, rows)


def _taken(columns: Columns, rows: np.ndarray) -> Columns:
    return {name: values.take(rows, axis=0) for name, values in columns.items()}
