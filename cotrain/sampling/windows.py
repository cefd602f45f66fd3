"""Which rows a window covers, and where in a dataset windows may start."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self, TypeVar

import numpy as np

from cotrain.formats.episode_index import EpisodeIndex
from cotrain.recipe.sample_format import Offsets, Window
from cotrain.sampling.shuffle import hash64

Row = TypeVar("Row", int, np.ndarray)


class WindowRows(NamedTuple):
    """The rows of its episode that one window shows."""

    steps: np.ndarray  # int64 [A + 1]: each step's row, repeating the last real one
    real_steps: np.ndarray  # bool [A + 1]
    history: np.ndarray  # int64 [N]: row 0 where it would lie before the episode. Under `offsets`, of the other steps
    real_history: np.ndarray  # bool [N]
    numbers: np.ndarray  # int64 [A + N]: those steps, counted from the start
    pictures: np.ndarray  # int64 [T + C]: the rows of its frames, and then of the history and the goal
    real_frames: np.ndarray  # bool [T]


@dataclass(frozen=True)
class WindowShape:
    """A window, in the rows of one dataset."""

    window: Window
    rows_per_step: float
    offsets: np.ndarray  # int64 [A + 1]: each step's row, counted from the start
    history_offsets: np.ndarray  # int64 [N]
    actionless: int  # rows at an episode's end that have no action

    @classmethod
    def of(cls, window: Window, rows_per_step: float = 1.0, actionless: int = 0) -> Self:
        """At another rate than the dataset's, each step takes the nearest row, so pictures and numbers still agree."""
        rows = (_nearest_rows(np.array(steps), rows_per_step) for steps in (range(window.steps + 1), window.history))
        return cls(window, rows_per_step, next(rows), next(rows), actionless)

    @property
    def falls_between_rows(self) -> bool:
        return abs(self.rows_per_step - round(self.rows_per_step)) * self.window.steps >= 0.5

    @property
    def last_block(self) -> int:
        return int(self.offsets[-1 - self.window.block_steps])

    @property
    def short_treatment(self) -> str:
        return "left out" if self.window.short == "drop" else "padded"

    def start_ends(self, index: EpisodeIndex) -> np.ndarray:
        """int64 [S]: one past the last start of a whole window, or of `min_blocks`. A short span has none."""
        stops = index.span_stops
        if self.window.min_blocks == 0:
            skipped = self.rows_in(self.window.offsets.skip_last if self.window.offsets else 0)
            return np.minimum(stops, index.lengths[index.span_episodes] - max(skipped, self.actionless))
        ends = np.minimum(stops - self.last_block, index.lengths[index.span_episodes] - self.offsets[-1])
        if self.window.min_blocks is None:
            return ends
        return np.maximum(ends, stops - self.offsets[self.window.min_blocks * self.window.block_steps])

    @property
    def block_starts(self) -> np.ndarray:
        """int64 [K]: each block's first row, counted from the start."""
        return self.offsets[: -1 : self.window.block_steps]

    def rows_in(self, steps: int) -> int:
        return int(_nearest_rows(np.array(steps), self.rows_per_step))

    def stop(self, start: Row, span_stop: Row, length: Row) -> Row:
        """A window whose blocks all start in its instruction's span may finish after it. Any other stops with it."""
        return span_stop + (length - span_stop) * (start + self.last_block < span_stop)

    def rows(self, start: int, span_stop: int, length: int, goal_draw: float = 1.0) -> WindowRows:
        """`goal_draw`, in [0, 1], says where in its range a goal lies."""
        if self.window.offsets:
            return self._rows_at(self.window.offsets, start, length)
        stop, stride = self.stop(start, span_stop, length), self.window.frame_stride
        rows, history = start + self.offsets, start + self.history_offsets
        goal = np.minimum(start + self._goal_offsets(goal_draw, span_stop), span_stop - 1)
        steps, is_real, past = np.minimum(rows, stop - 1), rows < stop, np.maximum(history, 0)
        numbers = np.array([*range(self.window.steps), *self.window.history])
        pictures = np.concatenate([steps[::stride], past, goal])
        return WindowRows(steps, is_real, past, history >= 0, numbers, pictures, is_real[::stride])

    def _rows_at(self, offsets: Offsets, start: int, length: int) -> WindowRows:
        """A step outside the episode is its nearest inside, and so has a value. A new instruction ends nothing."""

        def inside(steps: Sequence[int], last_row: int) -> np.ndarray:
            first, last = (int(rows / self.rows_per_step) for rows in (-start, max(last_row - start, 0)))
            return np.clip(np.array(steps, np.int64), first, last)

        block = inside(range(self.window.steps + 1), length - 1 - self.actionless)
        others = inside([*offsets.earlier_actions, *offsets.states], length - 1)
        frames = inside(offsets.frames, length - 1)
        steps, history, pictures = (start + _nearest_rows(one, self.rows_per_step) for one in (block, others, frames))
        numbers, is_shown = np.append(block[:-1], others), frames == offsets.frames
        return WindowRows(
            steps, np.ones(len(steps), bool), history, np.ones(len(history), bool), numbers, pictures, is_shown
        )

    def _goal_offsets(self, draw: float, farthest: int) -> np.ndarray:
        goal = self.window.goal
        if goal is None or goal == "last":
            return np.full(int(goal is not None), farthest)
        least, most = (goal, goal) if isinstance(goal, int) else goal
        return _nearest_rows(np.array([min(least + int(draw * (most - least + 1)), most)]), self.rows_per_step)


