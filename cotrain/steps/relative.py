"""Actions as changes from an anchor: the state at the start of their block or window, or the step before."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
from pydantic import Field

from cotrain.errors import CotrainError, listing
from cotrain.steps.base import PartNames, Step, chosen_dimensions, register_step
from cotrain.steps.rotations import from_matrices, rotation_of, to_matrices
from cotrain.steps.space import Motion, Parts, Space


@register_step("relative_action")
class RelativeAction(Step):
    """Subtract an anchor; a rotation is composed with the anchor's inverse instead. Loses nothing."""

    parts: PartNames
    to: Literal["block", "window", "previous"] = "block"
    """The anchor: the state where the block or the window starts, or the step before, which first is the block's."""
    dims: tuple[int, ...] | None = None
    """The dimensions to change in each part; by default all."""
    reference: dict[str, str] = Field(default_factory=dict)
    """The state part for an action part, where its name differs."""
    reference_dims: tuple[int, ...] | None = None
    """The state's dimensions, where they differ from `dims`."""
    frame: dict[str, str] = Field(default_factory=dict)
    """For a position in the tool frame: the state part that holds the tool's rotation."""

    @property
    def refers_to_window(self) -> bool:
        return self.to == "window"

    def bind(self, space: Space) -> Space:
        for key, named in (("reference", self.reference), ("frame", self.frame)):
            if unused := named.keys() - set(self.parts):
                raise CotrainError(
                    f"`{key}` names {listing(sorted(unused))}, which `parts` does not.", "Make them agree."
                )
        if self.to == "previous" and len(set(map(self._partner, self.parts))) < len(self.parts):
            raise CotrainError("two parts have one state as their `reference`.", "Give each a step of its own.")
        for name in self.frame if self.to == "previous" else ():
            tool = space.part("action", self._tool(name))
            if not tool.rotation or tool.dimensions[0].anchor:
                raise CotrainError(
                    f"{name!r} needs the tool's rotation at each step, which {self._tool(name)!r} no longer holds.",
                    "Make both relative in one step.",
                )
        for name in self.parts:
            part = space.part("action", name)
            if self._partner(name) not in space.state:
                raise CotrainError(
                    f"the action part {name!r} has no state part {self._partner(name)!r} to be relative to.",
                    f"Name one under `reference`; the state has: {listing(space.state)}.",
                )
            partner = space.state[self._partner(name)]
            dims, partner_dims = self._dimensions(name, space)
            if not part.absolute or any(part.dimensions[dim].anchor for dim in dims):
                raise CotrainError(
                    f"{name!r} already holds changes.",
                    "Leave it out." if part.absolute else "Leave it out, or mark the part `absolute: true`.",
                )
            if part.rotation or partner.rotation:
                rotation_of(part, name)
                rotation_of(partner, self._partner(name))
                if self.dims or self.reference_dims:
                    raise CotrainError(f"{name!r} is a rotation, which is relative as a whole.", "Remove `dims`.")
            elif len(dims) != len(partner_dims):
                raise CotrainError(
                    f"{len(dims)} dimension(s) of the action's {name!r} cannot pair with {len(partner_dims)} of "
                    f"the state's {self._partner(name)!r}.",
                    "Choose them with `dims` and `reference_dims`.",
                )
            elif any(
                part.dimensions[dim].real and not partner.dimensions[partner_dim].real
                for dim, partner_dim in zip(dims, partner_dims, strict=True)
            ):
                raise CotrainError(
                    f"the action's {name!r} has a joint that the state lacks.", "Leave it out with `dims`."
                )
            if name in self.frame:
                rotation_of(space.part("state", self.frame[name]), self.frame[name])
                if part.rotation or len(dims) != 3:
                    raise CotrainError(
                        f"`frame` is for a position of 3 dimensions, which {name!r} is not.",
                        "Give the position a part of its own. A relative rotation is always in the tool frame.",
                    )
            changed = part.with_dimensions(
                dims,
                relative=True,
                bounds=None,
                in_tool_frame=name in self.frame,
                frame=self.frame.get(name),
                anchor=self.to,
            )
            space = space.with_parts("action", {name: changed})
        return space

    def forward(self, motion: Motion, space: Space) -> Motion:
        if self.to != "previous":
            return motion.with_only("action", self._moved(motion.action, motion.state, space, sign=-1))
        # Each step becomes a block of its own.
        steps = {name: part.reshape(-1, 1, part.shape[-1]) for name, part in motion.action.items()}
        before = {name: part[:, :-1] for name, part in motion.action.items()}
        anchors = self._as_states(before, motion.state, space)
        horizon = next(iter(motion.action.values())).shape[1]
        flat = {name: part[:, :horizon].reshape(-1, part.shape[-1]) for name, part in anchors.items()}
        moved = self._moved(steps, flat, space, sign=-1)
        return motion.with_only("action", {name: moved[name].reshape(one.shape) for name, one in motion.action.items()})

    def inverse(self, action: Parts, state: Parts, space: Space) -> Parts:
        if self.to != "previous":
            return self._moved(action, state, space, sign=1)
        steps = []
        for step in range(next(iter(action.values())).shape[1]):
            steps.append(self._moved({name: part[:, [step]] for name, part in action.items()}, state, space, sign=1))
            state = {name: part[:, -1] for name, part in self._as_states(steps[-1], state, space).items()}
        return {name: np.concatenate([step[name] for step in steps], axis=1) for name in action}

    def _as_states(self, action: Parts, state: Parts, space: Space) -> dict[str, np.ndarray]:
        """The anchors [N, 1 + H, width]: the state, and then the state that each absolute action stands for."""
        horizon = next(iter(action.values())).shape[1]
        anchors = {name: part[:, None].repeat(1 + horizon, axis=1) for name, part in state.items()}
        for name in dict.fromkeys([*self.parts, *map(self._tool, self.frame)]):
            partner = self._partner(name)
            if rotation := space.action[name].rotation:
                matrices = to_matrices(action[name], rotation)
                anchors[partner][:, 1:] = from_matrices(matrices, rotation_of(space.state[partner], partner))
            else:
                dims, partner_dims = self._dimensions(name, space)
                anchors[partner][:, 1:, partner_dims] = action[name][..., dims]
        return anchors

    def _tool(self, position: str) -> str:
        """The action part that holds the rotation of this position's tool."""
        return next(
            (name for name, state in self.reference.items() if state == self.frame[position]), self.frame[position]
        )

    def subtracted(self, motion: Motion, space: Space) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Each part that is no rotation, with its action's and its state's values, both [rows, paired dimensions]."""
        for name in self.parts:
            if not space.action[name].rotation:
                dims, partner_dims = self._dimensions(name, space)
                action = motion.action[name][..., dims].reshape(-1, len(dims))
                yield name, action, motion.state[self._partner(name)][:, partner_dims]

    def _moved(self, action: Parts, state: Parts, space: Space, sign: int) -> Parts:
        moved = dict(action)
        for name in self.parts:
            anchor = state[self._partner(name)][:, None]
            if rotation := space.action[name].rotation:
                frame = to_matrices(anchor, rotation_of(space.state[self._partner(name)], name))
                frame = frame if sign > 0 else frame.swapaxes(-1, -2)
                moved[name] = from_matrices(frame @ to_matrices(action[name], rotation), rotation)
            elif tool := self.frame.get(name):
                dims, partner_dims = self._dimensions(name, space)
                axes = to_matrices(state[tool], rotation_of(space.state[tool], tool))  # [N, 3, 3], as columns
                origin, given = anchor[..., partner_dims], action[name][..., dims]
                moved[name] = values = action[name].copy()
                values[..., dims] = given @ axes.swapaxes(-1, -2) + origin if sign > 0 else (given - origin) @ axes
            else:
                dims, partner_dims = self._dimensions(name, space)
                shift = np.zeros((len(anchor), 1, action[name].shape[-1]))
                shift[..., dims] = sign * anchor[..., partner_dims]
                # Twice as fast as broadcasting, whose inner loop would be one short row.
                steps = shift.repeat(action[name].shape[1], axis=1)
                moved[name] = np.add(steps, action[name], out=steps)
        return moved

    def _partner(self, name: str) -> str:
        return self.reference.get(name, name)

    def _dimensions(self, name: str, space: Space) -> tuple[list[int], list[int]]:
        partner = self._partner(name)
        return (
            chosen_dimensions(self.dims, space.action[name].width, name),
            chosen_dimensions(self.reference_dims or self.dims, space.state[partner].width, partner),
        )
