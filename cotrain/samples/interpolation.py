"""State and action at steps that fall between two rows."""

from collections.abc import Sequence

import numpy as np

from cotrain.recipe.embodiment import Part
from cotrain.steps.space import Parts


def interpolated(parts: Sequence[Part], nearest: Parts, other: Parts, distance: np.ndarray) -> dict[str, np.ndarray]:
    """Parts [N, width], moved from each step's nearest row towards the other by `distance`, float64 [N] in rows.

    Deltas and rotations keep the nearest row. So does a number that jumps across zero by over π: a wrapping angle.
    """
    moved = dict(nearest)
    for name in (part.name for part in parts if part.absolute and not part.rotation):
        gap = other[name] - nearest[name]
        stays = (distance[:, None] == 0) | ((abs(gap) > np.pi) & (other[name] * nearest[name] < 0))
        moved[name] = np.where(stays, nearest[name], nearest[name] + distance[:, None] * gap)
    return moved
