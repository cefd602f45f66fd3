"""The base classes of steps, their registry, and the chain of them that training and serving both run."""

import inspect
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self, TypeVar

import numpy as np
from pydantic import AfterValidator, Field

from cotrain.cached_property import cached_property
from cotrain.errors import CotrainError, listing, nearest
from cotrain.recipe.embodiment import Embodiment, Part
from cotrain.recipe.section import Section
from cotrain.steps.space import KINDS, Dimension, Kind, Motion, PartKey, Parts, PartSpec, Space


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(names)) < len(names):
        raise ValueError("a part is listed twice; name each once")
    return names


PartNames = Annotated[tuple[str, ...], Field(min_length=1), AfterValidator(_distinct)]


class Step(Section):
    """An invertible change of state and action. Its fields are its settings in YAML.

    Every method gets the `space` that enters the step, and leaves its arguments as they are.
    """

    def bind(self, space: Space) -> Space:
        """Check the settings, raising `CotrainError`, and describe the result. Called once, at set-up."""
        return space

    @abstractmethod
    def forward(self, motion: Motion, space: Space) -> Motion: ...

    @abstractmethod
    def inverse(self, action: Parts, state: Parts, space: Space) -> Parts:
        """The action that entered the step, from the action that left it and the state that entered it."""

    @property
    def refers_to_window(self) -> bool:
        """Whether it is given the state at the window's start in place of the block's, and changes only the action."""
        return False

    def moved_origin(self, origin: Parts, state: Parts, space: Space) -> Parts:
        """What it makes of the state at the window's start, in a block that starts with `state`."""
        return self.forward(_without_steps(origin, len(next(iter(origin.values()), ())), space), space).state


class TwoSidedStep(Step):
    """A step that treats state and action alike."""

    only: Kind | None = None
    """Leave the other of state and action alone."""

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return (self.only,) if self.only else KINDS


def chosen_dimensions(dims: tuple[int, ...] | None, width: int, name: str) -> list[int]:
    """`dims` counted from the start; all of them by default."""
    if dims is None:
        return list(range(width))
    if not dims or not all(-width <= dim < width for dim in dims) or len({dim % width for dim in dims}) < len(dims):
        raise CotrainError(f"{list(dims)} are not distinct dimensions of {name!r}.", f"Choose from 0 to {width - 1}.")
    return [dim % width for dim in dims]


class PartStep(TwoSidedStep):
    """A step that changes each number on its own. Implement `encode` and `decode`."""

    parts: PartNames
    dims: tuple[int, ...] | None = None
    """The dimensions to change in each part; by default all."""

    @abstractmethod
    def encode(self, values: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def decode(self, values: np.ndarray) -> np.ndarray: ...

    def describe(self, part: PartSpec, dims: list[int]) -> PartSpec:
        """What becomes of a part; by default the same, without any pinned bounds."""
        return part.with_dimensions(dims, bounds=None)

    def bind(self, space: Space) -> Space:
        for kind in self.kinds:
            parts = {name: space.part(kind, name) for name in self.parts}
            dims = {name: chosen_dimensions(self.dims, part.width, name) for name, part in parts.items()}
            space = space.with_parts(kind, {name: self.describe(part, dims[name]) for name, part in parts.items()})
        return space

    def forward(self, motion: Motion, space: Space) -> Motion:
        for kind in self.kinds:
            motion = motion.with_only(kind, self._mapped(self.encode, motion[kind]))
        return motion

    def inverse(self, action: Parts, state: Parts, space: Space) -> Parts:
        return self._mapped(self.decode, action) if "action" in self.kinds else action

    def _mapped(self, function: Callable[[np.ndarray], np.ndarray], parts: Parts) -> Parts:
        result = dict(parts)
        for name in self.parts:
            dims = chosen_dimensions(self.dims, parts[name].shape[-1], name)
            result[name] = parts[name].copy()
            given = parts[name][..., dims]
            result[name][..., dims] = np.where(np.isnan(given), np.nan, function(given))  # a masked value stays so
        return result


StepClass = TypeVar("StepClass", bound=type[Step])
REGISTERED: dict[str, type[Step]] = {}


def register_step(name: str) -> Callable[[StepClass], StepClass]:
    """A class decorator that lets recipes say `step: NAME`."""

    def register(step: StepClass) -> StepClass:
        known = REGISTERED.get(name, step)
        # A class may register again, as when a notebook cell is rerun, but none may replace a built-in.
        replaces_builtin = known.__module__.startswith("cotrain.") and known.__module__ != step.__module__
        if replaces_builtin or known.__qualname__ != step.__qualname__:
            raise CotrainError(
                f"The step {name!r} is already {known.__module__}.{known.__name__}.", "Choose another name."
            )
        REGISTERED[name] = step
        return step

    return register


def make_step(name: str, settings: dict[str, Any]) -> Step:
    if name not in REGISTERED:
        raise CotrainError(
            f"no such step; did you mean {nearest(name, REGISTERED)!r}? Registered: {listing(sorted(REGISTERED))}.",
            "For a step of your own, first import the module that registers it (`cotrain --import MODULE ...`).",
        )
    step = REGISTERED[name]
    if inspect.isabstract(step):
        raise CotrainError(
            f"{step.__name__} lacks the method(s) {listing(sorted(step.__abstractmethods__))}.", "Add them."
        )
    return step.parse(settings, "settings")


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

    @property
    def refers_to_window(self) -> bool:
        return any(step.refers_to_window for step in self.steps)

    @cached_property
    def needs_block_states(self) -> bool:
        """Whether the action depends on the state at each block's start, and not just on that at the window's."""
        origin = _made_up(self.spaces[0], state_seed=3).state
        one, other = (self.forward(replace(_made_up(self.spaces[0], seed), origin=origin)).action for seed in (1, 2))
        return not all(np.array_equal(one[name], other[name], equal_nan=True) for name in one)

    def forward(self, motion: Motion) -> Motion:
        return self._run(motion)[0]

    def _run(self, motion: Motion) -> tuple[Motion, list[Parts]]:
        """The result, and the state that each step was given."""
        given, origin = [], motion.origin if self.refers_to_window else None
        for step, space in zip(self.steps, self.spaces, strict=False):
            if origin and step.refers_to_window:
                given.append(origin)
                motion = Motion(motion.state, step.forward(Motion(origin, motion.action), space).action)
            else:
                given.append(motion.state)
                origin = origin and step.moved_origin(origin, motion.state, space)
                motion = step.forward(motion, space)
        return motion, given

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

    def final_state(self, state: Parts, blocks: int) -> Parts:
        return self.forward(_without_steps(state, blocks, self.spaces[0])).state

    def inverse(self, action: Parts, state: Parts, origin: Parts | None = None) -> dict[str, np.ndarray]:
        """The robot's own action [N, H, width], given the raw state [N, width] at the start of each block."""
        blocks = len(next(iter(action.values())))
        _, states = self._run(replace(_without_steps(state, blocks, self.spaces[0]), origin=origin))
        for step, space, entering in reversed(list(zip(self.steps, self.spaces, states, strict=False))):
            action = step.inverse(action, entering, space)
        return {name: action[name] for name in self.spaces[0].action}


def _without_steps(state: Parts, blocks: int, space: Space) -> Motion:
    return Motion(state, {name: np.zeros((blocks, 0, part.width)) for name, part in space.action.items()})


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
        {name: values("state", name, 128)[::-1] for name in space.state},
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
