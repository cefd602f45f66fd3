"""Changes of a pose's frame, and dropping the poses that served only as a frame."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, model_validator

from cotrain.errors import CotrainError, listing
from cotrain.recipe.embodiment import BOTTOM_ROW
from cotrain.steps.base import PartNames, Step, TwoSidedStep, register_step
from cotrain.steps.rotations import from_matrices, rotation_of, to_matrices
from cotrain.steps.space import Kind, Motion, Parts, PartSpec, Space

Matrix = tuple[tuple[float, ...], ...]


def _rigid(given: Matrix) -> Matrix:
    if {len(given), *map(len, given)} not in ({3}, {4}):
        raise ValueError("give the rows of a 3×3 rotation, or of a 4×4 pose")
    turn = np.array(given)[:3, :3]
    if (
        not np.allclose(turn.T @ turn, np.eye(3), atol=1e-3)
        or np.linalg.det(turn) < 0
        or given[3:] not in ((), (BOTTOM_ROW,))
    ):
        raise ValueError("it must be a rotation, with any translation in its last column and a last row of 0, 0, 0, 1")
    return given


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


Fixed = Annotated[Matrix, AfterValidator(_rigid)]


def _split(given: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """The rotation [3, 3] and the translation [3]."""
    matrix = np.array(given)
    return to_matrices(matrix[:3, :3].ravel(), "matrix"), matrix[:3, 3] if len(matrix) == 4 else np.zeros(3)


def _turned(turn: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("...ij,...j->...i", turn, vectors)


@register_step("change_frame")
class ChangeFrame(TwoSidedStep):
    """A pose P becomes `into`⁻¹ · P · `tool`. Loses nothing."""

    pose: Annotated[PartNames, BeforeValidator(_listed)]
    """One or several. A part of three numbers counts as a point."""
    into: str | Fixed | None = None
    """A pose of the state, as it is at the block's start; or the rows of a fixed 4×4 pose or 3×3 rotation."""
    tool: Fixed | None = None
    """Likewise fixed: the tool's pose in the frame of the recorded one."""

    @model_validator(mode="after")
    def _has_one_change(self) -> Self:
        if (self.into is None) == (self.tool is None):
            raise ValueError("give either `into` or `tool`; for both, use two steps")
        return self

    def bind(self, space: Space) -> Space:
        if isinstance(self.into, str):
            space.part("state", f"{self.into}_position")
            rotation_of(space.part("state", f"{self.into}_rotation"), self.into)
        found = {pose for kind in self.kinds for pose, _, _ in self._members(kind, space)}
        if missing := [pose for pose in self.pose if pose not in found]:
            names = dict.fromkeys(name for kind in self.kinds for name in space[kind])
            raise CotrainError(
                f"there is no pose {listing(missing)}.", f"Give a part `pose`. There are: {listing(names)}."
            )
        for kind in self.kinds:
            for pose, position, rotation in self._members(kind, space):
                self._check(pose, space[kind][position], space[kind].get(rotation))
                parts = {name: space[kind][name] for name in (position, rotation) if name in space[kind]}
                space = space.with_parts(
                    kind, {name: one.with_dimensions(range(one.width), bounds=None) for name, one in parts.items()}
                )
        return space

    def _check(self, pose: str, position: PartSpec, rotation: PartSpec | None) -> None:
        if position.width != 3 or position.rotation or len({one.anchor for one in position.dimensions}) > 1:
            raise CotrainError(f"{pose!r} has no position of three like numbers.", "Give it a part of its own.")
        if rotation:
            rotation_of(rotation, pose)
        if not (position.absolute and (rotation or position).absolute):
            cause = f"{pose!r} holds recorded changes, whose frame is not known."
            raise CotrainError(cause, "Take the action from the states, with `ahead`.")
        if self.tool and not rotation:
            raise CotrainError(f"{pose!r} has no rotation, which `tool` needs.", "Leave it out.")
        place = position.dimensions[0]
        if place.frame not in (None, f"{pose}_rotation"):
            raise CotrainError(
                f"{pose!r} is in the frame of {place.frame!r}.", "Put this step before `relative_action`."
            )
        if self.tool and rotation and _split(self.tool)[1].any():
            is_whole = place.in_tool_frame or not place.anchor
            if not is_whole or place.anchor != rotation.dimensions[0].anchor:
                cause = f"{pose!r} is relative in a way that has lost the tool's offset."
                raise CotrainError(cause, "Put this step before `relative_action`.")

    def forward(self, motion: Motion, space: Space) -> Motion:
        state = motion.state
        for kind in self.kinds:
            motion = motion.with_only(kind, self._changed(kind, motion[kind], state, space, undo=False))
        return motion

    def inverse(self, action: Parts, state: Parts, space: Space) -> Parts:
        return self._changed("action", action, state, space, undo=True) if "action" in self.kinds else action

    def moved_origin(self, origin: Parts, state: Parts, space: Space) -> Parts:
        return self._changed("state", origin, state, space, undo=False) if "state" in self.kinds else origin

    def _members(self, kind: Kind, space: Space) -> Iterator[tuple[str, str, str]]:
        """Each pose that is there, with its position's name and its rotation's, which a point lacks."""
        for pose in self.pose:
            if f"{pose}_position" in space[kind]:
                yield pose, f"{pose}_position", f"{pose}_rotation"
            elif pose in space[kind]:
                yield pose, pose, ""

    def _changed(self, kind: Kind, parts: Parts, state: Parts, space: Space, *, undo: bool) -> Parts:
        if isinstance(self.into, str):
            name, steps = f"{self.into}_rotation", (slice(None), None) if kind == "action" else ()
            turn = to_matrices(state[name], rotation_of(space.state[name], name))[steps]
            shift = state[f"{self.into}_position"][steps]
        else:
            turn, shift = _split(self.into or self.tool or ())
        if undo == bool(self.tool):
            turn, shift = turn.swapaxes(-1, -2), -_turned(turn.swapaxes(-1, -2), shift)

        changed = dict(parts)
        for _, position, rotation in self._members(kind, space):
            place, spec = space[kind][position].dimensions[0], space[kind].get(rotation)
            is_change = bool(spec and spec.dimensions[0].anchor)
            axes = to_matrices(parts[rotation], rotation_of(spec, rotation)) if spec else np.eye(3)
            point = parts[position]
            if not self.tool:  # a change in the tool's own frame is the same from everywhere
                point = point if place.in_tool_frame else _turned(turn, point) + (0 if place.anchor else shift)
                axes = axes if is_change else turn @ axes
            else:
                point = point + _turned(axes, shift) if shift.any() else point
                point = _turned(turn.T, point - shift) if place.in_tool_frame else point
                axes = (turn.T @ axes if is_change else axes) @ turn
            changed[position] = point
            if spec:
                changed[rotation] = from_matrices(axes, rotation_of(spec, rotation))
        return changed


@register_step("drop_state")
class DropState(Step):
    """Keep parts of the state from the model, once they have served the steps before."""

    parts: PartNames

    def bind(self, space: Space) -> Space:
        for name in self.parts:
            space.part("state", name)
        return space.with_only("state", {name: one for name, one in space.state.items() if name not in self.parts})

    def forward(self, motion: Motion, space: Space) -> Motion:
        return motion.with_only("state", {name: one for name, one in motion.state.items() if name not in self.parts})

    def inverse(self, action: Parts, state: Parts, space: Space) -> Parts:
        return action
