"""State and action at the model's widths, with their masks, for each kind of instance."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from cotrain.errors import CotrainError

LATENT_COLUMNS = {"lapa": "lapa_action", "dream": "dream_actions"}


@dataclass(frozen=True)
class Masked:
    """Rows of normalised numbers, and which of them are real."""

    values: np.ndarray  # float [rows, width]
    mask: np.ndarray  # bool, broadcastable to `values`

    @classmethod
    def whole(cls, values: np.ndarray) -> Self:
        return cls(values, np.ones(1, bool))

    @classmethod
    def absent(cls, rows: int) -> Self:
        return cls.whole(np.zeros((rows, 0)))

    def padded(self, kind: str, width: int) -> tuple[np.ndarray, np.ndarray]:
        """float32 and bool [rows, width]; zero wherever the mask is false."""
        rows, used = self.values.shape
        check_width(kind, used, width)
        values, mask = np.zeros((rows, width), np.float32), np.zeros((rows, width), bool)
        mask[:, :used] = self.mask
        with np.errstate(over="ignore"):  # refused once it is known that these values reach the model
            values[:, :used] = np.where(self.mask, self.values, 0)
        return values, mask


def check_width(kind: str, used: int, width: int) -> None:
    if used > width:
        raise CotrainError(f"the {kind} is {used} wide, but max_{kind}_dim is {width}. Raise that, or use fewer parts.")


def latent_kind(markers: frozenset[str]) -> str | None:
    """Whether the sample's action is replaced: "lapa", "dream" or None."""
    kinds = [kind for kind in LATENT_COLUMNS if kind in markers]
    if len(kinds) > 1:
        raise CotrainError("it is marked as both LAPA and DREAM. Keep one marker, or one `instance`.")
    return kinds[0] if kinds else None


def latent_action(
    kind: str, columns: Mapping[str, np.ndarray], ordinary: Masked, real_steps: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """The padded action and mask of a LAPA or DREAM sample, from a flat vector [A * width] or from rows [A, any]."""
    column, steps = LATENT_COLUMNS[kind], len(real_steps)
    if column not in columns:
        raise CotrainError(f"it is a {kind.upper()} sample, but has no {column!r}. Add that, or remove the marker.")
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
            f"{column!r} has shape {list(values.shape)}. It must be one vector of {steps * width} numbers "
            f"({steps} steps of max_action_dim {width}), or a vector of at most {width} for each step."
        )
    # As in DreamZero, a flat DREAM vector keeps its numbers where the ordinary action's mask is false.
    values, _ = Masked(values, real_steps[:, None]).padded("action", width)
    if kind == "lapa" and np.abs(values).max() > 1:
        raise CotrainError(f"{column!r} reaches {np.abs(values).max():g}. Normalise LAPA actions to [-1, 1].")
    return values, np.broadcast_to(mask, values.shape).copy()


def segmentation_target(action: Masked) -> tuple[np.ndarray, np.ndarray]:
    """float32 [2] and [1]: the last three numbers of the first row."""
    if action.values.shape[1] < 3:
        raise CotrainError("a segmentation action must end in the target's two numbers and its mask. Add them.")
    last = action.values[0, -3:].astype(np.float32)
    return last[:2], last[2:]