def _nearest_rows(steps: np.ndarray, rows_per_step: float) -> np.ndarray:
    return np.floor(steps * rows_per_step + 0.5).astype(np.int64)


def _totals(samples: np.ndarray, repeats: np.ndarray | float) -> np.ndarray:
    """int64 [S]: the running total. Only what is added is rounded, so no span gets fewer than it had."""
    return samples.cumsum() + np.rint((samples * (repeats - 1)).cumsum()).astype(np.int64)


class StoredSet(NamedTuple):
    """The windows that a store of latents holds."""

    every: int  # of a span's valid starts, every so many
    augmentations: int  # of each; with none, it is stored once, as evaluation shows it
    late_starts: bool = True  # whether short spans have them

    def __str__(self) -> str:
        each = f"{self.augmentations} augmentation(s) of each" if self.augmentations else "with no augmentation"
        return f"1 start in {self.every}, {each}"

    @property
    def numbers(self) -> range:
        """Of each start's augmentations, where 0 is the evaluation view."""
        return range(1, self.augmentations + 1) if self.augmentations else range(1)


@dataclass(frozen=True)
class WindowIndex:
    """The valid starts of some of a dataset's episodes, as S spans that each have at least one."""

    shape: WindowShape
    spans: np.ndarray  # int64 [S]: as the index counts them
    episodes: np.ndarray  # int64 [S]: likewise
    firsts: np.ndarray  # int64 [S]: the first row
    counts: np.ndarray  # int64 [S]: so many of the rows from there that are not barred are starts
    step_totals: np.ndarray  # int64 [S]: the running total of the spans' samples in a pass
    barred: Mapping[int, np.ndarray]
    rows: int  # that are not barred, which is the dataset's size
    short_spans: int  # too short for a whole window: padded, or dropped
    short_share: float  # of the rows, in those spans
    stored: StoredSet = StoredSet(1, 0)  # noqa: RUF009 - a tuple
    repeats: np.ndarray | float = 1.0  # float64 [S]: how many times more often `balance` makes each span come
    balance: tuple[int, float, float] = (1, 1.0, 1.0)  # its groups, and the largest one's share before and after
    skips: np.ndarray | None = None  # int64 [S]: the earlier starts of each span, which another index has

    @classmethod
    def of(cls, index: EpisodeIndex, chosen: np.ndarray, shape: WindowShape, *, late_starts: bool = True) -> Self:
        """`chosen` is bool [E]. A span gets a sample in each pass for every row of it that is not barred.

        With `late_starts`, a span that cannot give a whole window at every phase of a block also starts at each row of
        its first block from which a block remains. Otherwise a model would only ever see it from its first row.
        """
        keep, window = chosen[index.span_episodes], shape.window
        episodes, firsts, stops = index.span_episodes[keep], index.span_starts[keep], index.span_stops[keep]
        ends = shape.start_ends(index)[keep]
        is_short, is_padded = ends <= firsts, window.short != "drop"
        if window.min_blocks == 0:  # each start comes once in a pass, and there are no others
            firsts = np.maximum(firsts, shape.rows_in(window.offsets.skip_first if window.offsets else 0))
            stops = ends = np.maximum(ends, firsts)
            is_short, late_starts = np.zeros_like(is_short), False
        ends = np.where(is_short, firsts + is_padded, ends)
        if late_starts and is_padded:
            block = shape.offsets[window.block_steps]
            late_ends = np.maximum(ends, np.minimum(firsts + block, stops - block))
            ends = np.where(is_short | (window.min_blocks is None), late_ends, ends)
        steps, counts = stops - firsts, ends - firsts
        short_share = float(steps[is_short].sum() / max(steps.sum(), 1))
        for episode, rows in index.barred_starts.items():
            spans = slice(*np.searchsorted(episodes, [episode, episode + 1]))
            before = np.searchsorted(rows, firsts[spans])
            steps[spans] -= np.searchsorted(rows, stops[spans]) - before
            counts[spans] -= np.searchsorted(rows, ends[spans]) - before
        if late_starts and is_padded:
            counts[is_short & (counts == 0) & (steps > 0)] = 1  # its first allowed row
        usable = counts > 0
        in_use = (
            np.flatnonzero(keep)[usable],
            episodes[usable],
            firsts[usable],
            counts[usable],
            np.cumsum(steps[usable]),
        )
        return cls(shape, *in_use, index.barred_starts, int(steps[usable].sum()), int(is_short.sum()), short_share)

    def balanced(self, groups: np.ndarray, power: float) -> Self:
        """`groups` is int64 [S]. The largest comes as often as before and the others more, so no window is left out."""
        steps = np.diff(self.step_totals, prepend=0)
        sizes = np.bincount(groups, steps)
        repeats = (sizes[groups] / sizes.max()) ** (power - 1)
        totals = _totals(steps, repeats)
        balance = int(np.count_nonzero(sizes)), sizes.max() / self.steps, sizes.max() / totals[-1]
        return replace(self, step_totals=totals, repeats=repeats, balance=balance)

    def thinned(self, stored: StoredSet) -> Self:
        """Only the stored windows, so that a pass gives each once."""
        counts = -(-self.counts // stored.every)
        return replace(
            self, counts=counts, step_totals=_totals(counts * len(stored.numbers), self.repeats), stored=stored
        )

    def by_real_blocks(self, index: EpisodeIndex) -> list[Self]:
        """Its windows with 1, 2 and up to K blocks that start in their span. Together they have its samples."""
        samples = np.diff(self.step_totals, prepend=0)
        # For each block, how many of a span's starts are early enough to reach it.
        reaching = [self._starts_before(index.span_stops[self.spans] - row) for row in self.shape.block_starts]
        parts = []
        for stop, first in pairwise([*reaching, np.zeros_like(self.counts)]):
            used = stop > first
            shares = (samples * stop // self.counts - samples * first // self.counts)[used]
            own = {name: getattr(self, name)[used] for name in ("spans", "episodes", "firsts")}
            parts.append(
                replace(self, **own, counts=(stop - first)[used], step_totals=shares.cumsum(), skips=first[used])
            )
        return parts

    def _starts_before(self, rows: np.ndarray) -> np.ndarray:
        """int64 [S], for a row of each span."""
        allowed = rows - self.firsts
        for episode, barred in self.barred.items():
            spans = slice(*np.searchsorted(self.episodes, [episode, episode + 1]))
            allowed[spans] -= barred.searchsorted(rows[spans]) - barred.searchsorted(self.firsts[spans])
        return np.clip(-(-allowed // self.stored.every), 0, self.counts)

    @property
    def count(self) -> int:
        """Of its windows."""
        return int(self.counts.sum()) * len(self.stored.numbers)

    @property
    def steps(self) -> int:
        """The samples in a pass."""
        return self.step_totals.item(-1) if len(self.step_totals) else 0

    def window(self, sample: int, key: int) -> tuple[int, int, int]:
        """The episode, start and stored augmentation of one of a pass's samples, counted before they are shuffled.

        A span's samples lie evenly over its windows. `key` decides which get one more.
        """
        span = int(self.step_totals.searchsorted(sample, "right"))
        before = self.step_totals.item(span - 1) if span else 0
        augmentations = self.stored.numbers
        windows, samples = self.counts.item(span) * len(augmentations), self.step_totals.item(span) - before
        number = ((sample - before) * windows + hash64(key, -1 - span) % windows) // samples
        nth, augmentation = divmod(number, len(augmentations))
        return self.episodes.item(span), int(self._start(span, nth)), augmentations[augmentation]

    def windows(self) -> np.ndarray:
        """int64 [count, 3]: each one's episode, start and stored augmentation."""
        starts = [self._start(span, np.arange(count)) for span, count in enumerate(self.counts)]
        pairs = np.column_stack([self.episodes.repeat(self.counts), np.concatenate([np.zeros(0, np.int64), *starts])])
        augmentations = self.stored.numbers
        return np.column_stack([pairs.repeat(len(augmentations), axis=0), np.tile(augmentations, len(pairs))])

    def evenly(self, most: int) -> list[tuple[int, int]]:
        """(episode, start) of windows that do not overlap within a span, thinned evenly to `most`."""
        stride = max(1, int(self.shape.offsets[-1]))
        counts = -(-self.counts // stride)
        totals, total = np.cumsum(counts), int(counts.sum())
        picks = (np.arange(min(most, total)) * 2 + 1) * total // (2 * min(most, total) or 1)
        spans = np.searchsorted(totals, picks, side="right")
        within = picks - (totals - counts)[spans]
        return [
            (int(self.episodes[span]), int(self._start(span, nth * stride)))
            for span, nth in zip(spans, within, strict=True)
        ]

    def _start(self, span: int, nth: Row) -> Row:
        skipped = 0 if self.skips is None else self.skips.item(span)
        first, allowed = self.firsts.item(span), (skipped + nth) * self.stored.every
        barred = self.barred.get(self.episodes.item(span))
        if barred is None:
            return first + allowed
        barred = barred[barred.searchsorted(first) :]
        allowed_before = barred - first - np.arange(len(barred))
        return first + allowed + allowed_before.searchsorted(allowed, "right")
