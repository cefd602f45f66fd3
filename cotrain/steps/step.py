"""The base classes of steps, and their registry."""

import inspect
from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import AfterValidator, Field

from cotrain.errors import CotrainError, listing, nearest
from cotrain.recipe.section import Section
from cotrain.steps.space import KINDS, Kind, Motion, Parts, PartSpec, Space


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
            result[name][..., dims] = function(parts[name][..., dims])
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
