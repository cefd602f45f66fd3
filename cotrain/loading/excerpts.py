"""Read once what several windows of one episode need, and keep it while their visit lasts."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

import numpy as np

from cotrain.datasets.protocol import Columns, Frames
from cotrain.errors import DataFault
from cotrain.loading.source import Source

Value = TypeVar("Value")


class _Once(Generic[Value]):
    """Read by the first thread that asks; the others wait for it. None if the data was bad."""

    def __init__(self) -> None:
        self._lock, self._is_read = threading.Lock(), False
        self.value: Value | None = None

    def get(self, read: Callable[[], Value]) -> Value | None:
        with self._lock:
            if not self._is_read:
                try:
                    self.value = read()
                except DataFault:
                    self.value = None  # each window now reads on its own, and meets the fault if it is its own
                self._is_read = True
        return self.value


class Excerpt:
    """The windows of one episode, each read on its own."""

    def __init__(self, source: Source, episode: int) -> None:
        self.source, self.episode = source, episode

    def window(self, start: int) -> tuple[np.ndarray, np.ndarray]:
        """int64 and bool [A + 1]: each step's row, and whether it is real."""
        index = self.source.reader.index
        return self.source.shape.rows(start, index.span_at(self.episode, start)[1], int(index.lengths[self.episode]))

    def numbers(self, rows: np.ndarray) -> Columns:
        """`rows` never fall, and may repeat."""
        return {name: values[rows - rows[0]] for name, values in self._read_numbers(rows).items()}

    def frames(self, camera: str, rows: np.ndarray) -> Frames:
        distinct, places = np.unique(rows, return_inverse=True)
        return _taken(self.source.reader.frames(self.episode, camera, distinct), places)

    def _read_numbers(self, rows: np.ndarray) -> Columns:
        columns = list(dict.fromkeys([*self.source.robot.column_widths, *self.source.latent_columns]))
        return self.source.reader.numbers(self.episode, columns, int(rows[0]), int(rows[-1]) + 1)


class SharedExcerpt(Excerpt):
    """The windows at `starts`, read together.

    If that fails, each is read on its own after all, so whether a window is bad never depends on its neighbours.
    """

    def __init__(self, source: Source, episode: int, starts: Sequence[int]) -> None:
        super().__init__(source, episode)
        windows = np.stack([self.window(start)[0] for start in set(starts)])
        self._rows = np.array([windows.min(), windows.max()])
        self._frame_rows = np.unique(windows[:, :: source.shape.window.frame_stride])
        self._numbers: _Once[Columns] = _Once()
        self._frames: dict[str, _Once[Frames]] = {camera: _Once() for camera in source.robot.cameras if camera}

    @property
    def nbytes(self) -> int:
        """Of the frames: as read, or until then as expected."""
        sizes = self.source.frame_sizes
        expected = {camera: len(self._frame_rows) * size.nbytes for camera, size in sizes.items()}
        return sum(
            once.value.clip.pixels.nbytes if once.value else expected.get(camera, 0)
            for camera, once in self._frames.items()
        )

    def numbers(self, rows: np.ndarray) -> Columns:
        shared = self._numbers.get(lambda: self._read_numbers(self._rows))
        if shared is None:
            return super().numbers(rows)
        return {name: values[rows - self._rows[0]] for name, values in shared.items()}

    def frames(self, camera: str, rows: np.ndarray) -> Frames:
        shared = self._frames[camera].get(lambda: self.source.reader.frames(self.episode, camera, self._frame_rows))
        return (
            super().frames(camera, rows) if shared is None else _taken(shared, np.searchsorted(self._frame_rows, rows))
        )


def _taken(frames: Frames, places: np.ndarray) -> Frames:
    return replace(frames, clip=frames.clip.take(places), real=frames.real[places])


class OpenVisits:
    """The excerpts of the visits in progress, within a budget. A visit that does not fit is read window by window."""

    def __init__(self, budget_bytes: float) -> None:
        self._budget = budget_bytes
        self._lock = threading.Lock()
        self._open: dict[Hashable, tuple[SharedExcerpt, int]] = {}

    def excerpt(
        self, key: Hashable, last_position: int, source: Source, episode: int, starts: Sequence[int]
    ) -> Excerpt:
        if len(starts) == 1 or not self._budget:
            return Excerpt(source, episode)
        with self._lock:
            if key not in self._open:
                shared = SharedExcerpt(source, episode, starts)
                if shared.nbytes + sum(other.nbytes for other, _ in self._open.values()) > self._budget:
                    return Excerpt(source, episode)
                self._open[key] = shared, last_position
            return self._open[key][0]

    def close_before(self, position: int) -> None:
        """Let go of the visits that have no sample at or after `position`."""
        with self._lock:
            self._open = {key: entry for key, entry in self._open.items() if entry[1] >= position}

    def clear(self) -> None:
        with self._lock:
            self._open = {}
