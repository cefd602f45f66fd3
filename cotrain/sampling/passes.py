"""`order: passes`: each dataset is gone through in shuffled passes.

A pass ends at an exact position, when many visits are part way through. So a pass hands out its samples visit by visit,
to each as many as it has windows inside the pass.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TypeVar

import numpy as np

from cotrain.recipe.mixture import Sampling
from cotrain.sampling.chunks import Chunks, Entry
from cotrain.sampling.dealing import Dealer
from cotrain.sampling.plan import DEAL, PASS, Plan, Turn, Visit
from cotrain.sampling.shares import Shares
from cotrain.sampling.shuffling import scrambled
from cotrain.sampling.windows import Starts

Result = TypeVar("Result")
_MOST_KEPT = 4096


class _Remembered(dict[tuple[int, ...], Result]):
    """A function's results by its arguments, as a small dataset's passes ask for the same ones over and over."""

    def __init__(self, function: Callable[..., Result]) -> None:
        self._function = function

    def __missing__(self, arguments: tuple[int, ...]) -> Result:
        if len(self) > _MOST_KEPT:
            self.clear()
        result = self[arguments] = self._function(*arguments)
        return result


class Passes(Plan):
    def __init__(self, starts: Sequence[Starts], shares: Shares, sampling: Sampling, *, seed: int, lanes: int) -> None:
        super().__init__(starts, shares, sampling, seed=seed, lanes=lanes)
        windows = self.windows_per_visit
        self._dealer = Dealer(shares, scrambled(seed, DEAL), windows_per_visit=windows, visits_before_start=lanes)
        self._chunks = [Chunks(one, windows, sampling.tile_steps) for one in starts]
        self._counts, self._entries = _Remembered(self._count), _Remembered(self._chunk)
        self._before_start = [sum(self._progress(dataset, 0)) for dataset in range(len(starts))]
        self._beginnings: dict[tuple[int, int], list[int]] = {}

    def turn(self, position: int) -> Turn:
        lanes, windows = self.lanes, self.windows_per_visit
        round_, lane = divmod(position, lanes)
        # Lanes begin their visits in staggered rounds, so that decoding is spread out and the visits keep their order.
        lap, nth = divmod(round_ - lane * windows // lanes + windows, windows)
        return Turn(lap * lanes + lane, nth, position - nth * lanes)

    def passes(self, position: int) -> np.ndarray:
        return np.array([self._taken(at, position) / max(one.steps, 1) for at, one in enumerate(self._starts)])

    def _planned(self, turn: Turn) -> Visit:
        dataset, size = self._dealer.dataset(turn.visit), self.windows_per_visit
        episodes, steps = self._starts[dataset].episodes, self._starts[dataset].steps
        positions = range(turn.first_position, turn.first_position + size * self.lanes, self.lanes)
        joined = positions[bisect_left(positions, 0) :]
        first, last = (self._taken(dataset, position) // steps for position in (joined[0], joined[-1]))
        in_pass = [first if first == last else self._taken(dataset, position) // steps for position in joined]

        windows = [(-1, -1, -1)] * (size - len(joined))  # before position 0
        stretches: dict[tuple[int, int, int], int] = {}
        for number, group in groupby(in_pass):
            key = scrambled(scrambled(scrambled(self._seed, PASS), dataset), number)
            sample = self._first_sample(dataset, turn, number, joined, (first, last))
            samples = [divmod((sample + nth) % steps, size) for nth, _ in enumerate(group)]
            for chunk, nth in samples:
                span, start = self._entries[dataset, key, chunk][nth]
                windows.append(
                    (int(episodes[span]), start, stretches.setdefault((number, chunk, span), len(stretches)))
                )
        return Visit(dataset, *(list(column) for column in zip(*windows, strict=True)))

    def _first_sample(self, dataset: int, turn: Turn, number: int, joined: range, passes: tuple[int, int]) -> int:
        """Where a visit's windows begin in pass `number`. `passes` are those of its first and its last window."""
        size, earlier = self.windows_per_visit, self._dealer.count(dataset, turn.visit)
        before_pass = number * self._starts[dataset].steps + self._before_start[dataset]

        def before(number: int) -> int:
            """How many windows of the dataset's earlier visits come before a pass that begins during this visit."""
            return sum(min(earlier, count) for count in self._progress_at_pass(dataset, number, joined))

        begun = before_pass if number == passes[0] and turn.first_position >= 0 else before(number)
        ended = earlier * size if number == passes[1] else before(number + 1)
        # The remainder lines the visits that lie wholly inside the pass up with its chunks.
        return ended - begun + before_pass % size

    def _progress_at_pass(self, dataset: int, number: int, during: range) -> list[int]:
        if (dataset, number) not in self._beginnings:
            if len(self._beginnings) > _MOST_KEPT:
                self._beginnings.clear()
            samples = number * self._starts[dataset].steps
            position = bisect_left(
                range(during[-1]), samples, max(during[0] - self.lanes, 0), key=lambda at: self._taken(dataset, at)
            )
            self._beginnings[dataset, number] = self._progress(dataset, position)
        return self._beginnings[dataset, number]

    def _taken(self, dataset: int, position: int) -> int:
        """How many of the samples before a position are the dataset's."""
        return sum(self._progress(dataset, position)) - self._before_start[dataset]

    def _progress(self, dataset: int, position: int) -> list[int]:
        """For each n: how many of the dataset's visits have had their n-th window before a position."""
        earlier = range(position, position - self.windows_per_visit * self.lanes, -self.lanes)
        return [self._counts[dataset, at] for at in earlier]

    def _count(self, dataset: int, position: int) -> int:
        return self._dealer.count(dataset, self._visits_begun(position))

    def _chunk(self, dataset: int, key: int, number: int) -> list[Entry]:
        return self._chunks[dataset].chunk(key, number)

    def _visits_begun(self, position: int) -> int:
        lanes, windows = self.lanes, self.windows_per_visit
        round_, lane = divmod(position, lanes)
        lap, stagger = divmod(round_ + windows, windows)
        first, stop = (-(-at * lanes // windows) for at in (stagger, stagger + 1))  # the lanes that begin in this round
        return lap * lanes + min(max(lane, first), stop)
