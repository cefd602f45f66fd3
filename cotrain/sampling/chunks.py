"""One pass over a dataset: a sample for each of its steps, cut into chunks of a visit's size and shuffled."""

import numpy as np

from cotrain.sampling.shuffling import scrambled, shuffled
from cotrain.sampling.windows import Starts

Entry = tuple[int, int]  # a span, and a start in it


class Chunks:
    """A span fills as many whole chunks as it can. What is left of the spans is laid end to end, and cut up too."""

    def __init__(self, starts: Starts, size: int, tile_steps: int) -> None:
        self._starts, self._size, self._tile_steps = starts, size, tile_steps
        self._steps = np.diff(starts.step_totals, prepend=0)
        self._whole, self._left = (np.append(0, counts.cumsum()) for counts in np.divmod(self._steps, size))

    def chunk(self, key: int, number: int) -> list[Entry]:
        """Of the pass that `key` shuffles. Only the last can be short."""
        size, count, whole, left = (
            self._size,
            self._starts.steps // self._size,
            int(self._whole[-1]),
            int(self._left[-1]),
        )
        number = shuffled(key, number, count) if number < count else number
        if number < whole:
            entries = self._of_one_span(key, number)
        else:
            pooled = np.arange((number - whole) * size, min((number - whole + 1) * size, left))
            entries = self._left_over(key, (pooled + scrambled(key, -1) % left) % left)
        order = scrambled(key, -2 - 2 * number)
        return [entries[nth] for nth in sorted(range(len(entries)), key=lambda nth: scrambled(order, nth))]

    def _of_one_span(self, key: int, number: int) -> list[Entry]:
        """The chunks of a tile take its samples in turn, so that each spreads over all of it."""
        span = int(np.searchsorted(self._whole, number, side="right")) - 1
        starts, steps, size = self._starts.by_phase(span), int(self._steps[span]), self._size
        in_a_tile = max(1, self._tile_steps * steps // (self._starts.shape.frame_period * len(starts) * size))
        tile, nth = divmod(number - int(self._whole[span]), in_a_tile)
        in_this_tile = min(in_a_tile, steps // size - tile * in_a_tile)
        return self._spread(key, span, starts, tile * in_a_tile * size + nth + in_this_tile * np.arange(size))

    def _left_over(self, key: int, pooled: np.ndarray) -> list[Entry]:
        spans = np.searchsorted(self._left, pooled, side="right") - 1
        samples = self._steps[spans] - (self._left[spans + 1] - pooled)
        return [
            entry
            for span in dict.fromkeys(spans.tolist())
            for entry in self._spread(key, span, self._starts.by_phase(span), samples[spans == span])
        ]

    def _spread(self, key: int, span: int, starts: np.ndarray, samples: np.ndarray) -> list[Entry]:
        """A span's samples lie evenly over its starts. Which starts get one more changes from pass to pass."""
        offset = scrambled(key, -3 - 2 * span) % len(starts)
        return [(span, start) for start in starts[(samples * len(starts) + offset) // self._steps[span]].tolist()]
