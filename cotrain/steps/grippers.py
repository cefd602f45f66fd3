"""Steps that make grippers with different units agree."""

from typing import Self

import numpy as np
from pydantic import PositiveFloat, model_validator

from cotrain.recipe.embodiment import Fraction
from cotrain.steps.space import PartSpec
from cotrain.steps.step import PartStep, register_step


@register_step("gripper_fraction")
class GripperFraction(PartStep):
    """0 when closed and 1 when open, whichever reading is larger. Loses how far a reading lay beyond either."""

    closed: float
    open: float

    @model_validator(mode="after")
    def _has_a_range(self) -> Self:
        if self.closed == self.open:
            raise ValueError("`closed` and `open` must differ")
        return self

    def encode(self, values: np.ndarray) -> np.ndarray:
        return np.clip((values - self.closed) / (self.open - self.closed), 0, 1)

    def decode(self, values: np.ndarray) -> np.ndarray:
        return self.closed + values * (self.open - self.closed)


@register_step("snap_gripper")
class SnapGripper(PartStep):
    """`width` above `threshold` times `width`, else 0. Loses every opening in between, so decoding snaps too."""

    width: PositiveFloat = 1.0
    threshold: Fraction = 0.5

    def describe(self, part: PartSpec, dims: list[int]) -> PartSpec:
        return part.with_dimensions(dims, bounds=(0.0, self.width))

    def encode(self, values: np.ndarray) -> np.ndarray:
        return np.where(values > self.threshold * self.width, self.width, 0.0)

    def decode(self, values: np.ndarray) -> np.ndarray:
        # The model learnt two values, so its prediction goes to the nearer one.
        return np.where(values > self.width / 2, self.width, 0.0)
