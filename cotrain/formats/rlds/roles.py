"""Sort a dataset's features into cameras, columns and texts."""

import re
from collections.abc import Mapping

from cotrain import limits
from cotrain.errors import CotrainError, listing
from cotrain.formats.cameras import named_only, why_not_colour
from cotrain.formats.rlds.values import TEXT, Feature
from cotrain.formats.schema import NamedPart, NumericColumn, Schema
from cotrain.recipe.pieces import Piece

_SMALLEST_SIDE = 8  # of a tensor that is taken for a picture
_WIDEST_STATE = 128  # a wider observation is an embedding, a map or a cloud of points
_NO_VIEW = re.compile(r"depth(?!.*(rgb|colou?r))|segment|mask|goal|flow", re.IGNORECASE)
# Open X-Embodiment's names for the parts of an action that are changes.
_CHANGE = re.compile(r"world_vector|displacement|residual|\brel_")
_INSTRUCTION = "language_instruction"


def schema_of(features: Mapping[str, Feature], fps: float, widths: Mapping[str, int]) -> Schema:
    per_step = {name: feature for name, feature in features.items() if feature.is_per_step}
    pictures = {name: feature for name, feature in per_step.items() if _is_picture(feature)}
    unusable = {name: why for name, feature in pictures.items() if (why := _why_unusable(feature))}
    usable = [name for name in pictures if name not in unusable]
    if not usable:
        causes = f" ({listing(f'{name}: {why}' for name, why in unusable.items())})" if unusable else ""
        raise CotrainError(f"its steps have no camera{causes}.", "Give a dataset with one picture at each step.")
    columns = _columns(per_step, widths)
    texts = _texts(features)
    return Schema(
        fps=fps,
        robot_type=None,
        columns=columns,
        cameras={
            short if (short := name.removeprefix("observation.")) not in usable else name: name for name in usable
        },
        unusable_cameras=unusable,
        state_parts={},
        action_parts={
            name.removeprefix("action."): NamedPart(Piece(name, 0, column.width), not _CHANGE.search(name))
            for name, column in columns.items()
            if name.startswith("action.")
        },
        texts=texts,
        parts_file="features.json",
        named_only_cameras=named_only({name: _why_no_view(name, pictures[name]) for name in usable}),
        named_only_columns=frozenset(
            name
            for name, column in columns.items()
            if name in texts
            or name in pictures
            or (column.width > _WIDEST_STATE and name not in ("observation.state", "state", "action", "actions"))
        ),
    )


def varying(features: Mapping[str, Feature]) -> list[str]:
    """The names of the numbers whose count differs from step to step."""
    return [name for name, one in features.items() if one.is_per_step and _is_numeric(one) and one.size is None]


def episode_fields(features: Mapping[str, Feature]) -> list[str]:
    """The names of the single values that belong to a whole episode."""
    return [
        name
        for name, one in features.items()
        if not one.is_per_step and one.size == 1 and not one.sequences and one.encoding != "image"
    ]


def _columns(per_step: Mapping[str, Feature], widths: Mapping[str, int]) -> dict[str, NumericColumn]:
    if unknown := [name for name in widths if name not in varying(per_step)]:
        raise CotrainError(
            f"`widths` names {listing(unknown)}.", f"Name features whose size varies: {listing(varying(per_step))}."
        )
    columns = {name: NumericColumn(width) for name, width in widths.items()}
    for name, one in per_step.items():
        if _is_numeric(one) and one.size and one.size <= limits.COLUMN_WIDTH:
            dtype = "float32" if (one.dtype, one.encoding) == ("float64", "none") else one.dtype  # the rest is lost
            columns[name] = NumericColumn(one.size, shape=(*one.sequences, *one.shape), dtype=dtype)
    return dict(sorted(columns.items()))


def _texts(features: Mapping[str, Feature]) -> dict[str, str]:
    """The steps' own come first, as the first of several likely names is the one that is taken."""
    names = [name for name, one in features.items() if one.is_per_step and (one.dtype == TEXT or _is_spelt(one))]
    names += [name for name in episode_fields(features) if features[name].dtype == TEXT]
    natural = [name for name in names if name.endswith(f"natural_{_INSTRUCTION}")]
    usual = {_INSTRUCTION: natural[0]} if natural and _INSTRUCTION not in names else {}
    return usual | {name: name for name in names}


def _is_spelt(feature: Feature) -> bool:
    """Whether it is text in the form of integers."""
    is_vector = len(feature.shape) == 1 and (feature.size or 0) > 1 and not feature.sequences
    return is_vector and "int" in feature.dtype and feature.path[-1].endswith("instruction")


def _is_picture(feature: Feature) -> bool:
    if feature.encoding == "image":
        return True
    *sides, channels = feature.shape or (0,)
    return feature.dtype == "uint8" and len(sides) == 2 and min(sides) >= _SMALLEST_SIDE and channels in (1, 3, 4)


def _is_numeric(feature: Feature) -> bool:
    """Maps of depth or labels are numbers too."""
    return feature.dtype != TEXT and (not _is_picture(feature) or feature.shape[-1:] == (1,))


def _why_no_view(name: str, feature: Feature) -> str | None:
    is_doubtful = _NO_VIEW.search(name) or feature.shape[2] == 1
    return "it seems not to be a colour view" if is_doubtful else why_not_colour(name)


def _why_unusable(feature: Feature) -> str | None:
    if feature.sequences or len(feature.shape) != 3:
        return "it is not one picture a step"
    if feature.dtype not in ("uint8", "uint16"):
        return "a depth map, not a colour camera"
    if feature.shape[0] * feature.shape[1] > limits.FRAME_PIXELS:
        return f"its pictures are past the limit of {limits.FRAME_PIXELS:,} pixels"
    return None
