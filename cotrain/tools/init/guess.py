"""Guess a robot's parts and camera roles from names, and which actions follow the state from values."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from cotrain.arrays import evenly
from cotrain.errors import CotrainError, DataFault
from cotrain.formats.base import Schema
from cotrain.formats.names import words_of
from cotrain.formats.reader import Dataset
from cotrain.mixture.bind import bind
from cotrain.recipe.embodiment import Part, Piece, Robot, gather
from cotrain.recipe.loading import builtin_embodiments, load_embodiment

UNKNOWN = "other"

# Grippers and hands are better absolute, and angles that wrap round must not be subtracted.
_RELATIVE_KINDS = {"joints", "position", "head", "leg", "torso"}
_NEVER_RELATIVE = re.compile(
    r"grip|finger|claw|jaw|effector|roll|pitch|yaw|euler|quat|rot|orient|cartesian|pose|"
    r"\b(\w*hands?|thumb|ori|rpy|axis ?angle|other|base)\b"
)
_TOOL = re.compile(r"\b(ee|eef|tcp|end|tool)\b")
_MOST_ARM_JOINTS = 8
_EPISODES_COMPARED = 10


def _any_of(words: str) -> re.Pattern[str]:
    return re.compile(rf"\b({words})\b")


# Patterns match a name's words, joined by spaces.
_UNIT = re.compile(r" (pos|position|rad|deg|m|mm|cm)$")
_LIMB = re.compile(r"\b(arm|robot|hand|leg|follower|leader) (\d+|[ab])\b|^(?!joint|motor|finger)[a-z]{2,} \d+\b")
_CHAIN = re.compile(r"(.*?) ?(?:joint|motor) \d+")
_AXIS = re.compile(r"(^| )d?[xyz]$")
_ANGLE = _any_of("d?(roll|pitch|yaw)|d?[rwq][xyzw]|rot|rotation|rotate|angle|theta|phi|psi|alpha|beta|gamma")
_ORIENTATION = _any_of(r"euler|rpy|ori|orient\w*|quat\w*|rotvec|rotmat|axis ?angle|rot\w* 6 d")
_BASE = re.compile(r"\bbase (vel|x|y|theta|lin|ang)|wheel|^(x|y|theta) vel|^(linear|angular) vel")
_FINGER = _any_of("index|middle|ring|little")  # only beside a thumb
_BODY = {  # the first that matches
    "hand": _any_of(r"thumb|pinky|hand (\w+ )*fingers?|allegro|inspire|leap|dex\w*"),
    "gripper": re.compile(r"grip|finger|claw|jaw|knuckle|carriage|suction|(?<!end )effector"),
    "head": _any_of("head|neck"),
    "leg": _any_of("legs?|hip|knee|ankle|thigh|calf"),
    "torso": _any_of("torso|trunk|spine"),
    "joints": re.compile("shoulder|elbow|wrist|forearm|waist"),
}
_HAND = _any_of(r"\w*hands?")
_JOINT = re.compile(r"joint|motor|qpos|(^| )[jq] \d")
_POSITION = _any_of(r"pos|position|xyz|trans|translation|location")
_POINT = _any_of(
    r"ee|eef|tcp|end|effector|tool|cartesian|pose|hand|wrist|arm|gripper|head|robot|target|delta|[a-z]+ \d+"
)
_FILLER = _any_of(r"left|right|state|action|observation|abs|world|base|\d+")
_QUANTITIES = {"velocities": _any_of(r"q?vel\w*|speed"), "efforts": _any_of("efforts?|torques?|current|force")}


class GuessedDimension(NamedTuple):
    limb: str  # such as left, arm2, or empty
    kind: str  # such as joints, gripper, position or orientation

    @property
    def part(self) -> str:
        return f"{self.limb}_{self.kind}".removeprefix("_")


def read_dimensions(names: Sequence[str]) -> list[GuessedDimension]:
    """Names are read together: `wrist_roll` is a joint after `elbow`, but an angle of a pose after `wrist_z`."""
    spelt = [_UNIT.sub("", " ".join(words_of(name))) for name in names]
    if {"l", "r"} <= {word for name in spelt for word in name.split()}:
        spelt = [re.sub(r"\br\b", "right", re.sub(r"\bl\b", "left", name)) for name in spelt]
    has_thumb = any("thumb" in name for name in spelt)
    found: list[GuessedDimension] = []
    for name, limb in zip(spelt, _limbs(spelt), strict=True):
        before = [one.kind for one in found[-3:] if one.limb == limb]
        kind = _kind(name, before, has_thumb=has_thumb)
        quantity = next((quantity for quantity, words in _QUANTITIES.items() if words.search(name)), None)
        if quantity and kind != "base":
            kind = quantity if kind == UNKNOWN else f"{kind.removesuffix('s')}_{quantity}"
        found.append(GuessedDimension(limb, kind))
    return _by_chain(spelt, found)


def _by_chain(names: Sequence[str], found: Sequence[GuessedDimension]) -> list[GuessedDimension]:
    """Numbered joints under two prefixes are two limbs, whatever those are called: `fl_joint0`, `fr_joint0`."""
    matches = [_CHAIN.fullmatch(name) if one.kind == "joints" else None for name, one in zip(names, found, strict=True)]
    chains = [
        (one.limb, match[1].replace(" ", "")) if match else None for one, match in zip(found, matches, strict=True)
    ]
    long = [chain for chain, joints in Counter(chains).items() if chain and joints >= 3]
    shared = {limb for limb, count in Counter(limb for limb, _ in long).items() if count > 1}
    return [
        one._replace(limb=chain[1]) if chain in long and chain and one.limb in shared else one
        for one, chain in zip(found, chains, strict=True)
    ]


def _limbs(names: Sequence[str]) -> list[str]:
    """A number marks a limb in `arm1_joint_0`, and not in `arm_1`: there are several, with several dimensions each."""
    numbered = [match[0].replace(" ", "") if (match := _LIMB.search(name)) else "" for name in names]
    limbs = {limb for limb, dimensions in Counter(numbered).items() if limb and dimensions >= 3}
    sides = [next((side for side in ("left", "right") if side in name), "") for name in names]
    return [
        "_".join(filter(None, [side, limb if len(limbs) > 1 and limb in limbs else ""]))
        for side, limb in zip(sides, numbered, strict=True)
    ]


def _kind(name: str, before: Sequence[str], *, has_thumb: bool) -> str:
    """`before` are the kinds of up to three dimensions before it on its limb."""
    in_pose = bool(before) and before[-1] in ("position", "orientation")
    is_joint = "joint" in name or "motor" in name
    if _BASE.search(name):
        return "base"
    if _ORIENTATION.search(name):
        return "orientation"
    if _AXIS.search(name) and not is_joint:
        stem = _AXIS.sub("", name)
        if _ANGLE.search(stem):
            return "orientation"
        # A second triple after a position is more often its angles than another position.
        is_plain = not _FILLER.sub("", _POINT.sub("", stem)).strip() and list(before) != ["position"] * 3
        follows_x = name.endswith("x") or list(before[-1:]) == ["position"]  # unlike the yaw in `r p y`
        return "position" if follows_x and (is_plain or _POSITION.search(stem)) else UNKNOWN
    if in_pose and not is_joint and (_ANGLE.search(name) or re.search(r"(^| )(q \d|w)$", name)):
        return "orientation"
    if has_thumb and _FINGER.search(name):
        return "hand"
    if kind := next((kind for kind, words in _BODY.items() if words.search(name)), None):
        return kind
    if _ANGLE.search(name) and not is_joint:
        return "joints" if "arm" in name and list(before[-1:]) == ["joints"] else "orientation"
    if _HAND.search(name):
        return "hand"
    return "joints" if _JOINT.search(name) or re.search(r"arm( \d+)*$", name) else UNKNOWN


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
