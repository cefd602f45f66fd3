"""Which rows a window covers, and where in a dataset windows may start."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

import numpy as np

from cotrain.formats.index import EpisodeIndex
from cotrain.recipe.mixture import Window

Row = TypeVar("Row", int, np.ndarray)


class WindowRows(NamedTuple):
    """The rows of its episode that one window shows."""

    steps: np.ndarray  # int64 [A + 1]: each step's row, repeating the last real one
    real_steps: np.ndarray  # bool [A + 1]
    history: np.ndarray  # int64 [N]: row 0 where it would lie before the episode
    real_history: np.ndarray  # bool [N]
    goal: np.ndarray  # int64 [1], or [0] with no goal

    @property
    def context(self) -> np.ndarray:
        return np.concatenate([self.history, self.goal])


@dataclass(frozen=True)
class WindowShape:
    """A window, in the rows of one dataset."""

    window: Window
    rows_per_step: float
    offsets: np.ndarray  # int64 [A + 1]: each step's row, counted from the start
    history_offsets: np.ndarray  # int64 [N]

    @classmethod
    def of(cls, window: Window, rows_per_step: float = 1.0) -> Self:
        """At another rate than the dataset's, each step takes the nearest row, so pictures and numbers still agree."""
        steps, history = np.arange(window.steps + 1), np.array(window.history)
        return cls(window, rows_per_step, _nearest_rows(steps, rows_per_step), _nearest_rows(history, rows_per_step))

    @property
    def falls_between_rows(self) -> bool:
        return abs(self.rows_per_step - round(self.rows_per_step)) * self.window.steps >= 0.5

    @property
    def last_block(self) -> int:
        return int(self.offsets[-1 - self.window.block_steps])

    @property
    def frame_period(self) -> int:
        """Windows whose starts differ by a multiple of this show the same frames where they overlap."""
        gaps = np.diff(self.offsets[:: self.window.frame_stride])
        return max(1, int(gaps[0])) if (gaps == gaps[0]).all() else 1

    @property
    def short_treatment(self) -> str:
        return "left out" if self.window.short == "drop" else "padded"

    def start_ends(self, index: EpisodeIndex) -> np.ndarray:
        """int64 [S]: one past each span's last valid start; not past its first row if it is too short."""
        stops = index.span_stops
        ends = np.minimum(stops - self.last_block, index.lengths[index.span_episodes] - self.offsets[-1])
        if self.window.min_blocks is None:
            return ends
        return np.maximum(ends, stops - self.offsets[self.window.min_blocks * self.window.block_steps])

    def stop(self, start: Row, span_stop: Row, length: Row) -> Row:
        """A window whose blocks all start in its instruction's span may finish after it. Any other stops with it."""
        return span_stop + (length - span_stop) * (start + self.last_block < span_stop)

    def rows(self, start: int, span_stop: int, length: int, goal_draw: float = 1.0) -> WindowRows:
        """`goal_draw`, in [0, 1], says where in its range a goal lies."""
        stop = self.stop(start, span_stop, length)
        rows, history = start + self.offsets, start + self.history_offsets
        goal = np.minimum(start + self._goal_offsets(goal_draw, span_stop), span_stop - 1)
        return WindowRows(np.minimum(rows, stop - 1), rows < stop, np.maximum(history, 0), history >= 0, goal)

    def _goal_offsets(self, draw: float, farthest: int) -> np.ndarray:
        goal = self.window.goal
        if goal is None or goal == "last":
            return np.full(int(goal is not None), farthest)
        least, most = (goal, goal) if isinstance(goal, int) else goal
        return _nearest_rows(np.array([min(least + int(draw * (most - least + 1)), most)]), self.rows_per_step)


def _nearest_rows(steps: np.ndarray, rows_per_step: float) -> np.ndarray:
    return np.floor(steps * rows_per_step + 0.5).astype(np.int64)


