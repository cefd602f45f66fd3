"""The embodiment recipe, which describes one robot, and `Robot`, which is an embodiment bound to a dataset."""

import unicodedata
import zlib
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import (
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeInt,
    PositiveInt,
    SerializerFunctionWrapHandler,
    Tag,
    model_serializer,
    model_validator,
)

from cotrain.recipe.conditions import Where
from cotrain.recipe.section import Section

LayoutName = Literal["auto", "single", "side_by_side", "grid", "wrist_wide", "one_above_two", "row", "custom"]
Instance = Literal["ordinary", "cotrain", "lapa", "dream", "segmentation"]
ResizeMode = Literal["stretch", "pad", "center_crop"]
NormalizationMode = Literal["q99", "min_max", "mean_std", "z_score", "scale", "binary", "q01_q99", "unit", "none"]
Rotation = Literal[
    "axis_angle",
    "quaternion",
    "quaternion_xyzw",
    "rotation_6d",
    "rotation_6d_columns",
    "matrix",
    "euler_angles_rpy",
    "euler_angles_ryp",
    "euler_angles_pry",
    "euler_angles_pyr",
    "euler_angles_yrp",
    "euler_angles_ypr",
    "fixed_angles_xyz",
]
Fraction = Annotated[float, Field(ge=0, le=1)]

# A pseudo-action is one that a model supplied for a video. By kind of instance, the column that holds it.
PSEUDO_ACTION_COLUMNS = {"lapa": "lapa_action", "dream": "dream_actions"}

BOTTOM_ROW = (0.0, 0.0, 0.0, 1.0)  # of a 4×4 pose

_FREE_IDS = range(64, 1024)  # above DreamZero's own


class Slot(Section):
    """A rectangle, in fractions of the canvas."""

    top: Fraction
    """As a fraction of the whole."""
    left: Fraction
    """Likewise."""
    height: Annotated[float, Field(gt=0, le=1)]
    """Likewise."""
    width: Annotated[float, Field(gt=0, le=1)]
    """Likewise."""
    double_width: bool = False
    """Resize the view to half the slot's width, then repeat each pixel."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if max(self.top + self.height, self.left + self.width) > 1 + 1e-3:
            raise ValueError("the slot leaves the canvas; top + height and left + width must be at most 1")
        return self

    def overlaps(self, other: "Slot") -> bool:
        down = min(self.top + self.height, other.top + other.height) - max(self.top, other.top)
        across = min(self.left + self.width, other.left + other.width) - max(self.left, other.left)
        return min(down, across) > 1e-3


SLOTS: dict[str, tuple[Slot, ...]] = {
    "single": (Slot(top=0, left=0, height=1, width=1),),
    "side_by_side": (Slot(top=0, left=0, height=1, width=0.5), Slot(top=0, left=0.5, height=1, width=0.5)),
    "grid": tuple(Slot(top=top, left=left, height=0.5, width=0.5) for left in (0, 0.5) for top in (0, 0.5)),
    "wrist_wide": (
        Slot(top=0.5, left=0, height=0.5, width=0.5),
        Slot(top=0.5, left=0.5, height=0.5, width=0.5),
        Slot(top=0, left=0, height=0.5, width=1, double_width=True),
    ),
    "one_above_two": (
        Slot(top=0, left=0, height=2 / 3, width=1),
        *(Slot(top=2 / 3, left=left, height=1 / 3, width=0.5) for left in (0, 0.5)),
    ),
}


class Lookup(Section):
    """Something to find in a dataset by name."""

    name: Annotated[str, Field(min_length=1)]
    """A name that the dataset declares, a column, or the end of a camera's key."""
    aliases: tuple[str, ...] = ()
    """Other names to try, in order."""
    optional: bool = False
    """Whether a dataset may lack it. Such a view is black, with `view_mask` false."""


class View(Lookup):
    """One camera. `name` may also be the last part of a camera's key."""

    label: str | None = None
    """What a generated prompt calls it; by default its name."""
    exterior: bool = False
    """Whether `video.exterior_dropout` may black it out."""
    resize: ResizeMode = "stretch"
    """How it fits its slot; `pad` adds black bars."""
    flip: Literal["horizontal", "vertical"] | None = None
    """This or `rotate` replaces the turn that a video's metadata asks for."""
    rotate: Literal[0, 90, 180, 270] = 0
    """Degrees clockwise, after the flip."""
    slot: Slot | None = None
    """Where it goes under `layout: custom`."""
    region: Slot | None = None
    """The part of the camera's picture that it shows, where one video holds several views."""


