"""From a table's columns to the parts of state and action that enter the steps."""

from collections.abc import Mapping

import numpy as np

from cotrain.recipe.conditions import rows_meeting
from cotrain.recipe.embodiment import Part, Piece, Robot, gather
from cotrain.steps.space import KINDS, ByPart, Motion

RowParts = ByPart[np.ndarray]  # float64 [rows, width]; in a sparse part, NaN where a row has no value


def part_of(part: Part, pieces: tuple[Piece, ...], columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """[..., width], from the same rows of each column."""
    return masked(part, gather({part.name: pieces}, columns)[part.name], columns)


def masked(part: Part, values: np.ndarray, columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """NaN in the rows that a sparse part lacks, or that are not valid."""
    if not part.sparse:
        return values
    is_valid = np.isfinite(values).all(axis=-1)
    for name, condition in part.valid.items():
        if name in columns:  # an observation need not have it
            is_valid = is_valid & rows_meeting(name, condition, columns[name])
    return np.where(is_valid[..., None], values, np.nan)


def episode_parts(robot: Robot, columns: Mapping[str, np.ndarray], rows_per_step: float) -> RowParts:
    """Of a whole episode."""

    def shifted(part: Part, values: np.ndarray) -> np.ndarray:
        rows = np.arange(len(values)) + int(np.floor(part.ahead * rows_per_step + 0.5))
        return np.where(rows[:, None] < len(values), values[rows.clip(0, len(values) - 1)], np.nan)

    found: dict[str, dict[str, np.ndarray]] = {kind: {} for kind in KINDS}
    for kind in KINDS:
        for part in getattr(robot.embodiment, kind):
            values = part_of(part, getattr(robot, kind)[part.name], columns)
            found[kind][part.name] = shifted(part, values) if part.ahead else values
    return ByPart(**found)


def finite_rows(robot: Robot, parts: RowParts, length: int) -> np.ndarray:
    """bool [length]: whether every number that the robot must have is finite."""
    dense = [parts[kind][part.name] for kind in KINDS for part in getattr(robot.embodiment, kind) if not part.sparse]
    return np.logical_and.reduce([np.ones(length, bool), *(np.isfinite(values).all(axis=1) for values in dense)])


def whole_blocks(finite: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """int64: every row at which a block starts that has only finite rows and ends inside the episode."""
    anchors = np.arange(len(finite) - offsets[-1])
    return anchors if finite.all() else anchors[finite[anchors[:, None] + offsets].all(axis=1)]


def blocks_of(parts: RowParts, anchors: np.ndarray, offsets: np.ndarray, starts: np.ndarray | None = None) -> Motion:
    """The blocks that start at these rows. Given the `starts` of a window's blocks, each comes as any of those."""
    origin = None
    if starts is not None:
        chosen, nth = np.nonzero(anchors[:, None] >= starts)
        anchors = anchors[chosen]
        origin = {name: part[anchors - starts[nth]] for name, part in parts.state.items()}
    rows = anchors[:, None] + offsets
    # `take` copies whole rows, five times as fast as indexing does.
    action = {name: part.take(rows, axis=0) for name, part in parts.action.items()}
    return Motion({name: part[anchors] for name, part in parts.state.items()}, action, origin)
