"""Actions as changes from the state at the start of their block."""

from collections.abc import Iterator

import numpy as np
from pydantic import Field

from cotrain.errors import CotrainError, listing
from cotrain.steps.base import PartNames, Step, chosen_dimensions, register_step
from cotrain.steps.rotations import from_matrices, rotation_of, to_matrices
from cotrain.steps.space import Motion, Parts, Space


@register_step("relative_action")
class RelativeAction(Step):
    """Subtract the block's state; a rotation is composed with the state's inverse instead. Loses nothing."""

    parts: PartNames
    dims: tuple[int, ...] | None = None
    """The dimensions to change in each part; by default all."""
    reference: dict[str, str] = Field(default_factory=dict)
    """The state part for an action part, where its name differs."""
    reference_dims: tuple[int, ...] | None = None
    """The state's dimensions, where they differ from `dims`."""
    frame: dict[str, str] = Field(default_factory=dict)
    """For a position in the tool frame: the state part that holds the tool's rotation."""

    def bind(self, space: Space) -> Space:
        for key, named in (("reference", self.reference), ("frame", self.frame)):
            if unused := named.keys() - set(self.parts):
                raise CotrainError(
                    f"`{key}` names {listing(sorted(unused))}, which `parts` does not.", "Make them agree."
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
            if not part.absolute or any(part.dimensions[dim].relative for dim in dims):
                raise CotrainError(
                    f"{name!r} already holds changes.", "Leave it out, or mark the part `absolute: true`."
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
            changed = part.with_dimensions(dims, relative=True, bounds=None, in_tool_frame=name in self.frame)
            space = space.with_parts("action", {name: changed})
        return space

    def forward(self, motion: Motion, space: Space) -> Motion:
        return motion.with_only("action", self._moved(motion.action, motion.state, space, sign=-1))

    def inverse(self, action: Parts, state: Parts, space: Space) -> Parts:
        return self._moved(action, state, space, sign=1)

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
