"""Where things are in a dataset's HDF5 files. A family's file and a recipe's `options` have the same keys."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from cotrain.errors import listing
from cotrain.recipe.embodiment import ColumnSlice, Rotation
from cotrain.recipe.loading import CONFIGS, read_yaml
from cotrain.recipe.section import Section

_PART = re.compile(r"\{([A-Za-z_]\w*)\}")

CUSTOM = "custom"  # the family beneath all others

Item = TypeVar("Item")
Several = Annotated[
    tuple[Item, ...], BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given])
]
Colours = Literal["rgb", "bgr"]


def parts_of(template: str, text: str) -> dict[str, str] | None:
    """What each name stands for, or None if the text does not fit."""
    match = _pattern(template).fullmatch(text)
    return match and dict(zip(_PART.findall(template), match.groups(), strict=True))


def filled(template: str, parts: Mapping[str, str]) -> str | None:
    """None if a part is not known."""
    if any(name not in parts for name in _PART.findall(template)):
        return None
    return _PART.sub(lambda match: parts[match[1]], template)


@cache
def _pattern(template: str) -> re.Pattern[str]:
    return re.compile("([^/]+?)".join(map(re.escape, _PART.split(template)[::2])))


class Spans(Section):
    """The keys of a record that gives a text for some rows."""

    start: str
    """The key of the record's first row."""
    stop: str
    """The key of one past its last row."""
    text: str
    """The key of its text."""


class Source(Section):
    """Where a text or a frame rate is."""

    attribute: str | None = None
    """Of the episode's group, or of the nearest group above it. GROUP/NAME is that of a group below it."""
    array: str | None = None
    """An array in the episode."""
    file: Several[str] = ()
    """Templates for a JSON, CSV or .txt file, from the HDF5 file's folder. The first that exists is read."""
    name: str | None = None
    """A template of parts of the path. Underscores become spaces."""
    value: str | PositiveFloat | None = None
    """The same for every episode."""
    record: dict[str, str] = Field(default_factory=dict)
    """Picks from a list of records the one that has these values, which are templates."""
    key: str | None = None
    """Dotted keys into JSON, or a CSV column."""
    holds_json: bool = False
    """Whether the attribute or array is one string of JSON, as `key` implies."""
    spans: Spans | None = None
    """The keys of a list of records, each of which gives a text for some rows."""
    when: dict[str, str] = Field(default_factory=dict)
    """Attributes, and the values that they must have."""

    @model_validator(mode="after")
    def _has_one_place(self) -> Self:
        if sum(map(bool, (self.attribute, self.array, self.file, self.name, self.value))) != 1:
            raise ValueError("give exactly one of `attribute`, `array`, `file`, `name` and `value`")
        return self


class Derived(Section):
    """A column made of arrays, side by side."""

    arrays: Annotated[Several[str], Field(min_length=1)]
    """The arrays to put side by side."""
    ahead: NonNegativeInt = 0
    """Row t holds the arrays' row t + `ahead`. Episodes lose that many rows at their end."""
    from_range: tuple[float, float] | None = None
    """Scale this range to 0 to 1. The column exists only where the arrays' first values lie in about that range."""


class DeclaredPart(ColumnSlice):
    absolute: bool = True
    rotation: Rotation | None = None


def _as_part(given: Any) -> Any:
    return {"column": given} if isinstance(given, str) else given


DeclaredParts = dict[str, Several[Annotated[DeclaredPart, BeforeValidator(_as_part)]]]


