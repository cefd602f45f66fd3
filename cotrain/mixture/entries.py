"""Which datasets a recipe's entries name."""

import os
import re
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from pydantic import ConfigDict, Field

from cotrain.answers import once
from cotrain.artifacts.shared_files import SharedFiles
from cotrain.cache import digest
from cotrain.errors import CotrainError, listing
from cotrain.formats.opening import matching_datasets
from cotrain.recipe.mixture import DatasetEntry, Mixture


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
