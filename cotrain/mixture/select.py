"""Choose a dataset's episodes by the recipe's lists and `where`."""

import glob
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cotrain.cache import digest
from cotrain.errors import CotrainError, listing, nearest
from cotrain.formats.annotations import Annotations
from cotrain.formats.base import Format
from cotrain.formats.detect import open_format
from cotrain.formats.episode_index import EpisodeIndex
from cotrain.formats.reader import Dataset
from cotrain.mixture.entries import ResolvedEntry
from cotrain.recipe.conditions import Condition, meets
from cotrain.recipe.mixture import Episodes, Mixture, Validation, is_run
from cotrain.sampling.shuffle import golden_fraction
from cotrain.storage.addresses import matching_files, split, storage_at
from cotrain.text.instructions import usable_instructions

_LIST_KEYS = ("episodes", "exclude_episodes", "validation_episodes")
_LAST_NUMBER = re.compile(r"(?<![0-9])[0-9]{1,9}(?=(\.\w+)?$)")

_OWN_FIELDS = ("task", "length")
_SUCCESS_COLUMN = "is_episode_successful"  # which the LeRobot copies of DROID have in each row
_SUCCESS = {
    r"(.*\.)?(is_)?(episode_)?success(ful)?": Condition(none_of=(False,)),
    r"(.*\.)?file_path": Condition(lacks=("/failure/",)),  # as DROID sorts its recordings
}


def chosen_episodes(entry: ResolvedEntry, format_: Format, ids: np.ndarray) -> np.ndarray:
    """bool, like `ids`, which are the numbers of all listed episodes."""
    wanted = np.ones(len(ids), bool) if entry.episodes is None else _required(entry, "episodes", format_, ids)
    own = () if isinstance(entry.exclude_episodes, str) or entry.is_match else entry.exclude_episodes
    if empty_runs := [item for item in own if is_run(item) and not _among((item,), ids).any()]:
        raise CotrainError(
            f"{entry.path}: `exclude_episodes` names {listing(empty_runs, 8)}, where it has no episode.",
            "Fix the list.",
        )
    return wanted & ~_among(_numbered(entry, "exclude_episodes", format_), ids)


def held_out_episodes(
    entry: ResolvedEntry, validation: Validation, format_: Format, ids: np.ndarray, *, by_name: bool
) -> np.ndarray:
    """bool, like `ids`. An episode's draw depends on its own name or number alone, so adding episodes moves none."""
    if entry.validation_episodes is not None:
        return _required(entry, "validation_episodes", format_, ids)
    salt = zlib.crc32(entry.name.encode(errors="replace")) if validation.spread else 1
    held_out = golden_fraction(ids + salt) < validation.fraction
    names = format_.episode_names(ids) if by_name and validation.fraction else None
    if names:
        draws = golden_fraction(np.array([_key(name) for name in names], np.int64) + salt)
        is_enough = held_out.any() and not validation.spread
        held_out = draws < validation.fraction
        # By chance, a few names may all fall on one side.
        held_out[draws.argmin()] |= is_enough
        held_out[draws.argmax()] = False
    return held_out & ~held_out.all() if validation.spread else held_out


def picked_by_number(entry: ResolvedEntry, format_: Format) -> dict[str, list[str]]:
    """For each list with numbers that can shift: a digest of those, and one of the names that they now stand for."""
    picked = {}
    for key in _LIST_KEYS:
        if numbers := tuple(item for item in _listed(entry, key) if not _is_name(item)):
            ids = np.asarray(format_.episodes().numbers, np.int64)
            if (names := format_.episode_names(ids[_among(numbers, ids)])) is not None:
                picked[key] = [digest(numbers), digest(names)]
    return picked


def _key(name: str) -> int:
    """Names that count up get keys that do, and so an even share of them is held out."""
    number = _LAST_NUMBER.search(name)
    rest = _LAST_NUMBER.sub("", name).encode(errors="surrogatepass")
    return zlib.crc32(rest) + (int(number[0]) if number else 0)


def _required(entry: ResolvedEntry, key: str, format_: Format, ids: np.ndarray) -> np.ndarray:
    """As `_among`, for a list whose episodes must be there, unless they are left out on purpose."""
    items = _numbered(entry, key, format_)
    numbers = np.setdiff1d(_numbers(items), ids)
    empty_runs = [item for item in items if is_run(item) and not _among((item,), ids).any()]
    is_excluded = _among(_numbered(entry, "exclude_episodes", format_), numbers)
    if absent := [*empty_runs, *numbers[~is_excluded]]:
        raise CotrainError(
            f"{entry.path}: `{key}` names {listing(absent, 8)}, "
            f"which are not among its episodes in use ({listing(ids, 8)}).",
            "Fix the list.",
        )
    return _among(items, ids)


