"""A stream's set-up. In a process group, what is slow or remote is done once for all ranks."""

import logging
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

import torch.distributed as dist

from cotrain.cache import (
    cache_folder,
    locked,
    read_entry,
    setting,
    shared_cache,
    used_entries,
    write_entry,
)
from cotrain.limits import MIB
from cotrain.loader.distributed import Ranks, from_every_rank, group_size, on_every_rank, on_first_rank, worker_count
from cotrain.loader.pool import Future, Pool
from cotrain.mixture.entries import setting_up
from cotrain.mixture.fingerprint import fingerprint
from cotrain.mixture.mixture import BoundMixture
from cotrain.parallel import call_with_cache, current_map
from cotrain.recipe.mixture import Mixture
from cotrain.samples.collate import CotrainCollator
from cotrain.set_up_cache import Answers, once
from cotrain.stores.recipe_stores import Stores

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_BYTES_AT_ONCE = 64 * MIB  # of cache entries: with NCCL they pass through every GPU's memory


@dataclass(frozen=True)
class SetUp:
    mixture: BoundMixture  # before any checkpoint's statistics
    stores: Stores
    collator: CotrainCollator
    fingerprint: dict[str, str]

    @classmethod
    def of(cls, recipe: Mixture, commits: Mapping[str, str], *, together: bool) -> Self:
        """A hub address among `commits` is opened at that commit. With `together`, every rank must call this."""
        if together:
            return set_up_together(recipe, _starting_from(commits), partial(cls._set_up, recipe))
        with setting_up(recipe, _starting_from(commits)):
            return cls._set_up(recipe)

    def at(self, commits: Mapping[str, str]) -> Self:
        """Itself; or opened again, if a revision of a hub dataset has moved on from a checkpoint's commit."""
        now = self.mixture.commits
        kept = {name: commits[name] for name in now if commits.get(name, now[name]) != now[name]}
        for name, commit in kept.items():
            log.warning(
                "%s is now commit %s. The run goes on with its checkpoint's, %s. To move on, set `revision`.",
                *(name, now[name], commit),
            )
        return self.of(self.mixture.recipe, {**now, **kept}, together=False) if kept else self

    def take_part(self) -> None:
        """In what other ranks do as they set up `together`."""
        answers = _starting_from(self.mixture.commits)
        answers.known["statistics", ""] = list(self.mixture.statistics)
        set_up_together(self.mixture.recipe, answers, lambda: None)

    @classmethod
    def _set_up(cls, recipe: Mixture) -> Self:
        stores = Stores.open(mixture := BoundMixture.open(recipe))
        collator = stores.collator(recipe)
        mixture.check_templates(collator.tokenizer)
        once("stores checked", recipe.precomputed.model_dump_json(), partial(stores.check, mixture, collator.tokenizer))
        mixture = stores.served(mixture)
        if recipe.batching == "by_shape":
            log.info("%s", mixture.shapes)
        return cls(mixture, stores, collator, fingerprint(mixture, collator.tokenizer))


def _starting_from(commits: Mapping[str, str]) -> Answers:
    return Answers({("commit", name): commit for name, commit in commits.items()})


def set_up_together(recipe: Mixture, answers: Answers, set_up: Callable[[], Result]) -> Result:
    """Rank 0 runs `set_up` first. Then the others do, with its answers and cache entries. Every rank must call this."""
    if group_size() == 1:
        with setting_up(recipe, answers):
            return set_up()
    is_first, results, used = dist.get_rank() == 0, [], set[str]()

    def first_turn() -> None:
        if is_first:
            with setting_up(recipe, answers), setting(used_entries, used), setting(current_map, _map_for(recipe)):
                results.append(set_up())

    def second_turn(found: bytes) -> None:
        if not is_first:
            with setting_up(recipe, Answers.unpickled(found), leads=False):
                results.append(set_up())

    on_every_rank(first_turn)
    _copy_entries(on_first_rank(lambda: sorted(used)))
    found = on_first_rank(answers.pickled)
    on_every_rank(lambda: second_turn(found))
    return results[0]


def _map_for(recipe: Mixture) -> Callable[..., Iterable[Any]]:
    """Over a worker for each of this machine's ranks, since the others only wait."""
    workers = min(Ranks.of_process().on_this_machine, worker_count(recipe.without_stores, 1))
    return partial(map_in_workers, workers, threading.RLock()) if workers > 1 else map


def map_in_workers(
    workers: int, turn: threading.RLock, function: Callable[[Any], Result], items: Iterable[Any]
) -> Iterator[Result]:
    """Datasets that are opened side by side take the workers in turns."""
    with turn, closing(Pool((function, shared_cache.get()), workers, time_limit_s=math.inf)) as pool:
        waiting: deque[Future] = deque()
        for item in items:
            waiting.append(pool.submit(call_with_cache, None, item))
            if len(waiting) > workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def _copy_entries(names: list[str]) -> None:
    """From rank 0's cache into those of the machines that lack them."""
    lacking = [name for name in names if not os.path.exists(cache_folder() / name)]  # noqa: PTH110 - never raises
    waiting = sorted(set().union(*from_every_rank(lacking)))
    while waiting:
        entries = on_first_rank(lambda: _some_entries(waiting))
        for name, content in entries.items():
            if content and name in lacking:
                with locked(name):
                    if read_entry(name) is None:  # another rank of this machine may have been quicker
                        write_entry(name, content)
        del waiting[: len(entries)]


def _some_entries(names: list[str]) -> dict[str, bytes | None]:
    """The first few."""
    entries: dict[str, bytes | None] = {}
    size = 0
    for name in names:
        entries[name] = content = read_entry(name)
        if (size := size + len(content or b"")) > _BYTES_AT_ONCE:
            break
    return entries
