"""Read once the numbers that several windows of one episode need."""

from collections.abc import Sequence
from functools import cached_property
from itertools import count

import numpy as np

from cotrain.errors import DataFault
from cotrain.formats.protocol import Columns
from cotrain.media.footage import Track
from cotrain.mixture.dataset import BoundDataset
from cotrain.samples.shot import Stretch

_STRETCH_KEYS = count()


class WindowReader:
    """The windows of one episode, each read on its own."""

    def __init__(self, dataset: BoundDataset, episode: int) -> None:
        self.dataset, self.episode = dataset, episode

    @cached_property
    def tracks(self) -> tuple[Track | None, ...]:
        """For each view."""
        reader = self.dataset.reader
        return tuple(reader.track(self.episode, camera) if camera else None for camera in self.dataset.robot.cameras)

    @property
    def stretch(self) -> Stretch | None:
        return None

    def window(self, start: int) -> tuple[np.ndarray, np.ndarray]:
        """int64 and bool [A + 1]: each step's row, and whether it is real."""
        index = self.dataset.index
        return self.dataset.shape.rows(start, index.span_at(self.episode, start)[1], int(index.lengths[self.episode]))

    def numbers(self, rows: np.ndarray) -> Columns:
        """`rows` never fall, and may repeat."""
        return {name: values[rows - rows[0]] for name, values in self._read(int(rows[0]), int(rows[-1])).items()}

    def _read(self, first: int, last: int) -> Columns:
        columns = list(dict.fromkeys([*self.dataset.robot.column_widths, *self.dataset.pseudo_action_columns]))
        return self.dataset.reader.numbers(self.episode, columns, first, last + 1)


class StretchReader(WindowReader):
    """The windows at `starts`, read together.

    If that fails, each is read on its own after all, so whether a window is bad never depends on its neighbours.
    """

    def __init__(
        self, dataset: BoundDataset, episode: int, starts: Sequence[int], lane: int, last_position: int
    ) -> None:
        super().__init__(dataset, episode)
        self._windows = {start: WindowReader.window(self, start) for start in set(starts)}
        self._rows = np.stack([rows for rows, _ in self._windows.values()])
        self._first, self._lane, self.last_position = int(self._rows.min()), lane, last_position

    @cached_property
    def stretch(self) -> Stretch:
        rows = np.unique(self._rows[:, :: self.dataset.shape.window.frame_stride])
        frame_bytes = sum(size.nbytes for size in self.dataset.frame_sizes.values())
        return Stretch(next(_STRETCH_KEYS), self.tracks, rows, len(rows) * frame_bytes, self._lane, self.last_position)

    def window(self, start: int) -> tuple[np.ndarray, np.ndarray]:
        return self._windows[start]

    def numbers(self, rows: np.ndarray) -> Columns:
        if self._shared is None:
            return super().numbers(rows)
        return {name: values[rows - self._first] for name, values in self._shared.items()}

    @cached_property
    def _shared(self) -> Columns | None:
        try:
            return self._read(self._first, int(self._rows.max()))
        except DataFault:
            return None
