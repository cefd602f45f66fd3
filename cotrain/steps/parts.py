"""Regrouping parts."""

from collections.abc import Mapping

import numpy as np

from cotrain.errors import CotrainError
from cotrain.steps.space import Item, Motion, Parts, PartSpec, Space
from cotrain.steps.step import PartNames, TwoSidedStep, register_step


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
