"""Batches of one shape. Runs of positions are dealt to shapes, and each shape's samples to its groups of windows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from cotrain.sampling.sampler import Dealer, Interleaving, Phase, SampleIndex, Sampler, Schedule, level_shares
from cotrain.sampling.shuffle import hash64
from cotrain.sampling.windows import WindowIndex


class Shape(NamedTuple):
    height: int
    width: int
    blocks: int

    def __str__(self) -> str:
        return f"{self.height}x{self.width} with {self.blocks} block(s)"


class Group(NamedTuple):
    """A dataset's windows that have one number of real blocks."""

    dataset: int
    shape: Shape
    starts: WindowIndex
    share: float  # of the dataset's samples


class _RunDealer:
    """Deals positions to groups, so that each run of them from the phase's start has one shape."""

    def __init__(self, groups: Sequence[Group], phase: Phase, key: int) -> None:
        self._first, self._run, self._groups = phase.position, phase.run or 1, len(groups)
        firsts, shares = level_shares(phase.weights, self._first, self._run)
        weights = shares[:, [group.dataset for group in groups]] * [group.share for group in groups]
        shapes = dict.fromkeys(group.shape for group in groups)
        self._members = [[nth for nth, group in enumerate(groups) if group.shape == shape] for shape in shapes]
        runs = [(first - self._first) // self._run for first in firsts]
        self._shapes = Interleaving(runs, np.stack([weights[:, own].sum(axis=1) for own in self._members], 1), key)

        # A shape counts its own samples, so its intervals begin where the phase's have left it.
        begun = np.array([self._shapes.counts(run) for run in runs]) * self._run
        self._within: list[Interleaving] = []
        for shape, own in enumerate(self._members):
            used = np.append(np.diff(begun[:, shape]) > 0, True)
            own_weights = weights[used][:, own]
            own_weights[~own_weights.any(axis=1)] = 1  # it gets no sample there
            self._within.append(Interleaving(begun[used, shape].tolist(), own_weights, hash64(key, shape)))

    def __getitem__(self, position: int) -> tuple[int, int]:
        run, within = divmod(position - self._first, self._run)
        shape, earlier_runs = self._shapes[run]
        member, earlier = self._within[shape][earlier_runs * self._run + within]
        return self._members[shape][member], earlier

    def counts(self, position: int) -> list[int]:
        run, within = divmod(position - self._first, self._run)
        counts, current = np.zeros(self._groups, np.int64), self._shapes[run][0]
        for shape, runs in enumerate(self._shapes.counts(run)):
            counts[self._members[shape]] = self._within[shape].counts(runs * self._run + within * (shape == current))
        return list(counts.tolist())


class ShapeSampler(Sampler):
    """Each group has passes of its own, and is drawn by its size, so a dataset's groups end their passes together."""

    def __init__(
        self, starts: Sequence[WindowIndex], groups: Sequence[Group], phases: Sequence[Phase], seed: int
    ) -> None:
        super().__init__(starts, phases, seed)
        self._groups = groups

    def __getitem__(self, position: int) -> SampleIndex:
        phase, dealer = self._phase_at(position)
        number, earlier = dealer[position]
        group = self._groups[number]
        nth = self._taken_before(phase, group) + earlier
        return self._window(position, group.dataset, group.starts, nth, hash64(group.dataset, group.shape.blocks))

    def taken(self, position: int) -> list[int]:
        return list(map(sum, self._taken_by_blocks(position)))

    def reweighted(self, position: int, weights: Sequence[Schedule]) -> Self:
        return self._restarted(position, weights, self.phases[-1].run)

    def for_batches(self, position: int, size: int) -> Self:
        """Batches that divide the runs go on in the same order. Others begin a phase with runs of their own size."""
        last = self.phases[-1]
        if not all(phase.run for phase in self.phases):
            sized = self._with_phases([replace(phase, run=phase.run or size) for phase in self.phases])
            return sized.for_batches(position, size)
        fits = not (last.run % size or (position - last.position) % size) if position else last.run == size
        return self if fits else self._restarted(position, last.weights, size)

    def _restarted(self, position: int, weights: Sequence[Schedule], run: int) -> Self:
        by_blocks = self._taken_by_blocks(position)
        return self._followed_by(Phase(position, weights, list(map(sum, by_blocks)), run, by_blocks))

    def _taken_by_blocks(self, position: int) -> list[list[int]]:
        phase, dealer = self._phase_at(position)
        taken = [[0] * starts.shape.window.blocks for starts in self._starts]
        for group, since in zip(self._groups, dealer.counts(position), strict=True):
            taken[group.dataset][group.shape.blocks - 1] = self._taken_before(phase, group) + since
        return taken

    @staticmethod
    def _taken_before(phase: Phase, group: Group) -> int:
        """In proportion, where the phase was begun with other batching or other blocks."""
        known = phase.taken_by_blocks[group.dataset] if phase.taken_by_blocks else ()
        is_known = len(known) == group.starts.shape.window.blocks
        return known[group.shape.blocks - 1] if is_known else round(phase.taken[group.dataset] * group.share)

    def _dealer(self, phase: Phase, key: int) -> Dealer:
        return _RunDealer(self._groups, phase, key)
