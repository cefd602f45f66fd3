"""Guess a robot's parts and camera roles from names, and which actions follow the state from values."""

import re
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from cotrain.errors import CotrainError, DataFault
from cotrain.formats.dataset import Dataset
from cotrain.formats.schema import Schema
from cotrain.mixture.binding import bind
from cotrain.recipe.embodiment import Part
from cotrain.recipe.loading import builtin_embodiments, load_embodiment
from cotrain.recipe.pieces import gather
from cotrain.recipe.robot import Robot
from cotrain.spacing import evenly

_SIDES = {"left": r"left|^l[_.]", "right": r"right|^r[_.]"}
_PART_WORDS = {  # the first that matches a dimension's name
    "gripper": r"grip|finger|claw|jaw",
    "head": r"head|neck",
    "base": r"base_(vel|x|y|theta|lin|ang)|wheel|^(x|y|theta)\.vel|(linear|angular)_vel",
    "joint_velocities": r"(joint|motor).*vel",
    "joints": r"joint|motor|shoulder|elbow|wrist|forearm|waist|^[jq]_?\d",
    "orientation": r"roll|pitch|yaw|axis_angle|rot|quat|(?<![a-z])(r[xyz]|q[wxyz])$",
    "position": r"(?<![a-z])d?[xyz](\.pos)?$",
}
# Grippers are better absolute, and angles that wrap round must not be subtracted.
_NEVER_RELATIVE = "|".join([_PART_WORDS["gripper"], _PART_WORDS["orientation"], "orientation|euler|cartesian|pose|eef"])
_EPISODES_COMPARED = 10


def split_by_names(part: Part, schema: Schema) -> list[Part]:
    """A whole column as runs of joints, grippers and so on, left and right; as it is if its names say too little."""
    names = schema.columns[part.column].dimension_names if part.column else None
    kinds = [_part_name(name.lower()) for name in names or ()]
    if not kinds or None in kinds:
        return [part]
    runs = [(str(kind), len(list(members))) for kind, members in groupby(kinds)]
    if len(dict(runs)) < len(runs):
        return [part]
    ends = np.cumsum([width for _, width in runs]).tolist()
    return [
        Part(name=name, column=part.column, slice=(end - width, end))
        for (name, width), end in zip(runs, ends, strict=True)
    ]


def _part_name(dimension: str) -> str | None:
    kind = next((kind for kind, words in _PART_WORDS.items() if re.search(words, dimension)), None)
    kind = kind or ("joints" if "arm" in dimension else None)  # last, as left_arm_roll is an angle
    side = next((f"{side}_" for side, words in _SIDES.items() if re.search(words, dimension)), "")
    return kind and side + kind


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
        if part.rotation or not re.search(_NEVER_RELATIVE, part.name)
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
    return [name for name in paired if _tracks(action[name], state[name])]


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
            fits = not any(column.startswith("action") for column in schema.columns)
        else:
            is_named = name[:4] in (schema.robot_type or "").lower()
            fits = robot.embodiment.instance == "ordinary" and (bool(embodiment.listed_views) or is_named)
        fitting += [name] * fits
    return fitting
