"""Subtasks that the episode list gives as ranges of frames."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_START = re.compile(r"(start|from|first|begin)_(frame|index|idx|step)(_index|_idx)?|frame_(start|from|begin)")
_END = re.compile(r"(end|to|last|stop)_(frame|index|idx|step)(_index|_idx)?|frame_(end|to|stop)")
_TEXT = [  # from the likeliest
    re.compile(name)
    for name in ("action_text", r".*(instruction|text|description|caption)", "(sub_?)?task(_name)?", "label|name|skill")
]

Range = tuple[float, float, str | None]  # the first frame, one past the last, and the text


def range_fields(examples: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    """By source, its fields: one list of records, as AgiBot writes, or three lists, as LeRobot's annotator does."""
    found: dict[str, tuple[str, ...]] = {}
    for name, value in examples.items():
        lists = tuple(name.removesuffix("names") + ending for ending in ("names", "start_frames", "end_frames"))
        if lists[0] == name and all(one in examples for one in lists):
            found[name] = lists
        elif isinstance(value, list) and any(map(_is_range, value)):
            found[name] = (name,)
    return found


def ranges_of(values: Sequence[Any]) -> list[Range] | None:
    """From one episode's values of a source's fields. None if they are not ranges with a text each."""
    lists: list[Any] = [[] if value is None else value for value in values]
    if not all(isinstance(one, list) and len(one) == len(lists[0]) for one in lists):
        return None
    if len(lists) > 1:
        given = [(start, end, text) for text, start, end in zip(*lists, strict=True)]
    elif all(isinstance(record, dict) for record in lists[0]):
        given = [(_first(record, _START), _first(record, _END), _first(record, *_TEXT)) for record in lists[0]]
    else:
        return None
    includes_end = len(lists) > 1  # as LeRobot reads its own lists
    try:
        ranges = [(float(start), float(end) + includes_end, text) for start, end, text in given]
    except (TypeError, ValueError, OverflowError):
        return None
    is_sound = all(start <= stop and isinstance(text, str | None) for start, stop, text in ranges)
    return sorted(ranges, key=lambda one: one[0]) if is_sound else None


def texts_of(ranges: Sequence[Range], frames: np.ndarray) -> np.ndarray:
    """object, like `frames`. The later of two ranges holds, and a frame in none has None."""
    texts = np.full(len(frames), None, object)
    following = {frames[-1] + 1, *(start for start, _, _ in ranges)}
    for start, stop, text in ranges:
        # A gap of one frame shows a writer who counted the last frame in.
        texts[(frames >= start) & (frames < stop + (stop + 1 in following))] = text
    return texts


def _is_range(record: object) -> bool:
    return isinstance(record, dict) and all(_values(record, *keys) for keys in ([_START], [_END], _TEXT))


def _values(record: Mapping[str, Any], *patterns: re.Pattern[str]) -> list[Any]:
    return [value for pattern in patterns for key, value in record.items() if pattern.fullmatch(key)]


def _first(record: Mapping[str, Any], *patterns: re.Pattern[str]) -> Any:
    return next((value for value in _values(record, *patterns) if value not in (None, "")), None)
