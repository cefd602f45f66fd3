"""The sets of statistics in a file or a checkpoint, and how to find a dataset's own among them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from cotrain.artifacts.processor import StoredStatistics
from cotrain.cache import digest
from cotrain.errors import CotrainError
from cotrain.lazy import cached_property
from cotrain.recipe.embodiment import Embodiment
from cotrain.steps.chain import Chain


@dataclass(frozen=True)
class Owner:
    """The dataset that a set of statistics is for. An older file gives only the two names."""

    name: str
    embodiment_name: str
    embodiment: Embodiment | None = None  # with its parts and steps
    values: str | None = None  # a digest of its state and action, which survives a move
    location: str | None = None  # a digest of its path, which survives an edit

    def clues(self) -> Iterator[tuple[str, ...]]:
        """What tells it from the embodiment's other datasets, the surest first."""
        steps = digest([step.model_dump() for step in self.embodiment.steps] if self.embodiment else None)
        for mark in filter(None, (self.values, self.location)):
            yield self.embodiment_name, mark, steps
            yield self.embodiment_name, mark


@dataclass(frozen=True)
class StatisticsSet:
    owner: Owner
    numbers: StoredStatistics
    pinned: str | None = None  # in a checkpoint: a digest of the numbers that the recipe pinned

    @cached_property
    def digest(self) -> str:
        return digest(self.numbers.model_dump())

    @cached_property
    def chain(self) -> Chain | None:
        """The steps that the numbers describe; None if the file does not say, or one is not registered."""
        try:
            return Chain.bind(self.owner.embodiment) if self.owner.embodiment else None
        except CotrainError:
            return None


class StatisticsSets:
    def __init__(self, sets: Sequence[StatisticsSet]) -> None:
        self.all = sets
        self._by_name = {one.owner.name: one for one in sets}
        self._namesakes = namesakes(self._by_name)
        self._by_clue: dict[tuple[str, ...], dict[str, StatisticsSet]] = defaultdict(dict)
        for one in sets:
            for clue in (*one.owner.clues(), (one.owner.embodiment_name,)):
                self._by_clue[clue].setdefault(one.digest, one)

    def of_dataset(self, owner: Owner, *, name_is_chosen: bool, has_namesakes: bool) -> StatisticsSet | None:
        """The set of this very dataset. Names such as `pick` and `pick-2` follow a recipe's order: no proof."""
        named = None if has_namesakes else self.named(owner)
        if named and name_is_chosen:
            return named
        for clue in owner.clues():
            if len(found := self._by_clue.get(clue, {})) == 1:
                return next(iter(found.values()))
        return None if owner.name in self._namesakes else named

    def named(self, owner: Owner) -> StatisticsSet | None:
        found = self._by_name.get(owner.name)
        return found if found and found.owner.embodiment_name == owner.embodiment_name else None

    def of_embodiment(self, name: str) -> list[StatisticsSet]:
        """One for each distinct set of numbers."""
        return list(self._by_clue.get((name,), {}).values())


def namesakes(names: Iterable[str]) -> set[str]:
    """Those that a recipe told apart by a number, as `pick` and `pick-2`."""
    names = set(names)
    stems = {name: match[1] for name in names if (match := re.fullmatch(r"(.*)-\d+", name))}
    return {one for name, stem in stems.items() if stem in names for one in (name, stem)}
