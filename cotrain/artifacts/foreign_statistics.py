"""The statistics files of LeRobot, openpi and FastWAM, cut into a robot's parts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cotrain.artifacts.state import StoredStatistics
from cotrain.errors import CotrainError, listing
from cotrain.recipe.embodiment import Robot, gather
from cotrain.steps.base import Chain
from cotrain.steps.normalize import PartStatistics, measured_parts
from cotrain.steps.space import KINDS, ByPart, Kind, Space

_KEYS = ("mean", "std", "min", "max", "q01", "q99")


def foreign_statistics(stored: Mapping[str, Any], robot: Robot, path: str) -> StoredStatistics | None:
    """None if the file is none of theirs."""
    try:
        if "norm_stats" in stored:
            vectors = {
                kind: _numbers(stored["norm_stats"].get(key, {}))
                for kind, key in zip(KINDS, ("state", "actions"), strict=True)
            }
            return _from_vectors(vectors, robot)
        if any(isinstance(one, dict) and "global_mean" in one for one in stored.get("action", {}).values()):
            return _from_vectors({kind: _joined(stored.get(kind, {})) for kind in KINDS}, robot)
        columns = {name: one for name, one in stored.items() if isinstance(one, dict) and one.keys() & _KEYS}
        return _from_columns(columns, robot) if columns else None
    except (AttributeError, TypeError, ValueError, KeyError) as error:
        if isinstance(error, CotrainError):
            raise error.about(file=path) from None
        raise CotrainError(
            "its statistics are not lists of numbers.", "Check that it is the right file.", file=path
        ) from None


def _numbers(entry: Mapping[str, Any], prefix: str = "") -> dict[str, np.ndarray]:
    return {
        key: np.array(entry[prefix + key], np.float64).ravel() for key in _KEYS if entry.get(prefix + key) is not None
    }


def _joined(entries: Mapping[str, Any]) -> PartStatistics:
    members = [_numbers(entry, "global_") for entry in entries.values()]
    return {key: np.concatenate([member[key] for member in members]) for key in (members[0] if members else ())}


def _from_vectors(vectors: Mapping[Kind, PartStatistics], robot: Robot) -> StoredStatistics:
    """They describe what the model takes: the parts after the steps, side by side, and perhaps zeros after them."""
    space = Chain.bind(robot.embodiment).output
    return StoredStatistics.of(ByPart(*(_split(space, kind, vectors[kind]) for kind in KINDS)))


def _split(space: Space, kind: Kind, vectors: PartStatistics) -> dict[str, PartStatistics]:
    width = len(space.dimensions(kind))
    for values in vectors.values() if width else ():
        if len(values) < width or values[width:].any():
            cause = f"its {kind} is {len(values)} wide, and that of the embodiment {width}."
            raise CotrainError(cause, "Give the embodiment the parts that they were taken with, in that order.")
    split = {key: space.split(kind, values) for key, values in vectors.items()}
    return {name: {key: parts[name] for key, parts in split.items()} for name in space[kind]}


def _from_columns(stored: Mapping[str, Any], robot: Robot) -> StoredStatistics:
    """LeRobot's describe the recorded columns, so they hold only for the parts that no step changes."""
    chain = Chain.bind(robot.embodiment)
    needed = measured_parts(chain.output, robot.embodiment.normalize)
    kept = chain.parts_alike(Chain.bind(robot.embodiment.with_changes(steps=())))
    if changed := [f"{kind} {name!r}" for kind, name in needed if (kind, name) not in kept]:
        cause = f"it describes the recorded columns, and the steps change {listing(changed)}."
        raise CotrainError(cause, "Remove those steps, or give the dataset `statistics: false`.")
    found: dict[str, dict[str, PartStatistics]] = {kind: {} for kind in KINDS}
    for kind, name in needed:
        pieces = getattr(robot, kind)[name]
        columns = {piece.column: _numbers(stored.get(piece.column, {})) for piece in pieces}
        for column, numbers in columns.items():
            if {len(values) for values in numbers.values()} != {width := robot.column_widths[column]}:
                cause = f"it has no statistics of a column {column!r} that is {width} wide. It has: {listing(stored)}."
                raise CotrainError(cause, "Pin the file of a dataset with the same columns.")
        keys = [key for key in _KEYS if all(key in numbers for numbers in columns.values())]
        found[kind][name] = {
            key: gather({name: pieces}, {column: one[key] for column, one in columns.items()})[name] for key in keys
        }
    return StoredStatistics.of(ByPart(**found))
