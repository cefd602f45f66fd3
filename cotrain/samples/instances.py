"""The actions of LAPA, DREAM and segmentation samples."""

from collections.abc import Mapping

import numpy as np

from cotrain.errors import CotrainError
from cotrain.recipe.embodiment import PSEUDO_ACTION_COLUMNS
from cotrain.steps.masked import Masked


def pseudo_action_kind(markers: frozenset[str]) -> str | None:
    """Whether the sample's action is replaced: "lapa", "dream" or None."""
    kinds = [kind for kind in PSEUDO_ACTION_COLUMNS if kind in markers]
    if len(kinds) > 1:
        raise CotrainError("it is marked as both LAPA and DREAM.", "Keep one marker, or one `instance`.")
    return kinds[0] if kinds else None


def pseudo_action(
    kind: str, columns: Mapping[str, np.ndarray], ordinary: Masked, real_steps: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """The padded action and mask of a LAPA or DREAM sample, from a flat vector [A * width] or from rows [A, any]."""
    column, steps = PSEUDO_ACTION_COLUMNS[kind], len(real_steps)
    if column not in columns:
        raise CotrainError(f"it is a {kind.upper()} sample, but has no {column!r}.", "Add that, or remove the marker.")
    values = columns[column]
    mask = real_steps[:, None]
    if values.shape in ((steps * width,), (1, steps * width)):
        values = values.reshape(steps, width)
        if kind == "dream" and ordinary.values.size:
            mask = mask & ordinary.padded("action", width)[1]
    elif values.ndim == 2 and len(values) == steps and values.shape[1] <= width:
        values, mask = Masked(values, mask).padded("action", width)
    else:
        raise CotrainError(
            f"{column!r} has shape {list(values.shape)}.",
            f"It must be one vector of {steps * width} numbers ({steps} steps of max_action_dim {width}), "
            f"or a vector of at most {width} for each step.",
        )
    # As in DreamZero, a flat DREAM vector keeps its numbers where the ordinary action's mask is false.
    values, _ = Masked(values, real_steps[:, None]).padded("action", width)
    if kind == "lapa" and np.abs(values).max() > 1:
        raise CotrainError(f"{column!r} reaches {np.abs(values).max():g}.", "Normalise LAPA actions to [-1, 1].")
    return values, np.broadcast_to(mask, values.shape).copy()


def segmentation_target(action: Masked) -> tuple[np.ndarray, np.ndarray]:
    """float32 [2] and [1]: the last three numbers of the first row."""
    if action.values.shape[1] < 3:
        raise CotrainError("a segmentation action must end in the target's two numbers and its mask.", "Add them.")
    last = action.values[0, -3:].astype(np.float32)
    return last[:2], last[2:]