class FoundViews(Section):
    """Take whichever colour cameras the dataset has."""

    first: Annotated[int, Field(ge=1, le=4)] = 4
    """Keep at most this many."""
    last: tuple[str, ...] = ()
    """Cameras whose name holds one of these words go last."""


class ColumnSlice(Section):
    """Some of the numbers in one column."""

    column: str
    """Its name in the dataset."""
    slice: tuple[NonNegativeInt, PositiveInt] | None = None
    """Start and end, the end excluded; by default the whole column."""
    column_width: PositiveInt | None = None
    """Match only where the column is this wide and the dataset declares no parts."""


class Part(Section):
    """A named group of state or action dimensions."""

    name: Annotated[str, Field(min_length=1)]
    """Without `column`, also the name to find among the dataset's declared parts or its columns."""
    column: str | None = None
    """Where it is."""
    slice: tuple[NonNegativeInt, PositiveInt] | None = None
    """Start and end in `column`, the end excluded; by default the whole column."""
    aliases: tuple[str | ColumnSlice | tuple[str | ColumnSlice, ...], ...] = ()
    """Other sources to try, in order. A list of them is concatenated."""
    width: PositiveInt | None = None
    """If given, any other width is an error."""
    rotation: Rotation | None = None
    """How the part spells a rotation; by default as the dataset declares."""
    pose: Rotation | Literal["position"] | None = None
    """Makes the parts `NAME_position` and `NAME_rotation` of a 4×4 `matrix`, or of a position and then a rotation in
    this spelling. `position` takes only that of a 4×4 matrix."""
    absolute: bool | None = None
    """False for deltas and velocities; by default from what the dataset declares, and the names."""
    ahead: Annotated[int, Field(ge=-1, le=1000)] = 0
    """Take each step's action from so many steps later, as when it is the next state."""
    valid: Where = Field(default_factory=dict)
    """Conditions on other columns. A row that fails one is masked."""
    sparse: bool = False
    """Whether NaN masks a row, and is no bad data. It does with `ahead` or `valid`, and in annotations."""

    @model_validator(mode="after")
    def _slice_needs_column(self) -> Self:
        if self.slice and self.column is None:
            raise ValueError("`slice` needs a `column`")
        if self.pose and self.rotation:
            raise ValueError("`pose` says how its rotation is spelt; remove `rotation`")
        return self


class StepEntry(Section):
    """A registered step's name, with its settings beside it."""

    model_config = ConfigDict(extra="allow")
    step: str


