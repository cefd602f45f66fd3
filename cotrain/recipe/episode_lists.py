"""Files that list episodes: a bare list, or lists by dataset as `cotrain check --bad-episodes` writes them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from cotrain.errors import CotrainError, listing
from cotrain.output import write_text
from cotrain.recipe.mixture import Episodes
from cotrain.recipe.section import Section
from cotrain.recipe.yaml_files import read_yaml


class _EpisodeFile(Section):
    version: int = 1
    datasets: dict[str, Episodes]


def read_episode_list(path: Path, names: Sequence[str]) -> Episodes:
    """The list for the first of a dataset's names that has one."""
    lists = _read(path, bare_list_for=names)
    if (name := next((name for name in names if name in lists), None)) is None:
        raise CotrainError(f"{path}: has no list for {names[0]!r}, only for {listing(lists)}. Add `{names[0]}: []`.")
    return lists[name]


def add_to_episode_lists(path: Path, by_dataset: Mapping[str, Sequence[int]]) -> None:
    """What the file lists already stays: a recipe that excludes by it hides those episodes from the next check."""
    lists = _read(path, bare_list_for=list(by_dataset)) if path.exists() else {}
    for name, episodes in by_dataset.items():
        lists[name] = tuple(dict.fromkeys([*lists.get(name, ()), *episodes]))
    lines = [f"  {json.dumps(name, ensure_ascii=False)}: {json.dumps(episodes)}" for name, episodes in lists.items()]
    heading = ["# For a dataset's `exclude_episodes` in a recipe.", "version: 1", f"datasets:{'' if lines else ' {}'}"]
    write_text(path, "\n".join([*heading, *lines, ""]))


def _read(path: Path, bare_list_for: Sequence[str]) -> dict[str, Episodes]:
    content = read_yaml(path)
    keys = content if isinstance(content, dict) else {"datasets": dict.fromkeys(bare_list_for, content or [])}
    stored = _EpisodeFile.parse(keys, path)
    if stored.version != 1:
        raise CotrainError(f"{path}: has version {stored.version}, and this cotrain reads 1. Upgrade cotrain.")
    return dict(stored.datasets)