def _numbered(entry: ResolvedEntry, key: str, format_: Format) -> Episodes:
    """The key's list, with numbers in place of names."""
    items = _listed(entry, key)
    wanted = set(filter(_is_name, items))
    if not wanted:
        return items
    ids = np.asarray(format_.episodes().numbers, np.int64)
    names = format_.episode_names(ids) or []
    if unknown := wanted.difference(names):
        raise CotrainError(
            f"{entry.path}: `{key}` names {listing(sorted(unknown), 8)}, which it does not have.",
            f"Fix the list. Its episodes: {listing(names or ids, 4)}.",
        )
    named = [number for number, name in zip(ids.tolist(), names, strict=True) if name in wanted]
    return (*(item for item in items if item not in wanted), *named)


def _listed(entry: ResolvedEntry, key: str) -> Episodes:
    given: Episodes | str = getattr(entry, key) or ()
    if not isinstance(given, str):
        return given
    folder, pattern = split(given)
    retry_seconds = entry.files.retry_seconds
    if key != "exclude_episodes" or not glob.has_magic(pattern) or storage_at(folder, retry_seconds).has(pattern):
        return entry.files.episodes(given).list_for(entry.names)
    names = matching_files(folder, pattern, retry_seconds)
    if not names:
        raise CotrainError("matches no file.", "Fix the pattern in `exclude_episodes`.", file=given)
    items: list[int | str] = []
    for file in [entry.files.episodes(f"{folder}/{name}") for name in names]:
        with suppress(CotrainError):  # each file may speak of other datasets
            items += file.list_for(entry.names)
    return tuple(items)


def _is_name(item: int | str) -> bool:
    return isinstance(item, str) and not is_run(item)


def _numbers(items: Episodes) -> np.ndarray:
    return np.array([item for item in items if isinstance(item, int)], np.int64)


def _among(items: Episodes, ids: np.ndarray) -> np.ndarray:
    """bool, like `ids`. The items are numbers and runs."""
    named = np.isin(ids, _numbers(items))
    for start, stop in (map(int, item.split(":")) for item in items if isinstance(item, str)):
        named |= (ids >= start) & (ids < stop)
    return named


@dataclass(frozen=True)
class Removal:
    key: str  # of the recipe
    count: int
    total: int
    unit: str

    def __str__(self) -> str:
        return f"{self.key} removes {self.count:,} of {self.total:,} {self.unit}"


@dataclass(frozen=True)
class Selection:
    dataset: Dataset
    held_out: np.ndarray  # bool [E]
    held_out_by_number: np.ndarray  # bool [E]: for a run or a store that was begun before episodes had names
    removals: tuple[Removal, ...]
    notes: tuple[str, ...]


def select(entry: ResolvedEntry, recipe: Mixture, instructions_of: Callable[[Dataset], Sequence[str]]) -> Selection:
    """`instructions_of` gives the sources of text that `where.task` looks at."""
    selection = _selected(entry, recipe, instructions_of, [])
    if _SUCCESS_COLUMN in selection.dataset.schema.columns and _SUCCESS_COLUMN not in entry.where:
        return _selected(entry, recipe, instructions_of, [_SUCCESS_COLUMN])
    return selection


def _selected(
    entry: ResolvedEntry, recipe: Mixture, instructions_of: Callable[[Dataset], Sequence[str]], columns: list[str]
) -> Selection:
    """`columns` say whether an episode succeeded, beside its fields."""
    format_ = _open_format(entry, recipe)
    dataset = Dataset(format_, partial(chosen_episodes, entry, format_), _annotations(entry, format_))
    ids = dataset.ids
    removals = _removals_by_lists(entry, recipe, dataset.chosen)

    successes = _successes([*format_.episode_field_names(), *columns], entry.where)
    reads_tables = not {*entry.where, *successes}.isdisjoint([*_OWN_FIELDS, _SUCCESS_COLUMN])
    try:
        instructions = instructions_of(dataset) if reads_tables else ()
        failing = failing_episodes(dataset, ids, successes | entry.where, instructions)
    except CotrainError as error:
        raise error if error.file else error.within(entry.path) from None
    notes = [
        f"{failing[name].sum():,} episode(s) are failures by their {name!r}, and are left out. "
        f"To keep them, give that field a condition of your own in `where`."
        for name in successes
        if failing[name].any()
    ]
    by_field = [
        Removal(f"`where.{name}`", int(fails.sum()), len(ids), "episodes")
        for name, fails in failing.items()
        if name in entry.where or fails.any()
    ]
    removed = np.logical_or.reduce([np.zeros(len(ids), bool), *failing.values()])
    if removed.all():
        advice = " ".join(notes) or "Loosen `where`."
        raise CotrainError(f"no episode is left: {listing(by_field)}.", advice, file=entry.path)
    by_name, by_number = (
        held_out_episodes(entry, recipe.validation, format_, ids, by_name=by_name)[~removed]
        for by_name in (True, False)
    )
    if removed.any():  # a format gives its schema once, and that must be of the episodes which are left
        format_ = _open_format(entry, recipe) if reads_tables else format_
        dataset = Dataset(format_, lambda numbers: np.isin(numbers, ids[~removed]), _annotations(entry, format_))
    return Selection(dataset, by_name, by_number, (*removals, *by_field), tuple(notes))