@dataclass(frozen=True)
class Starts:
    """The valid starts of some of a dataset's episodes, as S spans that each have at least one."""

    shape: WindowShape
    episodes: np.ndarray  # int64 [S]: as the index counts them
    firsts: np.ndarray  # int64 [S]: the first start
    ends: np.ndarray  # int64 [S]: one past the last start
    step_totals: np.ndarray  # int64 [S]: the running total of the spans' steps
    barred: Mapping[int, np.ndarray]
    count: int  # of valid starts
    short_spans: int  # too short for a whole window: padded, or dropped
    short_share: float  # of the rows, in those spans

    @classmethod
    def of(cls, index: EpisodeIndex, chosen: np.ndarray, shape: WindowShape) -> Self:
        """`chosen` is bool [E]."""
        keep = chosen[index.span_episodes]
        episodes, firsts, stops = index.span_episodes[keep], index.span_starts[keep], index.span_stops[keep]
        ends = shape.start_ends(index)[keep]
        short = ends <= firsts
        ends = np.where(short, firsts + (shape.window.short != "drop"), ends)
        steps, counts = stops - firsts, ends - firsts
        short_share = float(steps[short].sum() / max(steps.sum(), 1))
        for episode, rows in index.barred_starts.items():
            spans = slice(*np.searchsorted(episodes, [episode, episode + 1]))
            before = np.searchsorted(rows, firsts[spans])
            steps[spans] -= np.searchsorted(rows, stops[spans]) - before
            counts[spans] -= np.searchsorted(rows, ends[spans]) - before
        usable = counts > 0
        totals = np.cumsum(steps[usable])
        return cls(
            shape,
            episodes[usable],
            firsts[usable],
            ends[usable],
            totals,
            index.barred_starts,
            int(counts.sum()),
            int(short.sum()),
            short_share,
        )

    @property
    def steps(self) -> int:
        return int(self.step_totals[-1]) if self.count else 0

    @property
    def valid_counts(self) -> np.ndarray:
        """int64 [S]."""
        counts = self.ends - self.firsts
        for span in np.flatnonzero(np.isin(self.episodes, list(self.barred))).tolist():
            counts[span] = len(self._valid(span))
        return counts

    def draw(self, rng: np.random.Generator, windows: int, tile_steps: int) -> tuple[int, np.ndarray]:
        """An episode, and int64 [windows] starts in it that lie close enough to share their decoding.

        A span is drawn by its steps and one of its starts uniformly. The windows come from that start's group: the
        same tile and the same phase of the frame stride. A group is thus drawn by its size, so that each window on
        its own is uniform over the span.
        """
        span = int(np.searchsorted(self.step_totals, rng.integers(self.steps), side="right"))
        starts = self._valid(span)
        drawn = int(rng.integers(len(starts)))
        tiles = -(-len(starts) // tile_steps)
        tile = drawn * tiles // len(starts)
        group = starts[-(-tile * len(starts) // tiles) : -(-(tile + 1) * len(starts) // tiles)]
        group = group[(group - starts[drawn]) % self.shape.frame_period == 0]
        return int(self.episodes[span]), np.resize(rng.permutation(group), windows)

    def evenly(self, most: int) -> list[tuple[int, int]]:
        """(episode, start) of windows that do not overlap within a span, thinned evenly to `most`."""
        stride = max(1, int(self.shape.offsets[-1]))
        counts = -(-self.valid_counts // stride)
        totals, total = np.cumsum(counts), int(counts.sum())
        picks = (np.arange(min(most, total)) * 2 + 1) * total // (2 * min(most, total) or 1)
        spans = np.searchsorted(totals, picks, side="right")
        within = picks - (totals - counts)[spans]
        return [
            (int(self.episodes[span]), int(self._valid(span)[nth * stride]))
            for span, nth in zip(spans, within, strict=True)
        ]

    def by_phase(self, span: int) -> np.ndarray:
        """int64: a span's starts, up one phase of the frame stride and down the next, so neighbours share frames."""
        starts, period = np.arange(self.firsts[span], self.ends[span]), self.shape.frame_period
        phases = [starts[phase::period][:: (-1) ** phase] for phase in range(min(period, len(starts)))]
        return self._unbarred(span, np.concatenate(phases))

    def _valid(self, span: int) -> np.ndarray:
        return self._unbarred(span, np.arange(self.firsts[span], self.ends[span]))

    def _unbarred(self, span: int, starts: np.ndarray) -> np.ndarray:
        barred = self.barred.get(int(self.episodes[span]))
        return starts if barred is None else starts[~np.isin(starts, barred)]
