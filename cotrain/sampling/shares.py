"""Each dataset's share of the samples, at each position of the stream."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from cotrain.errors import CotrainError


@dataclass(frozen=True)
class Shares:
    """Weights that are linear between given positions, and level outside them."""

    positions: np.ndarray  # float64 [M], rising from 0
    weights: np.ndarray  # float64 [M, datasets]

    @classmethod
    def of(cls, schedules: Sequence[Mapping[int, float]], names: Sequence[str]) -> Self:
        """For each dataset, its weight by position."""
        positions = np.array(sorted({0, *(position for schedule in schedules for position in schedule)}), np.float64)
        columns = [np.interp(positions, *np.array(sorted(schedule.items()), np.float64).T) for schedule in schedules]
        weights = np.stack(columns, axis=1)
        if not weights.any(axis=1).all():
            where = f" at position {positions[~weights.any(axis=1)][0]:.0f}" if len(positions) > 1 else ""
            raise CotrainError(
                f"The weights of {', '.join(names)} are all zero{where}.", "Give one a `weight` above 0."
            )
        return cls(positions, weights / weights.max())

    def at(self, position: float) -> np.ndarray:
        """float64 [datasets], summing to 1."""
        knot = float(np.interp(position, self.positions, np.arange(len(self.positions))))
        before, after = self.weights[int(knot)], self.weights[int(np.ceil(knot))]
        weights = before + (after - before) * (knot % 1)
        return weights / weights.sum()

    def pick(self, position: int, fraction: float) -> int:
        """The dataset whose stretch of [0, 1) holds `fraction`."""
        edges = self.at(position).cumsum()
        return int(np.searchsorted(edges / edges[-1], fraction, side="right"))

    def samples_before(self, position: int) -> np.ndarray:
        """float64 [datasets]: how many of the samples before `position` each was due."""
        edges = np.union1d(np.linspace(0, position, 65), self.positions[self.positions < position])
        middles, spans = (edges[1:] + edges[:-1]) / 2, np.diff(edges)
        return sum((span * self.at(middle) for middle, span in zip(middles, spans, strict=True)), 0 * self.at(0))
