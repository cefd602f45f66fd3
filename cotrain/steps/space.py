"""What steps work on: named parts of state and action, their description, and their padded form."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, Self, TypeVar

import numpy as np

from cotrain.errors import CotrainError, listing

Kind = Literal["state", "action"]
KINDS: tuple[Kind, ...] = ("state", "action")
PartKey = tuple[Kind, str]
Parts = Mapping[str, np.ndarray]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Dimension:
    real: bool = True  # false for a joint that the robot lacks: zero, and masked
    relative: bool = False  # whether it depends on the block's state
    bounds: tuple[float, float] | None = None  # replace the measured statistics
    in_tool_frame: bool = False  # a relative position along the axes of the state's own orientation
    frame: str | None = None  # the state part that holds that orientation
    anchor: str | None = None  # what `relative_action` has made it a change from: block, window or previous


@dataclass(frozen=True)
class PartSpec:
    dimensions: tuple[Dimension, ...]
    rotation: str | None = None
    absolute: bool = True  # false for deltas and velocities

    @property
    def width(self) -> int:
        return len(self.dimensions)

    def with_dimensions(self, chosen: Iterable[int], **changes: Any) -> Self:
        chosen = set(chosen)
        dimensions = (replace(old, **changes) if at in chosen else old for at, old in enumerate(self.dimensions))
        return replace(self, dimensions=tuple(dimensions))


@dataclass(frozen=True)
class ByPart(Generic[Item]):
    """Something for each part of the state and of the action, in the order of concatenation."""

    state: Mapping[str, Item]
    action: Mapping[str, Item]

    def __getitem__(self, kind: Kind) -> Mapping[str, Item]:
        return self.state if kind == "state" else self.action

    def with_parts(self, kind: Kind, parts: Mapping[str, Item]) -> Self:
        """With these parts replaced, or added at the end."""
        return self.with_only(kind, {**self[kind], **parts})

    def with_only(self, kind: Kind, parts: Mapping[str, Item]) -> Self:
        return replace(self, state=parts) if kind == "state" else replace(self, action=parts)


@dataclass(frozen=True)
class Motion(ByPart[np.ndarray]):
    """N blocks of H steps, float64: state parts are [N, width] and action parts [N, H, width]. H is 0 when serving."""

    origin: Parts | None = None  # the raw state where each block's window starts; by default the block's own


def window_origin(state: Parts) -> dict[str, np.ndarray]:
    """`Motion.origin` for the blocks of one window."""
    return {name: np.broadcast_to(part[:1], part.shape) for name, part in state.items()}


class Space(ByPart[PartSpec]):
    """The parts that a step receives or gives."""

    def part(self, kind: Kind, name: str) -> PartSpec:
        if name not in self[kind]:
            raise CotrainError(
                f"there is no {kind} part {name!r} at this point.", f"Use one of: {listing(self[kind])}."
            )
        return self[kind][name]

    def dimensions(self, kind: Kind) -> list[Dimension]:
        return [dimension for part in self[kind].values() for dimension in part.dimensions]

    def split(self, kind: Kind, values: np.ndarray) -> dict[str, np.ndarray]:
        """Concatenated values [..., width] as parts. Padding beyond the last part is dropped."""
        ends = np.cumsum([part.width for part in self[kind].values()])
        return {
            name: values[..., end - part.width : end]
            for (name, part), end in zip(self[kind].items(), ends, strict=True)
        }

    def join(self, kind: Kind, parts: Parts) -> np.ndarray:
        return np.concatenate([parts[name] for name in self[kind]], axis=-1)

    def places(self, kind: Kind, firsts: Mapping[str, int], width: int) -> np.ndarray:
        """int64: where each dimension goes in a vector of this width. `firsts` is the recipe's space, or empty."""
        if not firsts:
            check_width(kind, len(self.dimensions(kind)), width)
            return np.arange(len(self.dimensions(kind)))
        if homeless := [name for name in self[kind] if name not in firsts]:
            raise CotrainError(f"`{kind}_space` has no place for {listing(homeless)}.", "Give each part one.")
        owners: dict[int, str] = {}
        for name, part in self[kind].items():
            if (end := firsts[name] + part.width) > width:
                cause = f"`{kind}_space` makes {name!r} end at {end}, but max_{kind}_dim is {width}."
                raise CotrainError(cause, "Raise that, or move the part.")
            for place in range(firsts[name], end):
                if (other := owners.setdefault(place, name)) != name:
                    cause = f"in `{kind}_space`, {other!r} and {name!r} overlap at dimension {place}."
                    raise CotrainError(cause, f"They are {self[kind][other].width} and {part.width} wide. Move one.")
        return np.array(list(owners), np.int64)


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

    def placed(self, places: np.ndarray) -> "Masked":
        """With each column at its place, and the others masked."""
        shape = len(self.values), places.max() + 1
        values, mask = np.zeros(shape), np.zeros(shape, bool)
        values[:, places], mask[:, places] = self.values, self.mask
        return Masked(values, mask)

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
        raise CotrainError(
            f"the {kind} is {used} wide, but max_{kind}_dim is {width}.", "Raise that, or use fewer parts."
        )
