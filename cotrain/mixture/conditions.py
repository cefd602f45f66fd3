"""Which episodes meet a recipe's `where`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cotrain.errors import CotrainError, listing, nearest
from cotrain.formats.dataset import Dataset
from cotrain.formats.index import EpisodeIndex
from cotrain.recipe.curation import Condition, Value
from cotrain.text.instructions import usable_instructions

_OWN_FIELDS = ("task", "length")
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}  # as a list of clips may spell them


def needs_only_fields(where: Mapping[str, Condition]) -> bool:
    """Whether the dataset's metadata decides it, with no table read."""
    return bool(where) and where.keys().isdisjoint(_OWN_FIELDS)


def failing_episodes(
    dataset: Dataset, ids: np.ndarray, where: Mapping[str, Condition], instructions: Sequence[str]
) -> dict[str, np.ndarray]:
    """By field, bool like `ids`, which are the numbers of the dataset's episodes in use."""
    fields = _fields(dataset, ids, list(where), instructions)
    return {name: np.array([not _meets(name, one, value) for value in fields[name]]) for name, one in where.items()}


def _fields(dataset: Dataset, ids: np.ndarray, names: list[str], instructions: Sequence[str]) -> dict[str, list[Any]]:
    fields: dict[str, list[Any]] = {}
    listed = [name for name in names if name not in _OWN_FIELDS]
    if "task" in names and "task" in dataset.format.episode_field_names():  # such as a folder's name
        listed.append("task")
    if listed:
        known = [*_OWN_FIELDS, *dataset.format.episode_field_names()]
        if unknown := next((name for name in listed if name not in known), None):
            raise CotrainError(
                f"`where` names {unknown!r}, which its episodes do not have.",
                f"Did you mean {nearest(unknown, known)!r}? They have: {listing(dict.fromkeys(known))}.",
            )
        rows = np.searchsorted(dataset.format.episodes().numbers, ids).tolist()
        fields = {name: [every[row] for row in rows] for name, every in dataset.format.episode_fields(listed).items()}
    if not set(names).isdisjoint(_OWN_FIELDS):
        index = dataset.reader(texts=instructions).index
        tasks = _tasks(index)
        for said, named in zip(tasks, fields.get("task", ()), strict=False):
            said += named if isinstance(named, list) else [named]
        fields |= {"task": tasks, "length": index.lengths.tolist()}
    return fields


def _tasks(index: EpisodeIndex) -> list[list[str]]:
    """Each episode's instructions."""
    distinct = [
        [one.text for one in usable_instructions(index.texts(text)) if one.text]
        for text in range(len(index.text_offsets) - 1)
    ]
    tasks: list[list[str]] = [[] for _ in index.ids]
    episodes, texts = (
        np.append(index.span_episodes, index.wording_episodes),
        np.append(index.span_texts, index.wording_texts),
    )
    for episode, text in zip(episodes.tolist(), texts.tolist(), strict=True):
        tasks[episode] += distinct[text]
    return tasks


def _meets(name: str, condition: Condition, value: Any) -> bool:
    """A list meets `none_of` and `lacks` if all its items do, and the rest if any does. No value is an empty list."""
    items = [item for item in (value if isinstance(value, list | tuple) else [value]) if item not in (None, "")]

    def any_equals(wanted: Sequence[Value]) -> bool:
        return any(_equals(item, one) for item in items for one in wanted)

    def any_holds(wanted: Sequence[Value]) -> bool:
        return any(_folded(one) in _folded(item) for item in items for one in wanted)

    if condition.min is not None or condition.max is not None:
        numbers = [number for item in items if (number := _number(item)) is not None]
        if len(numbers) < len(items):
            raise CotrainError(
                f"`where` gives {name!r} a `min` or `max`, but one episode's is {value!r:.60}.",
                "Use `one_of` or `contains` for text.",
            )
        least, most = (
            (-np.inf if condition.min is None else condition.min),
            (np.inf if condition.max is None else condition.max),
        )
        if not any(least <= number <= most for number in numbers):
            return False
    return (
        (condition.one_of is None or any_equals(condition.one_of))
        and (condition.contains is None or any_holds(condition.contains))
        and not any_equals(condition.none_of or ())
        and not any_holds(condition.lacks or ())
    )


def _equals(item: Any, wanted: Value) -> bool:
    return _folded(item) == _folded(wanted) if isinstance(wanted, str) else _number(item) == wanted


def _folded(value: object) -> str:
    return " ".join(str(value).casefold().split())


def _number(item: Any) -> float | None:
    try:
        return float(_TRUTHS.get(_folded(item), item))
    except (TypeError, ValueError):
        return None
