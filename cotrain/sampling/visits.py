"""`order: visits`: each visit is drawn at random, with replacement."""

import numpy as np

from cotrain.lazy import cached_property
from cotrain.sampling.golden import golden_fraction
from cotrain.sampling.plan import DEAL, Plan, Turn, Visit


class Visits(Plan):
    def turn(self, position: int) -> Turn:
        lanes, windows = self.lanes, self.windows_per_visit
        round_, lane = divmod(position, lanes)
        # Lanes are staggered, so that visits do not end together and each rank's decoding is spread out.
        cohort = lane % windows
        delay = cohort * max(1, windows // lanes)
        lap, nth = divmod(round_ - delay + windows, windows)
        earlier_lanes = cohort * (lanes // windows) + min(cohort, lanes % windows) + lane // windows
        return Turn(lap * lanes + earlier_lanes, nth, position - nth * lanes)

    def passes(self, position: int) -> np.ndarray:
        """This order has no passes, so: the samples that each dataset was due, over its windows."""
        return self._shares.samples_before(position) / [max(starts.count, 1) for starts in self._starts]

    def _planned(self, turn: Turn) -> Visit:
        fraction = float(golden_fraction(turn.visit + self._deal_offset))
        return self._drawn(self._shares.pick(max(turn.first_position, 0), fraction), turn, attempt=0)

    @cached_property
    def _deal_offset(self) -> int:
        return int(self._generator(DEAL).integers(2**32))