def _annotations(entry: ResolvedEntry, format_: Format) -> Annotations:
    for item in entry.annotations if entry.is_match else ():
        path = item if isinstance(item, str) else item.files
        if "{dataset}" not in path and path.lower().endswith((".parquet", ".npy", ".npz")):
            raise CotrainError("would annotate every match of a glob.", "Put {dataset} in its path.", file=path)
    return Annotations.open(format_, entry.annotations, entry.name, entry.files.retry_seconds)


def _open_format(entry: ResolvedEntry, recipe: Mixture) -> Format:
    rate = entry.rate or recipe.window.rate
    format_ = open_format(
        entry.path,
        entry.revision,
        recipe.on_error.retry_seconds,
        stream=entry.stream,
        format=entry.format,
        fps=entry.fps,
        options=entry.options,
        rate=None if rate == "native" else rate,
    )
    format_.needs_footage = not recipe.precomputed.latents
    return format_


def _removals_by_lists(entry: ResolvedEntry, recipe: Mixture, chosen: np.ndarray) -> Iterator[Removal]:
    if entry.excluded_paths:
        yield Removal("`exclude_paths`", *entry.excluded_paths, f"matches of {recipe.datasets[entry.group].path}")
    if keys := [f"`{key}`" for key in ("episodes", "exclude_episodes") if getattr(entry, key)]:
        yield Removal(" with ".join(keys), int((~chosen).sum()), len(chosen), "episodes")


def _successes(fields: Sequence[str], where: Mapping[str, Condition]) -> dict[str, Condition]:
    """The conditions that leave out failed episodes, for the fields on which `where` is silent."""
    return {
        name: condition
        for name in fields
        for pattern, condition in _SUCCESS.items()
        if re.fullmatch(pattern, name) and name not in where
    }


def failing_episodes(
    dataset: Dataset, ids: np.ndarray, where: Mapping[str, Condition], instructions: Sequence[str]
) -> dict[str, np.ndarray]:
    """By field, bool like `ids`, which are the numbers of the dataset's episodes in use."""
    fields = _fields(dataset, ids, list(where), instructions)
    return {name: np.array([not meets(name, one, value) for value in fields[name]]) for name, one in where.items()}


def _fields(dataset: Dataset, ids: np.ndarray, names: list[str], instructions: Sequence[str]) -> dict[str, list[Any]]:
    fields: dict[str, list[Any]] = {}
    listed = [name for name in names if name not in _OWN_FIELDS]
    if _SUCCESS_COLUMN in listed and _SUCCESS_COLUMN in dataset.schema.columns:
        listed.remove(_SUCCESS_COLUMN)
    if "task" in names and "task" in dataset.format.episode_field_names():  # such as a folder's name
        listed.append("task")
    if listed:
        known = [*_OWN_FIELDS, *dataset.format.episode_field_names()]
        if unknown := next((name for name in listed if name not in known), None):
            raise CotrainError(
                f"`where` names {unknown!r}, which its episodes do not have.",
                f"Did you mean {nearest(unknown, known)!r}? They have: {listing(dict.fromkeys(known))}.",
            )
        fields = dataset.format.fields_of(ids, listed)
    if _SUCCESS_COLUMN in names and _SUCCESS_COLUMN in dataset.schema.columns:
        tables = dict(dataset.reader().whole_episodes(np.arange(len(ids)), [_SUCCESS_COLUMN]))
        in_order = map(tables.__getitem__, range(len(ids)))
        fields[_SUCCESS_COLUMN] = [
            table[_SUCCESS_COLUMN][-1:, 0].tolist() if isinstance(table, dict) else [] for table in in_order
        ]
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
