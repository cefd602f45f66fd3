"""Steps that make arms and grippers agree: canonical layouts, units, and regrouped parts."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, Self

import numpy as np
from pydantic import PositiveFloat, model_validator

from cotrain.errors import CotrainError
from cotrain.recipe.embodiment import Fraction
from cotrain.steps.base import PartNames, PartStep, TwoSidedStep, register_step
from cotrain.steps.space import Dimension, Item, Motion, Parts, PartSpec, Space

_MOST_JOINTS = 7


class _ArmLayout(TwoSidedStep):
    """The named parts come first, at fixed widths and under their own names. Any other parts follow."""

    mirror: Literal[1, -1] | tuple[float, ...] | None = None
    """Where the action has several finger columns: each further one is the first times this, or times its entry."""

    @abstractmethod
    def widths(self) -> list[tuple[str, int]]:
        """Each part and its width in the layout, in order. Grippers are 1 wide."""

    def bind(self, space: Space) -> Space:
        widths = dict(self.widths())
        if len(widths) < len(self.widths()):
            raise CotrainError("one part is named twice.", "Give each arm's joints and gripper a part of their own.")
        result = space
        for kind in self.kinds:
            fitted = {}
            for name, width in widths.items():
                part = space.part(kind, name)
                if width > 1 and part.width > _MOST_JOINTS:
                    raise CotrainError(
                        f"{name!r} is {part.width} wide, but an arm has at most {_MOST_JOINTS} joints.",
                        "Narrow its slice.",
                    )
                if kind == "action" and part.width > width:
                    self._check_restorable(name, width, space)
                dimensions = (part.dimensions + (Dimension(real=False),) * width)[:width]
                fitted[name] = replace(part, dimensions=dimensions)
            others = {name: part for name, part in space[kind].items() if name not in fitted}
            result = result.with_only(kind, fitted | others)
        return result

    def forward(self, motion: Motion, space: Space) -> Motion:
        for kind in self.kinds:
            fitted = {}
            for name, width in self.widths():
                values = motion[kind][name][..., :width]
                fitted[name] = np.concatenate([values, np.zeros((*values.shape[:-1], width - values.shape[-1]))], -1)
            motion = motion.with_parts(kind, fitted)
        return motion

    def inverse(self, action: Parts, state: Parts, space: Space) -> Parts:
        restored = dict(action)
        for name, width in self.widths() if "action" in self.kinds else []:
            part, values = space.action[name], action[name]
            if part.width <= width:
                restored[name] = values[..., : part.width]
                continue
            if width == 1:
                dropped = values * np.full(part.width - 1, self.mirror)
            elif _rests_at_zero(space, name):
                dropped = np.zeros_like(values[..., :1])
            else:
                dropped = np.broadcast_to(state[name][:, None, width:], values[..., :1].shape)
            restored[name] = np.concatenate([values, dropped], axis=-1)
        return restored

    def _check_restorable(self, name: str, width: int, space: Space) -> None:
        others = space.action[name].width - 1
        if width == 1 and (self.mirror is None or np.shape(self.mirror) not in ((), (others,))):
            raise CotrainError(
                f"the action's {name!r} has {others + 1} finger columns, and decoding must rebuild all but the first.",
                "Set `mirror: -1` if they are minus the first, `mirror: 1` if they are equal, "
                f"or list the {others} factor(s).",
            )
        if width > 1 and not _rests_at_zero(space, name) and space.part("state", name).width != _MOST_JOINTS:
            raise CotrainError(
                f"the seventh joint of {name!r} is held at its state, which lacks it.", "Widen the state."
            )


def _rests_at_zero(space: Space, name: str) -> bool:
    """Whether an action of zero leaves the part's last joint where it is."""
    return space.action[name].dimensions[-1].relative or not space.action[name].absolute


@register_step("single_arm")
class SingleArm(_ArmLayout):
    """8 wide: 7 joints, then the gripper. Missing joints are zero and masked. Loses further fingers' own motion."""

    joints: str
    gripper: str

    def widths(self) -> list[tuple[str, int]]:
        return [(self.joints, 7), (self.gripper, 1)]


@register_step("dual_arm")
class DualArm(_ArmLayout):
    """14 wide: 6 joints and the gripper, left then right. Also loses a seventh joint, which decoding holds still."""

    left_joints: str
    left_gripper: str
    right_joints: str
    right_gripper: str

    def widths(self) -> list[tuple[str, int]]:
        return [(self.left_joints, 6), (self.left_gripper, 1), (self.right_joints, 6), (self.right_gripper, 1)]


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


@register_step("compose")
class Compose(TwoSidedStep):
    """Concatenate parts into one, which takes the place of the earliest. Loses nothing."""

    parts: PartNames
    into: str

    def bind(self, space: Space) -> Space:
        for kind in self.kinds:
            members = [space.part(kind, name) for name in self.parts]
            if self.into in space[kind] and self.into not in self.parts:
                raise CotrainError(f"`into` {self.into!r} names another part.", "Choose a new name.")
            dimensions = tuple(dimension for member in members for dimension in member.dimensions)
            whole = PartSpec(dimensions, absolute=all(member.absolute for member in members))
            space = space.with_only(kind, self._replaced(space[kind], whole))
        return space

    def forward(self, motion: Motion, space: Space) -> Motion:
        for kind in self.kinds:
            whole = np.concatenate([motion[kind][name] for name in self.parts], axis=-1)
            motion = motion.with_only(kind, self._replaced(motion[kind], whole))
        return motion

    def inverse(self, action: Parts, state: Parts, space: Space) -> Parts:
        if "action" not in self.kinds:
            return action
        members = Space({}, {name: space.action[name] for name in self.parts})
        return {**action, **members.split("action", action[self.into])}

    def _replaced(self, parts: Mapping[str, Item], whole: Item) -> dict[str, Item]:
        return dict((self.into, whole) if name in self.parts else (name, part) for name, part in parts.items())