class Layout(Section):
    """In a template, `{NAME}` stands for a part of a path. Arrays are named from the episode's group."""

    family: str | None = None
    """Whose keys apply where these are silent; by default recognised from the files. `custom` is none."""
    files: Several[str] = ("*",)
    """Globs, from the dataset's folder, of the HDF5 files to use."""
    path: Several[str] = ()
    """Templates for the end of a file's path, which name its parts."""
    episodes: str | None = None
    """A template for the groups that are episodes. Without it, a file is an episode."""
    masks: str | None = None
    """A group whose arrays list episodes by name."""
    length_from: str | None = None
    """An array, or a glob, with one row for each step; by default the state's."""
    final_observation: bool = False
    """Whether arrays may have one row more than that, for what followed the last action. It is not used."""
    ignore: Several[str] = ()
    """Globs of arrays to leave out."""
    fps: Several[Source] = ()
    """Sources of the frame rate. The entry's own `fps` overrules them."""
    step_seconds: Several[Source] = ()
    """In place of `fps`: numbers whose product is the time from one row to the next."""
    control: Several[Source] = ()
    """What says whether the action holds deltas: true or false, or a mode with a word such as delta or absolute."""
    success: str | None = None
    """An array whose last row says whether the episode succeeded."""
    cameras: Several[str] = ()
    """Arrays or templates with `{camera}`; by default every array of pictures."""
    videos: dict[str, str] = Field(default_factory=dict)
    """By camera, a template for its video, from the HDF5 file's folder."""
    raw_colours: Colours = "rgb"
    """The order of the colours in arrays of pixels."""
    encoded_colours: Colours = "rgb"
    """The order in encoded pictures, as an ordinary decoder shows them."""
    opencv_colours: str | None = None
    """In place of `encoded_colours`: a template for the array that says in which order OpenCV was given the frames."""
    rgb_marker: str | None = None
    """An encoded picture that has this comment in its header is RGB, whatever the others are."""
    raw_sizes: tuple[tuple[PositiveInt, PositiveInt], ...] = ()
    """Heights and widths, for entries that hold bare pixels in place of a JPEG."""
    bottom_up: bool | dict[Literal["unless"], dict[str, str]] = False
    """Whether the bottom row is stored first; or that it is, `unless` attributes have these values."""
    columns: dict[str, Derived] = Field(default_factory=dict)
    """New columns, by name."""
    sparse: dict[str, Several[str]] = Field(default_factory=dict)
    """By glob of arrays that may hold only some rows: the arrays that may list those rows, from the same group."""
    fill: dict[str, float] = Field(default_factory=dict)
    """Arrays of one number a row that a file may lack, each with the value that it then has."""
    state: DeclaredParts = Field(default_factory=dict)
    """By name: a column, a mapping with a part's `column`, `slice`, `absolute` and `rotation`, or a list to try."""
    action: DeclaredParts = Field(default_factory=dict)
    """Likewise."""
    texts: dict[str, Several[Source]] = Field(default_factory=dict)
    """Lists of sources, by name. Each row takes the first that has a text for it."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.family is not None and self.family not in family_names():
            raise ValueError(f"family: there is no {self.family!r}; choose from: {listing(family_names())}")
        if self.episodes is not None and "{" in self.episodes.rpartition("/")[0]:
            raise ValueError("episodes: only the last part may vary, as in data/demo_{episode}")
        if any(source.file or source.name for source in self.fps):
            raise ValueError("fps: give an `attribute` or an `array`, or set the dataset's own `fps`")
        return self

    def has_every_row(self, rows: int, stored: int) -> bool:
        return rows in (stored, stored + self.final_observation)

    @property
    def spare_rows(self) -> int:
        return max((column.ahead for column in self.columns.values()), default=0)


class Family(Layout):
    """A layout that is known by name."""

    has: tuple[str, ...] = ()
    """The arrays and groups by which an episode is recognised. The family with the most of them is taken."""
    has_attributes: tuple[str, ...] = ()
    """Likewise, of an episode's group or one above it."""
    folders: str | None = None
    """A glob that one folder of each file's path must match; several are separated by `|`."""
    only_below: str | None = None
    """If the dataset has this folder, no other is searched."""
    robot_type: str | None = None
    fps_hint: str = ""
    cameras_hint: str = ""


@cache
def family_names() -> list[str]:
    return sorted(path.stem for path in (CONFIGS / "hdf5").glob("*.yaml"))


@cache
def load_family(name: str) -> Family:
    path = CONFIGS / "hdf5" / f"{name}.yaml"
    own = Family.parse(read_yaml(path), path)
    return (own if name == CUSTOM else with_keys(load_family(own.family or CUSTOM), own)).with_changes(family=name)


def with_keys(family: Family, given: Layout) -> Family:
    """Each key that is given replaces the family's, whole."""
    return family.with_changes(**{key: getattr(given, key) for key in given.model_fields_set - {"family"}})
