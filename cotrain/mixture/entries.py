"""Which datasets a recipe's entries name, and the files and caches that they share during set-up."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePath
from typing import Any, TypeVar

from pydantic import ConfigDict, Field

from cotrain.artifacts.episode_lists import EpisodeFile
from cotrain.artifacts.statistics import StatisticsFile
from cotrain.cache import digest, setting, shared_cache, used_entries
from cotrain.errors import CotrainError, listing
from cotrain.formats.detect import matching_datasets
from cotrain.parallel import map_ahead
from cotrain.recipe.mixture import DatasetEntry, Mixture
from cotrain.set_up_cache import Answers, current_answers, once
from cotrain.storage.addresses import is_remote
from cotrain.storage.shared_cache import SharedFolder

Item = TypeVar("Item")
Result = TypeVar("Result")

_REMOTE_DATASETS_AT_ONCE = 8


class SharedFiles:
    def __init__(self, retry_seconds: float) -> None:
        self.retry_seconds = retry_seconds
        self._episodes: dict[str, EpisodeFile] = {}
        self._statistics: dict[str, StatisticsFile] = {}

    def episodes(self, path: str) -> EpisodeFile:
        if path not in self._episodes:
            self._episodes[path] = EpisodeFile(path, self.retry_seconds)
        return self._episodes[path]

    def statistics(self, path: str) -> StatisticsFile:
        if path not in self._statistics:
            self._statistics[path] = StatisticsFile(path, self.retry_seconds)
        return self._statistics[path]


class ResolvedEntry(DatasetEntry):
    """A recipe's entry for one dataset, with its own path and a name that no other has."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    name: str
    group: int  # the entry's index in the recipe; a glob gives several datasets one group
    names: tuple[str, ...]  # what a file of episode lists may call it: its name, or its folder's if that is no other's
    is_match: bool  # of a glob
    name_is_chosen: bool  # by the recipe
    has_namesakes: bool  # so that its name, such as `pick` or `pick-2`, depends on the recipe's order
    excluded_paths: tuple[int, int] | None  # for the first of a glob's datasets: the matches left out, and all
    files: SharedFiles = Field(exclude=True, repr=False)

    @property
    def location(self) -> str:
        """Stands for the path in what is stored."""
        return digest(os.path.normpath(self.path))


def resolve_entries(recipe: Mixture, *, allow_empty_globs: bool = False) -> list[ResolvedEntry]:
    found, excluded = [], {}
    for group, entry in enumerate(recipe.datasets):
        if not (paths := _paths(entry, recipe.on_error.retry_seconds)) and not allow_empty_globs:
            raise CotrainError(
                f"{entry.path}: matches no folder or file that is a dataset.",
                "Fix the pattern. With `**`, a video or HDF5 folder also needs its `format`.",
            )
        kept = _without_excluded(entry, paths)
        found += [(group, entry, path) for path in kept]
        if entry.exclude_paths and kept:
            excluded[group, kept[0]] = len(paths) - len(kept), len(paths)
    seen: Counter[str] = Counter()
    named = []
    paths_called: dict[str, set[str]] = defaultdict(set)
    for group, entry, path in found:
        own = _folder_name(entry, path)
        name = own if entry.name is None else entry.name if path == entry.path else f"{entry.name}-{own}"
        name = wanted = name.replace("/", "-")
        while seen[name]:
            seen[name] += 1
            name = f"{name}-{seen[name]}"
        seen[name] += 1
        named.append((name, wanted, own, path, entry, group))
        paths_called[name].add(path)
        paths_called[own].add(path)
    files = SharedFiles(recipe.on_error.retry_seconds)
    return [
        _resolved(
            entry,
            name=name,
            path=path,
            group=group,
            names=(name, own)[: 1 + (len(paths_called[own]) == 1)],
            is_match=path != entry.path,
            name_is_chosen=name == entry.name,
            has_namesakes=seen[wanted] > 1,
            excluded_paths=excluded.get((group, path)),
            files=files,
        )
        for name, wanted, own, path, entry, group in named
    ]


def _resolved(entry: DatasetEntry, **fields: Any) -> ResolvedEntry:
    return ResolvedEntry.model_construct(**dict(entry) | fields)


def _paths(entry: DatasetEntry, retry_seconds: float) -> list[str]:
    find = partial(matching_datasets, entry.path, retry_seconds, entry.format, entry.revision)
    matches = once("matches", digest(entry.path, entry.format, entry.revision), find) if "://" in entry.path else find()
    return [entry.path] if matches is None else matches


def _folder_name(entry: DatasetEntry, path: str) -> str:
    """RLDS lies in NAME/VERSION. It always has `fps`, which no LeRobot dataset has."""
    folder = Path(os.path.normpath(path))
    is_version = entry.fps is not None and re.fullmatch(r"\d+\.\d+\.\d+", folder.name)
    return folder.parent.name if is_version and folder.parent.name else folder.name


def _without_excluded(entry: DatasetEntry, paths: list[str]) -> list[str]:
    kept = paths
    for pattern in entry.exclude_paths:
        if not (left_out := {path for path in paths if pattern and PurePath(path).match(pattern)}) and paths:
            cause = f"`exclude_paths` has {pattern!r}, which is none of its matches."
            raise CotrainError(cause, f"Fix or remove it. The matches: {listing(paths, 5)}.", file=entry.path)
        kept = [path for path in kept if path not in left_out]
    if paths and not kept:
        raise CotrainError(f"{entry.path}: `exclude_paths` leaves none of its matches.", "Loosen it.")
    return kept


@contextmanager
def setting_up(recipe: Mixture, answers: Answers | None = None, *, leads: bool = True) -> Iterator[Answers]:
    """Inside another such block it changes nothing. One that `leads` adds what it has to the shared cache."""
    if outer := current_answers.get():
        yield outer
        return
    answers = answers or Answers()
    shared = SharedFolder(recipe.shared_cache, recipe.on_error.retry_seconds) if recipe.shared_cache else None
    used: set[str] | None = set() if leads else None
    with setting(current_answers, answers), setting(shared_cache, shared), setting(used_entries, used):
        yield answers


def check_shared_cache(recipe: Mixture, entry: ResolvedEntry) -> None:
    if not (folder := recipe.shared_cache):
        return
    forms = (os.path.normpath,) if is_remote(folder) or is_remote(entry.path) else (os.path.realpath, os.path.abspath)
    if any(Path(form(folder)).is_relative_to(form(entry.path)) for form in forms):
        raise CotrainError(
            f"`shared_cache` is inside the dataset {entry.path}, which cotrain never writes to.",
            "Choose a place beside it.",
            file=folder,
        )


def for_each_dataset(recipe: Mixture, function: Callable[[Item], Result], datasets: Sequence[Item]) -> list[Result]:
    """Side by side where they are remote, as each takes a dozen requests one after another."""
    if len(datasets) > 1 and any(is_remote(entry.path) for entry in recipe.datasets):
        return list(map_ahead(function, datasets, _REMOTE_DATASETS_AT_ONCE))
    return list(map(function, datasets))
