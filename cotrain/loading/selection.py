"""Which folders and episodes a recipe's entries name."""

import glob
import os
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cotrain.errors import CotrainError, listing
from cotrain.recipe.episode_lists import read_episode_list
from cotrain.recipe.mixture import DatasetEntry, Mixture
from cotrain.sampling.golden import golden_fraction


@dataclass(frozen=True)
class Member:
    """One dataset of the mixture."""

    name: str
    path: str
    entry: DatasetEntry
    group: int  # the entry's place in the recipe; a glob gives several members one group
    names: tuple[str, ...]  # what a file of episode lists may call it: its name, or its folder's if that is no other's


def members_of(recipe: Mixture, *, allow_empty_globs: bool = False) -> list[Member]:
    found = []
    for group, entry in enumerate(recipe.datasets):
        if not (paths := _paths(entry.path)) and not allow_empty_globs:
            raise CotrainError(f"{entry.path}: matches no folder. Mend the pattern.")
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
        Member(name, path, entry, group, (name, own) if len(paths_called[own]) == 1 else (name,))
        for name, own, path, entry, group in named
    ]


def _paths(pattern: str) -> list[str]:
    if "://" in pattern or os.path.lexists(pattern) or not glob.has_magic(pattern):
        return [pattern]
    # The folder of the recipe may itself hold brackets, so what exists is taken literally.
    literal = next(parent for parent in Path(pattern).parents if os.path.lexists(parent))
    matches = sorted(str(path) for path in literal.glob(str(Path(pattern).relative_to(literal))) if path.is_dir())
    matches = [path for path in matches if not Path(path).name.startswith(".")]
    return [path for path in matches if "**" not in pattern or (Path(path) / "meta").is_dir()]


def chosen_episodes(member: Member, ids: np.ndarray) -> np.ndarray:
    """bool, like `ids`."""
    entry = member.entry
    wanted = np.ones(len(ids), bool) if entry.episodes is None else _named(member, "episodes", ids, must_exist=True)
    return wanted & ~_named(member, "exclude_episodes", ids, must_exist=False)


def held_out_episodes(member: Member, fraction: float, ids: np.ndarray) -> np.ndarray:
    """bool, like `ids`. By fraction it depends on an episode's number alone, so adding episodes moves none."""
    if member.entry.validation_episodes is not None:
        return _named(member, "validation_episodes", ids, must_exist=True)
    return golden_fraction(ids + 1) < fraction


def _named(member: Member, key: str, ids: np.ndarray, *, must_exist: bool) -> np.ndarray:
    given = getattr(member.entry, key)
    items = read_episode_list(Path(given), member.names) if isinstance(given, str) else given
    numbers = np.array([item for item in items if isinstance(item, int)], np.int64)
    absent = np.setdiff1d(numbers, ids) if must_exist else numbers[:0]
    if len(absent):  # but an episode that is left out on purpose may stay in other lists
        absent = absent[~_named(member, "exclude_episodes", absent, must_exist=False)]
    if len(absent):
        raise CotrainError(
            f"{member.path}: `{key}` names {listing(absent, 8)}, which are not among its episodes in use "
            f"({listing(ids, 8)}). Mend the list."
        )
    named = np.isin(ids, numbers)
    for start, stop in (map(int, item.split(":")) for item in items if isinstance(item, str)):
        named |= (ids >= start) & (ids < stop)
    return named
