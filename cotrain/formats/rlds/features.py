"""Read features.json, the tree that says what an episode holds."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from cotrain import limits
from cotrain.errors import CotrainError, listing
from cotrain.formats.rlds.values import TEXT, Feature
from cotrain.recipe.section import explain
from cotrain.storage.file import File
from cotrain.storage.json_files import read_json

FEATURES = "features.json"
MOST_FEATURES = 10_000
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES = {TEXT, "bool", "float16", "float32", "float64", *_INTEGERS}
_Side = Annotated[int, Field(ge=-1, lt=2**31)]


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
