"""Read features.json, the tree that says what an episode holds, and sort it into cameras, columns and texts."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from cotrain import limits
from cotrain.errors import CotrainError, listing
from cotrain.formats.base import NamedPart, NumericColumn, Schema
from cotrain.formats.names import named_only, why_not_colour
from cotrain.formats.rlds.values import TEXT, Feature
from cotrain.recipe.embodiment import Piece
from cotrain.recipe.section import explain
from cotrain.storage.base import File
from cotrain.storage.text_files import read_json

FEATURES = "features.json"
MOST_FEATURES = 10_000
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES = {TEXT, "bool", "float16", "float32", "float64", *_INTEGERS}
_Side = Annotated[int, Field(ge=-1, lt=2**31)]

_SMALLEST_SIDE = 8  # of a tensor that is taken for a picture
_WIDEST_STATE = 128  # a wider observation is an embedding, a map or a cloud of points
_NO_VIEW = re.compile(r"depth(?!.*(rgb|colou?r))|segment|mask|goal|flow", re.IGNORECASE)
# Open X-Embodiment's names for the parts of an action that are changes.
_CHANGE = re.compile(r"world_vector|displacement|residual|\brel_")
_INSTRUCTION = "language_instruction"


class Message(BaseModel):
    """A protobuf message as JSON: its keys are in camel case, its integers are strings, and a default is left out."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)


class _Shape(Message):
    dimensions: Annotated[tuple[_Side, ...], Field(max_length=32)] = ()


class _Tensor(Message):
    dtype: str = "uint8"
    shape: _Shape = _Shape()
    encoding: str = "none"


class _Dictionary(Message):
    features: dict[str, "_Node"] = {}


class _Sequence(Message):
    feature: "_Node"
    length: _Side = -1


class _Node(Message):
    """It has one of these, or a kind that is not read. Its `pythonClassName` is never looked at."""

    features_dict: _Dictionary | None = None
    sequence: _Sequence | None = None
    tensor: _Tensor | None = None
    image: _Tensor | None = None
    text: dict[str, Any] | None = None
    class_label: dict[str, Any] | None = None


def read_features(file: File) -> tuple[dict[str, Feature], list[str]]:
    """By name, sorted, as the file's own order is arbitrary; and the names of those of kinds that are not read."""
    try:
        root = _Node.model_validate(read_json(file))
    except ValidationError as error:
        raise CotrainError(explain(error), "\nRestore the file.", file=file) from None
    if root.features_dict is None:
        raise CotrainError(
            "has no `featuresDict`.", "Build the dataset with TensorFlow Datasets 4.5 or later.", file=file
        )
    tops = root.features_dict.features
    steps = tops.get("steps", _Node()).sequence
    if steps is None or steps.feature.features_dict is None:
        raise CotrainError(
            f"has no sequence of `steps`, so this is a TensorFlow dataset but not RLDS. It has: {listing(tops)}.",
            "Give a dataset of episodes.",
            file=file,
        )
    leaves = [
        leaf for name, top in tops.items() for leaf in _leaves(steps.feature if name == "steps" else top, (name,))
    ]
    if len(leaves) > MOST_FEATURES:
        raise CotrainError(f"its features are past the limit of {MOST_FEATURES:,}.", "Remove some.", file=file)
    # An episode's own feature gives way to a step's of the same name.
    leaves.sort(key=lambda leaf: (leaf.name, leaf.is_per_step))
    if twice := [name for (name, _), count in Counter((x.name, x.is_per_step) for x in leaves).items() if count > 1]:
        raise CotrainError(f"two features would be called {twice[0]!r}.", "Rename one of them.", file=file)
    unread = [leaf.name for leaf in leaves if leaf.is_per_step and not _is_read(leaf)]
    return {leaf.name: leaf for leaf in leaves if _is_read(leaf)}, unread


def _leaves(node: _Node, path: tuple[str, ...], sequences: tuple[int, ...] = ()) -> Iterator[Feature]:
    if node.features_dict:
        for name, child in node.features_dict.features.items():
            yield from _leaves(child, (*path, name), sequences)
    elif node.sequence:
        yield from _leaves(node.sequence.feature, path, (*sequences, node.sequence.length))
    elif tensor := node.tensor or node.image:
        encoding = "image" if node.image else tensor.encoding.lower() or "none"
        yield Feature(path, tensor.dtype, tensor.shape.dimensions, encoding, sequences)
    else:
        dtype = TEXT if node.text is not None else "int64" if node.class_label is not None else "unknown"
        yield Feature(path, dtype, sequences=sequences)


def _is_read(feature: Feature) -> bool:
    if feature.dtype not in _DTYPES or feature.size == 0 or (feature.size or 0) > 4 * limits.FRAME_PIXELS:
        return False
    if not "".join(feature.path).isprintable():
        return False
    if feature.encoding == "none":
        return -1 not in feature.shape  # nothing would say where a step's values end
    return feature.dtype != TEXT and feature.encoding in ("bytes", "zlib", "image")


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
