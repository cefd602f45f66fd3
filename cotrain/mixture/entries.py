"""Which folders and episodes a recipe's entries name."""

import glob
import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from cotrain.artifacts.episode_lists import read_episode_list
from cotrain.errors import CotrainError, listing
from cotrain.formats.opening import is_dataset
from cotrain.recipe.mixture import DatasetEntry, Episodes, Mixture
from cotrain.sampling.golden import golden_fraction


class ResolvedEntry(DatasetEntry):
    """A recipe's entry for one dataset, with its own path and a name that no other has."""

    name: str
    group: int  # the entry's index in the recipe; a glob gives several datasets one group
    names: tuple[str, ...]  # what a file of episode lists may call it: its name, or its folder's if that is no other's


def resolve_entries(recipe: Mixture, *, allow_empty_globs: bool = False) -> list[ResolvedEntry]:
    found = []
    for group, entry in enumerate(recipe.datasets):
        if not (paths := _paths(entry.path)) and not allow_empty_globs:
            raise CotrainError(f"{entry.path}: matches no folder.", "Fix the pattern.")
        found += [(group, entry, path) for path in paths]
    seen: Counter[str] = Counter()
    named = []
    paths_called: dict[str, set[str]] = defaultdict(set)
    for group, entry, path in found:
        own = Path(os.path.normpath(path)).name
        name = own if entry.name is None else entry.name if path == entry.path else f"{entry.name}-{own}"
        name = name.replace("/", "-")
        while seen[name]:
            seen[name] += 1
            name = f"{name}-{seen[name]}"
        seen[name] += 1
        named.append((name, own, path, entry, group))
        paths_called[name].add(path)
        paths_called[own].add(path)
    return [
        _resolved(entry, name=name, path=path, group=group, names=(name, own)[: 1 + (len(paths_called[own]) == 1)])
        for name, own, path, entry, group in named
    ]


def _resolved(entry: DatasetEntry, **fields: Any) -> ResolvedEntry:
    return ResolvedEntry.model_construct(**dict(entry) | fields)


def _paths(pattern: str) -> list[str]:
    if "://" in pattern or os.path.lexists(pattern) or not glob.has_magic(pattern):
        return [pattern]
    # The folder of the recipe may itself hold brackets, so what exists is taken literally.
    literal = next(parent for parent in Path(pattern).parents if os.path.lexists(parent))
    matches = sorted(str(path) for path in literal.glob(str(Path(pattern).relative_to(literal))) if path.is_dir())
    matches = [path for path in matches if not Path(path).name.startswith(".")]
    return [path for path in matches if "**" not in pattern or is_dataset(path)]


def chosen_episodes(entry: ResolvedEntry, ids: np.ndarray) -> np.ndarray:
    """bool, like `ids`."""
    wanted = np.ones(len(ids), bool) if entry.episodes is None else _named(entry, "episodes", ids)
    return wanted & ~_among(_listed(entry, "exclude_episodes"), ids)


def held_out_episodes(entry: ResolvedEntry, fraction: float, ids: np.ndarray) -> np.ndarray:
    """bool, like `ids`. By fraction it depends on an episode's number alone, so adding episodes moves none."""
    if entry.validation_episodes is not None:
        return _named(entry, "validation_episodes", ids)
    return golden_fraction(ids + 1) < fraction


def _named(entry: ResolvedEntry, key: str, ids: np.ndarray) -> np.ndarray:
    """As `_among`, for a list whose episodes must be there, unless they are left out on purpose."""
    items = _listed(entry, key)
    absent = np.setdiff1d(_numbers(items), ids)
    if len(absent := absent[~_among(_listed(entry, "exclude_episodes"), absent)]):
        raise CotrainError(
            f"{entry.path}: `{key}` names {listing(absent, 8)}, "
            f"which are not among its episodes in use ({listing(ids, 8)}).",
            "Fix the list.",
        )
    return _among(items, ids)


def _listed(entry: ResolvedEntry, key: str) -> Episodes:
    given: Episodes | str = getattr(entry, key)
    return read_episode_list(Path(given), entry.names) if isinstance(given, str) else given


def _numbers(items: Episodes) -> np.ndarray:
    return np.array([item for item in items if isinstance(item, int)], np.int64)


def _among(items: Episodes, ids: np.ndarray) -> np.ndarray:
    """bool, like `ids`."""
    named = np.isin(ids, _numbers(items))
    for start, stop in (map(int, item.split(":")) for item in items if isinstance(item, str)):
        named |= (ids >= start) & (ids < stop)
    return named
