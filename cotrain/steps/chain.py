"""An embodiment's steps, bound to its parts: the one path that training and serving both take."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from cotrain.errors import CotrainError
from cotrain.recipe.embodiment import Embodiment, Part
from cotrain.steps.space import KINDS, Dimension, Kind, Motion, PartKey, Parts, PartSpec, Space
from cotrain.steps.step import Step, make_step


@dataclass(frozen=True)
class Chain:
    steps: tuple[Step, ...]
    spaces: tuple[Space, ...]  # what enters each step, and then what leaves the last

    @classmethod
    def bind(cls, embodiment: Embodiment) -> Self:
        """`embodiment` must give each part's width."""
        steps, spaces = [], [Space(_specs(embodiment.state), _specs(embodiment.action))]
        for number, entry in enumerate(embodiment.steps, start=1):
            try:
                step = make_step(entry.step, entry.model_extra or {})
                spaces.append(_tried(step, spaces[-1], step.bind(spaces[-1])))
            except CotrainError as error:
                raise error.within(f"embodiment {embodiment.name!r}, step {number} ({entry.step})") from None
            steps.append(step)
        return cls(tuple(steps), tuple(spaces))

    @property
    def output(self) -> Space:
        return self.spaces[-1]

    def forward(self, motion: Motion) -> Motion:
        for step, space in zip(self.steps, self.spaces, strict=False):
            motion = step.forward(motion, space)
        return motion

    def trial_values(self) -> list[np.ndarray]:
        """What the steps make of fixed made-up values, to float32: a fingerprint of their code."""
        motion = self.forward(_made_up(self.spaces[0], state_seed=1))
        return [part.astype(np.float32) for kind in KINDS for part in motion[kind].values()]

    def parts_alike(self, other: "Chain") -> set[PartKey]:
        """The parts that both chains give, and make in the same way, whatever their steps are called."""
        parts = {(kind, name) for kind in KINDS for name in self.output[kind] if name in other.output[kind]}
        if self == other:
            return parts
        with np.errstate(all="ignore"):
            one, another = (chain.forward(_of_every_size(chain.spaces[0])) for chain in (self, other))
        return {
            (kind, name)
            for kind, name in parts
            if one[kind][name].shape == another[kind][name].shape
            and np.allclose(one[kind][name], another[kind][name], equal_nan=True)
        }

    def states(self, state: Parts, blocks: int) -> list[Parts]:
        """The state as it enters each step, and as it leaves the last."""
        motion = Motion(
            state, {name: np.zeros((blocks, 0, part.width)) for name, part in self.spaces[0].action.items()}
        )
        states = [motion.state]
        for step, space in zip(self.steps, self.spaces, strict=False):
            motion = step.forward(motion, space)
            states.append(motion.state)
        return states

    def inverse(self, action: Parts, state: Parts) -> dict[str, np.ndarray]:
        """The robot's own action [N, H, width], given the raw state [N, width] at the start of each block."""
        states = self.states(state, blocks=len(next(iter(action.values()))))
        for step, space, entering in reversed(list(zip(self.steps, self.spaces, states, strict=False))):
            action = step.inverse(action, entering, space)
        return {name: action[name] for name in self.spaces[0].action}


def _specs(parts: tuple[Part, ...]) -> dict[str, PartSpec]:
    return {
        part.name: PartSpec((Dimension(),) * (part.width or 0), part.rotation, part.absolute is not False)
        for part in parts
    }


def _made_up(space: Space, state_seed: int) -> Motion:
    """Two blocks of three steps."""
    states, actions = np.random.default_rng(state_seed), np.random.default_rng(0)
    return Motion(
        {name: states.random(size=(2, part.width)) for name, part in space.state.items()},
        {name: actions.random(size=(2, 3, part.width)) for name, part in space.action.items()},
    )


def _of_every_size(space: Space) -> Motion:
    """Values from a thousandth to a thousand, to reach past any threshold. A part's depend on its own name alone."""

    def values(kind: Kind, name: str, *leading: int) -> np.ndarray:
        rng = np.random.default_rng(list(f"{kind} {name}".encode(errors="replace")))
        shape = (*leading, space[kind][name].width)
        return rng.choice([-1, 1], shape) * 10 ** rng.uniform(-3, 3, shape)

    return Motion(
        {name: values("state", name, 128) for name in space.state},
        {name: values("action", name, 128, 2) for name in space.action},
    )


def _tried(step: Step, before: Space, after: Space) -> Space:
    """Run the step on made-up values: its shapes must be as declared, and what follows the state is relative."""
    one, other = (step.forward(_made_up(before, state_seed), before) for state_seed in (1, 2))
    for kind, leading in zip(KINDS, [(2,), (2, 3)], strict=True):
        shapes = {name: values.shape for name, values in one[kind].items()}
        declared = {name: (*leading, part.width) for name, part in after[kind].items()}
        if shapes != declared:
            raise CotrainError(
                f"its `forward` gives {kind} shapes {shapes}, but its `bind` says {declared}.", "Fix one."
            )
    for name, part in after.action.items():
        same = np.isclose(one.action[name], other.action[name], rtol=0, atol=0, equal_nan=True).all(axis=(0, 1))
        after = after.with_parts("action", {name: part.with_dimensions(np.flatnonzero(~same).tolist(), relative=True)})
    return after
