"""What a dataset holds: its columns, cameras and sources of text."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

from cotrain.recipe.pieces import Piece

_EVALUATION_SPLITS = ("test", "testing", "validation", "valid", "val", "dev", "eval", "evaluation")


def is_evaluation_split(name: str) -> bool:
    return name.lower() in _EVALUATION_SPLITS


@dataclass(frozen=True)
class NamedPart:
    """A state or action part that the dataset itself declares."""

    piece: Piece
    absolute: bool = True
    rotation: str | None = None


@dataclass(frozen=True)
class NumericColumn:
    width: int
    dimension_names: tuple[str, ...] | None = None
    shape: tuple[int, ...] | None = None  # of one row as stored, () for a scalar; None stands for (width,)
    dtype: str = "float32"  # numpy's name for the stored type


@dataclass(frozen=True)
class Schema:
    """What a dataset really holds, whatever it declares."""

    fps: float
    robot_type: str | None
    columns: Mapping[str, NumericColumn]
    cameras: Mapping[str, str]  # short name -> key; all that can be shown, in the dataset's order
    unusable_cameras: Mapping[str, str]  # key -> why
    state_parts: Mapping[str, NamedPart]
    action_parts: Mapping[str, NamedPart]
    texts: Mapping[str, str]  # name -> the source of text that it stands for
    parts_file: str = "metadata"  # where the format declares parts, for messages
    named_only_cameras: Mapping[str, str] = field(default_factory=dict)  # key -> why only a view that names it shows it
    named_only_texts: frozenset[str] = frozenset()  # names in `texts` that are never taken by default
    named_only_columns: frozenset[str] = frozenset()  # those that are never taken for state or action by default
    evaluation_splits: Mapping[str, tuple[range, ...]] = field(default_factory=dict)  # by name: episode numbers
    filler_actions: tuple[int, ...] = ()  # the rows of each episode, such as -1, whose action is no command
    notes: tuple[str, ...] = ()  # where the metadata disagrees with itself or with the files
    bottom_up_cameras: frozenset[str] = frozenset()  # keys: stored bottom row first, so their views are flipped
    bgr_cameras: frozenset[str] = frozenset()  # keys: stored as BGR arrays. Their footage gives RGB; serving must swap

    @classmethod
    def of(
        cls, *, fps: float, cameras: Iterable[str], columns: Mapping[str, int] | None = None, texts: Iterable[str] = ()
    ) -> Self:
        """From plain names. `columns` gives each numeric column's width."""
        numeric = {name: NumericColumn(width) for name, width in (columns or {}).items()}
        return cls(fps, None, numeric, {name: name for name in cameras}, {}, {}, {}, {name: name for name in texts})

    @property
    def colour_cameras(self) -> list[str]:
        """The short names of those that are taken where an embodiment lists no views."""
        return [name for name, key in self.cameras.items() if key not in self.named_only_cameras]

    @property
    def left_out_cameras(self) -> dict[str, str]:
        """By key, why each of the others is not."""
        return {**self.unusable_cameras, **self.named_only_cameras}

    def parts(self, kind: str) -> Mapping[str, NamedPart]:
        return self.state_parts if kind == "state" else self.action_parts
