"""Files that list episodes: a bare list, or lists by dataset as `cotrain check --bad-episodes` writes them."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cotrain.errors import CotrainError, listing
from cotrain.output import write_text
from cotrain.recipe.loading import read_yaml
from cotrain.recipe.mixture import Episodes
from cotrain.recipe.section import Section
from cotrain.storage.addresses import read_named_yaml

log = logging.getLogger(__name__)

_ANY_DATASET = "*"
_VERSION = 2  # version 1 had no names of episodes


class _StoredLists(Section):
    version: int = 1
    datasets: dict[str, Episodes]


class EpisodeFile:
    """Read once, for all the datasets that name it."""

    def __init__(self, path: str, retry_seconds: float) -> None:
        self._path, content = path, read_named_yaml(path, retry_seconds)
        if content is None:
            log.warning("%s is empty, so it lists no episodes. If that is meant, write `[]` in it.", path)
        self._is_bare = not isinstance(content, dict)
        self._lists = _lists(content, path, bare_list_for=[_ANY_DATASET])

    def list_for(self, names: Sequence[str]) -> Episodes:
        """The list for the first of a dataset's names that has one."""
        if (name := _ANY_DATASET if self._is_bare else _listed_name(self._lists, names)) is None:
            cause = f"has no list for {names[0]!r}, only for {listing(self._lists)}."
            raise CotrainError(cause, f"Add `{names[0]}: []`.", file=self._path)
        return self._lists[name]


def lists_to_extend(path: Path, datasets: Sequence[Sequence[str]], bare_list_for: Sequence[str]) -> dict[str, Episodes]:
    """What the file lists, if it exists, with an entry under the first of each dataset's names."""
    lists = _lists(read_yaml(path), path, bare_list_for) if path.exists() else {}
    return lists | {names[0]: lists.get(_listed_name(lists, names) or "", ()) for names in datasets}


def write_episode_lists(path: Path, earlier: Mapping[str, Episodes], added: Mapping[str, Sequence[int | str]]) -> None:
    """The earlier episodes stay: a recipe that excludes by the file hides them from the next check."""
    lists = {name: list(dict.fromkeys([*earlier.get(name, ()), *added.get(name, ())])) for name in {**earlier, **added}}
    lines = [
        f"  {json.dumps(name, ensure_ascii=False)}: {json.dumps(episodes, ensure_ascii=False)}"
        for name, episodes in lists.items()
    ]
    heading = [
        "# For a dataset's `exclude_episodes` in a recipe.",
        f"version: {_VERSION}",
        f"datasets:{'' if lines else ' {}'}",
    ]
    write_text(path, "\n".join([*heading, *lines, ""]))


def _listed_name(lists: Mapping[str, Episodes], names: Sequence[str]) -> str | None:
    return next((name for name in names if name in lists), None)


def _plain_list(text: str) -> list[str]:
    """Numbers between commas, or one on each line below any header. A table of several columns stays unreadable."""
    items = text.split("," if "," in text else None)
    has_header = len(items) > 1 and "," not in text and not re.search(r"[\d.]", items[0])
    return [item.strip() for item in items[has_header:] if item.strip()]


def _lists(content: Any, path: object, bare_list_for: Sequence[str]) -> dict[str, Episodes]:
    if isinstance(content, str | int):  # YAML has joined the lines of a plain file
        content = _plain_list(str(content))
    if not isinstance(content, dict):
        if content and not bare_list_for:
            raise CotrainError(
                "lists episodes without saying of which dataset.",
                "Name the file in that dataset's `exclude_episodes`, or choose another file.",
                file=path,
            )
        content = {"datasets": dict.fromkeys(bare_list_for, content or [])}
    elif not isinstance(content.get("datasets"), dict):
        raise CotrainError("is neither a list of episodes nor lists under `datasets`.", "Name another file.", file=path)
    stored = _StoredLists.parse(content, path)
    if stored.version not in range(1, _VERSION + 1):
        raise CotrainError(
            f"has version {stored.version}, and this cotrain reads up to {_VERSION}.", "Upgrade cotrain.", file=path
        )
    return dict(stored.datasets)
