"""The surroundings in which a recipe's datasets are opened: its shared cache, and the answers found so far."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from cotrain.answers import Answers, current_answers
from cotrain.cache import setting, shared_cache, used_entries
from cotrain.errors import CotrainError
from cotrain.mixture.entries import ResolvedEntry
from cotrain.parallel import map_ahead
from cotrain.recipe.mixture import Mixture
from cotrain.storage.addresses import is_remote
from cotrain.storage.shared_cache import SharedFolder

Item = TypeVar("Item")
Result = TypeVar("Result")

_REMOTE_DATASETS_AT_ONCE = 8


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
