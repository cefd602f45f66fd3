"""Guess from the names of a column's dimensions what each one measures, and which limb it belongs to."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from cotrain.formats.words import words_of

UNKNOWN = "other"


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


class Dimension(NamedTuple):
    limb: str  # such as left, arm2, or empty
    kind: str  # such as joints, gripper, position or orientation

    @property
    def part(self) -> str:
        return f"{self.limb}_{self.kind}".removeprefix("_")


def read_dimensions(names: Sequence[str]) -> list[Dimension]:
    """Names are read together: `wrist_roll` is a joint after `elbow`, but an angle of a pose after `wrist_z`."""
    spelt = [_UNIT.sub("", " ".join(words_of(name))) for name in names]
    if {"l", "r"} <= {word for name in spelt for word in name.split()}:
        spelt = [re.sub(r"\br\b", "right", re.sub(r"\bl\b", "left", name)) for name in spelt]
    has_thumb = any("thumb" in name for name in spelt)
    found: list[Dimension] = []
    for name, limb in zip(spelt, _limbs(spelt), strict=True):
        before = [one.kind for one in found[-3:] if one.limb == limb]
        kind = _kind(name, before, has_thumb=has_thumb)
        quantity = next((quantity for quantity, words in _QUANTITIES.items() if words.search(name)), None)
        if quantity and kind != "base":
            kind = quantity if kind == UNKNOWN else f"{kind.removesuffix('s')}_{quantity}"
        found.append(Dimension(limb, kind))
    return _by_chain(spelt, found)


def _by_chain(names: Sequence[str], found: Sequence[Dimension]) -> list[Dimension]:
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