class Normalization(Section):
    """The last step. Under `state` and `action`, a part's name gives one mode, or a mode for each dimension."""

    default: NormalizationMode = "q99"
    """The mode of every part that is not named below."""
    state: dict[str, NormalizationMode | tuple[NormalizationMode, ...]] = Field(default_factory=dict)
    """By part, one mode, or a list with one for each dimension."""
    action: dict[str, NormalizationMode | tuple[NormalizationMode, ...]] = Field(default_factory=dict)
    """Likewise."""
    full_reach: bool = False
    """Let q99 scale absolute actions by their extremes, if those are within four times its own range."""

    @model_serializer(mode="wrap")
    def _stored(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A saved processor has no `full_reach`, since its statistics say as much."""
        return {key: value for key, value in dump(self).items() if key != "full_reach" or value}


def _or_text(model: type[Section], key: str) -> BeforeValidator:
    """Let a bare string stand for the model with only `key` set."""
    return BeforeValidator(
        lambda given: {key: given} if isinstance(given, str) else given, json_schema_input_type=model | str
    )


def _views_kind(given: Any) -> str:
    return "<found>" if isinstance(given, dict | FoundViews) else "<listed>"


ListedViews = Annotated[tuple[Annotated[View, _or_text(View, "name")], ...], Field(min_length=1), Tag("<listed>")]
PartList = tuple[Annotated[Part, _or_text(Part, "name")], ...]


class Embodiment(Section):
    """A robot: its cameras and their layout, its prompt, and its state and action spaces."""

    version: Literal[1] = 1
    """The recipe format."""
    extends: str | None = None
    """A built-in name or a file, whose keys apply where this recipe is silent."""
    name: str = "robot"
    """By default the file's name. Datasets of one embodiment share statistics."""
    id: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    """The batch's `embodiment_id`; by default a stable number from 64 to 1023."""
    views: Annotated[ListedViews | Annotated[FoundViews, Tag("<found>")], Discriminator(_views_kind)] = FoundViews()
    """A list, in the order of the layout's slots; by default the dataset's colour cameras."""
    layout: LayoutName = "auto"
    """`auto` is `single` for one view and `grid` for more."""
    prompt: str | None = None
    """A template holding {instruction}, and perhaps {fps}; by default worded from the layout and the views."""
    instructions: tuple[Annotated[Lookup, _or_text(Lookup, "name")], ...] = ()
    """Where the text is; training draws among several. By default found in the dataset."""
    state: PartList = ()
    """Parts, which are concatenated in order."""
    action: PartList = ()
    """Likewise."""
    steps: tuple[Annotated[StepEntry, _or_text(StepEntry, "step")], ...] = ()
    """Applied in order, before normalising. Each has its name under `step`, beside its settings."""
    normalize: Annotated[Normalization, _or_text(Normalization, "default")] = Normalization()
    instance: Instance = "ordinary"
    """What its samples are, unless their instruction holds a marker."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.prompt is not None and "{instruction}" not in self.prompt:
            raise ValueError("prompt: the template must hold {instruction}")
        for key, named in (("views", self.listed_views), ("state", self.state), ("action", self.action)):
            for name, count in Counter(item.name for item in named).items():
                if count > 1:
                    raise ValueError(f"{key}: {name!r} is listed {count} times; give each its own name")
        self._check_slots()
        return self

    def _check_slots(self) -> None:
        given = [view.slot for view in self.listed_views if view.slot]
        if self.layout == "custom":
            if not given or len(given) < len(self.listed_views):
                raise ValueError("layout: `custom` needs a list of views, each with a `slot`")
            if any(one.overlaps(other) for index, one in enumerate(given) for other in given[:index]):
                raise ValueError("views: two slots overlap; move or shrink one")
        elif given:
            raise ValueError("views: a `slot` needs `layout: custom`")
        elif len(self.listed_views) > len(self.slots):
            raise ValueError(
                f"{len(self.listed_views)} views do not fit the {len(self.slots)} slot(s) of layout {self.layout!r}; "
                "remove views, or choose `grid` or `custom`"
            )

    @property
    def listed_views(self) -> tuple[View, ...]:
        """The views, or none while they are still to be found in a dataset."""
        return () if isinstance(self.views, FoundViews) else self.views

    @property
    def has_gaps(self) -> bool:
        return any(part.sparse for part in (*self.state, *self.action))

    @property
    def aheads(self) -> dict[str, int]:
        """By action part, for those that come from later steps."""
        return {part.name: part.ahead for part in self.action if part.ahead}

    @property
    def slots(self) -> tuple[Slot, ...]:
        """The layout's slots in view order, unused ones included."""
        if self.layout == "custom":
            return tuple(view.slot for view in self.listed_views if view.slot)
        if self.layout == "row":
            count = len(self.listed_views) if self.listed_views else FoundViews().first
            return tuple(Slot(top=0, left=nth / count, height=1, width=1 / count) for nth in range(count))
        if self.layout == "auto":
            return SLOTS["single" if len(self.listed_views) == 1 else "grid"]
        return SLOTS[self.layout]


class Piece(NamedTuple):
    """Some of a column's numbers."""

    column: str
    start: int
    stop: int

    @property
    def width(self) -> int:
        return self.stop - self.start


def gather(parts: Mapping[str, tuple[Piece, ...]], columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Cut parts [..., width] out of columns [..., column width]."""
    return {
        name: np.concatenate([columns[column][..., start:stop] for column, start, stop in pieces], axis=-1)
        for name, pieces in parts.items()
    }


class Robot(Section):
    embodiment: Embodiment
    """With its id, views and prompt given, and each part's width, rotation and absoluteness."""
    cameras: tuple[str | None, ...]
    """Each view's key in the dataset; None for an optional view that it lacks."""
    instructions: tuple[str, ...]
    state: dict[str, tuple[Piece, ...]]
    action: dict[str, tuple[Piece, ...]]
    column_widths: dict[str, int]
    """Of the columns that the parts come from, in the dataset's order."""
    steps_per_second: float
    """The rate of the actions in a sample."""
    bgr_cameras: tuple[str, ...] = ()
    """Those of `cameras` whose arrays have blue first, in the dataset and so in an observation."""
    bottom_rows: tuple[Piece, ...] = ()
    """The last rows of its 4×4 poses, which no part holds."""


def stable_id(identity: str, taken: Collection[int] = ()) -> int:
    """An embodiment id that depends on `identity` alone, unless that one is taken."""
    first = zlib.crc32(unicodedata.normalize("NFC", identity).encode(errors="replace"))
    candidates = (_FREE_IDS[(first + step) % len(_FREE_IDS)] for step in range(len(_FREE_IDS)))
    return next((number for number in candidates if number not in taken), max([_FREE_IDS.stop, *taken]) + 1)
