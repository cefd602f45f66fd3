"""Guess a robot's parts and camera roles from names, and which actions follow the state from values."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from cotrain.errors import CotrainError, DataFault
from cotrain.formats.dataset import Dataset
from cotrain.formats.schema import Schema
from cotrain.formats.words import words_of
from cotrain.mixture.binding import bind
from cotrain.recipe.embodiment import Part
from cotrain.recipe.loading import builtin_embodiments, load_embodiment
from cotrain.recipe.pieces import Piece, gather
from cotrain.recipe.robot import Robot
from cotrain.spacing import evenly
from cotrain.tools.init.dimensions import UNKNOWN, read_dimensions

# Grippers and hands are better absolute, and angles that wrap round must not be subtracted.
_RELATIVE_KINDS = {"joints", "position", "head", "leg", "torso"}
_NEVER_RELATIVE = re.compile(
    r"grip|finger|claw|jaw|effector|roll|pitch|yaw|euler|quat|rot|orient|cartesian|pose|"
    r"\b(\w*hands?|thumb|ori|rpy|axis ?angle|other|base)\b"
)
_TOOL = re.compile(r"\b(ee|eef|tcp|end|tool)\b")
_MOST_ARM_JOINTS = 8
_EPISODES_COMPARED = 10


def split_by_names(part: Part, schema: Schema) -> list[Part]:
    """A whole column as runs of joints, grippers and so on, limb by limb; as it is if its names say too little."""
    names = schema.columns[part.column].dimension_names if part.column else None
    dimensions = read_dimensions(names or ())
    runs = [(name, len(list(members))) for name, members in groupby(one.part for one in dimensions)]
    is_interleaved = max(Counter(name for name, _ in runs).values(), default=0) > 2
    if is_interleaved or 2 * sum(one.kind == UNKNOWN for one in dimensions) >= len(dimensions):
        return [part]
    parts: list[Part] = []
    start = 0
    for name, width in runs:
        distinct = f"{name}_2" if any(one.name == name for one in parts) else name
        parts.append(Part(name=distinct, column=part.column, slice=(start, start + width)))
        start += width
    return parts


def camera_role(name: str) -> str:
    """One of wrist, head and exterior."""
    if re.search(r"wrist|hand|gripper|(left|right)_arm", name, re.IGNORECASE):
        return "wrist"
    return "head" if re.search(r"(?<!over)head|(?<!l)ego", name, re.IGNORECASE) else "exterior"


def tracking_parts(dataset: Dataset, robot: Robot) -> list[str]:
    """Action parts that stay much closer to the state of their name than that state varies."""
    states = {part.name: part for part in robot.embodiment.state}
    paired = [
        part.name
        for part in robot.embodiment.action
        if part.absolute and part.name in states and part.width == states[part.name].width
        if part.rotation
        or _may_subtract(part.name, [*robot.action[part.name], *robot.state[part.name]], dataset.schema)
    ]
    if not paired:
        return []
    reader = dataset.reader()
    episodes = np.flatnonzero(reader.index.lengths)
    read = reader.whole_episodes(episodes[evenly(len(episodes), _EPISODES_COMPARED)], list(robot.column_widths))
    tables = [columns for _, columns in read if not isinstance(columns, DataFault)]
    if not tables:
        return []
    columns = {name: np.concatenate([table[name] for table in tables]) for name in robot.column_widths}
    state, action = gather(robot.state, columns), gather(robot.action, columns)
    by_episode = [gather(robot.action, table) for table in tables]
    rotations = {part.name for part in robot.embodiment.action if part.rotation}
    return [
        name
        for name in paired
        if _tracks(action[name], state[name])
        if name in rotations or not (_has_switch(action[name]) or any(_wraps(one[name]) for one in by_episode))
    ]


def _may_subtract(name: str, pieces: Sequence[Piece], schema: Schema) -> bool:
    """Whether the names show one limb's joints or one position, with no angle of a pose, gripper or hand among them."""
    words, width = " ".join(words_of(name)), max(piece.width for piece in pieces)
    if _NEVER_RELATIVE.search(words) or width > (3 if _TOOL.search(words) else _MOST_ARM_JOINTS):
        return False
    for column, start, stop in pieces:
        kinds = {one.kind for one in read_dimensions(schema.columns[column].dimension_names or ())[start:stop]}
        if not (kinds <= _RELATIVE_KINDS or kinds == {UNKNOWN}) or ("position" in kinds and width > 3):
            return False
    return True


def _wraps(values: np.ndarray) -> bool:
    """Whether a dimension of one episode's [rows, width] jumps by about a full turn, in radians or degrees."""
    with np.errstate(invalid="ignore"):
        jumps, ends = np.abs(np.diff(values, axis=0)), np.fmax.reduce(np.abs(values))
    return any(((jumps > 0.8 * turn) & (ends < 1.01 * turn)).any() for turn in (2 * np.pi, 360))


def _has_switch(values: np.ndarray) -> bool:
    """Whether a dimension of [rows, width] takes just two values, as a gripper's command often does."""
    return any(len(np.unique(one[np.isfinite(one)])) == 2 for one in values.T)


def _tracks(action: np.ndarray, state: np.ndarray) -> bool:
    finite = np.isfinite(action).all(axis=1) & np.isfinite(state).all(axis=1)
    return bool(
        finite.any() and np.mean((action[finite] - state[finite]) ** 2) < 0.25 * state[finite].var(axis=0).mean()
    )


def fitting_builtins(schema: Schema) -> Sequence[str]:
    """Those that find all their views and parts. One that takes any cameras must also match the robot's type."""
    fitting = []
    for name in builtin_embodiments():
        embodiment = load_embodiment(name)
        try:
            robot, _ = bind(embodiment, schema, schema.fps)
        except CotrainError:
            continue
        if not embodiment.action:
            fits = not schema.action_parts and not any(column.startswith("action") for column in schema.columns)
        else:
            is_named = name[:4] in (schema.robot_type or "").lower()
            fits = robot.embodiment.instance == "ordinary" and (bool(embodiment.listed_views) or is_named)
        fitting += [name] * fits
    return fitting
