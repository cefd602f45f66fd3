"""State and action at steps that fall between two rows."""

from collections.abc import Sequence

import numpy as np

from cotrain.recipe.embodiment import Part
from cotrain.steps.space import Parts

_TURNS = (2 * np.pi, 360.0)
_RESPELT = 0.5  # no hand turns so far between two rows


def interpolated(parts: Sequence[Part], nearest: Parts, other: Parts, distance: np.ndarray) -> dict[str, np.ndarray]:
    """Parts [N, width], moved from each step's nearest row towards the other by `distance`, float64 [N] in rows.

    Deltas keep the nearest row. So does an angle where it wraps, and a rotation where its spelling jumps.
    """
    moved = dict(nearest)
    for part in (part for part in parts if part.absolute):
        near, far = nearest[part.name], other[part.name]
        jumps = (abs(far - near) > _RESPELT).any(axis=1, keepdims=True) if part.rotation else _wraps(near, far)
        moved[part.name] = np.where(jumps | (distance[:, None] == 0), near, near + distance[:, None] * (far - near))
    return moved


def _wraps(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Where two numbers are about a full turn apart, in radians or degrees: around 0, or at 0 and the turn."""
    gap, size = abs(other - one), np.maximum(abs(one), abs(other))
    return np.logical_or.reduce([(gap > 0.75 * turn) & (np.maximum(gap, size) < 1.01 * turn) for turn in _TURNS])
