"""Statistics in a file or a checkpoint, and how to find a dataset's own among them."""

import json
import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load

from cotrain.artifacts.foreign_statistics import foreign_statistics
from cotrain.artifacts.state import PROCESSOR_FILE, STATE_FILE, STATE_KEY, StoredStatistics, check_state, check_version
from cotrain.cache import digest
from cotrain.cached_property import cached_property
from cotrain.errors import CotrainError, Outage, listing
from cotrain.recipe.embodiment import Embodiment, Part, Robot
from cotrain.steps.base import Chain
from cotrain.steps.normalize import PartStatistics, Statistics
from cotrain.steps.space import KINDS, ByPart
from cotrain.storage.addresses import is_remote, named_file
from cotrain.storage.local import local_file
from cotrain.storage.text_files import read_json

_FORMAT = "cotrain.statistics"
_IN_A_FOLDER = (PROCESSOR_FILE, STATE_FILE, "experiment_cfg/metadata.json")
_CHECKPOINTS = (".ckpt", ".pt", ".pth")
_PIN_A_PROCESSOR = "Check the path; or save a processor from the checkpoint, and pin that."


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


def statistics_json(sets: Iterable[tuple[Owner, Statistics]]) -> str:
    datasets = {
        owner.name: {
            "embodiment": owner.embodiment_name,
            "values": owner.values,
            "location": owner.location,
            "recipe": owner.embodiment
            and owner.embodiment.model_dump(mode="json", include={"state", "action", "steps"}, exclude_defaults=True),
            "statistics": StoredStatistics.of(statistics).model_dump(),
        }
        for owner, statistics in sets
    }
    return json.dumps({"format": _FORMAT, "version": 1, "datasets": datasets}, indent=1)


def holds_statistics(path: Path) -> bool:
    """Whether the file is one of `statistics_json`, or empty."""
    try:
        return path.is_file() and (not path.stat().st_size or read_json(local_file(path)).get("format") == _FORMAT)
    except Outage:
        raise
    except CotrainError:
        return False


class StatisticsFile:
    """Read once, for all the datasets that pin it."""

    def __init__(self, given: str, retry_seconds: float) -> None:
        path, stored = _read_remote(given, retry_seconds) if is_remote(given) else read_stored(Path(given))
        self.path = path
        self._only: StatisticsSet | None = None
        self._sets: StatisticsSets | None = None
        self._by_embodiment: Mapping[str, Any] = {}
        if stored.get("format") == "cotrain.processor":
            self._only = _processor_set("", stored, path)
        elif stored.get("format") == STATE_KEY:
            self._sets = sets_in_state(check_state(stored, path), path)
        elif "format" in stored:
            check_version(stored, _FORMAT, path)
            self._sets = _own_sets(stored.get("datasets"), path)
        else:
            self._by_embodiment = stored

    def set_for(
        self, owner: Owner, robot: Robot, *, name_is_chosen: bool, has_namesakes: bool
    ) -> tuple[StatisticsSet, list[str]]:
        """The dataset's own set; or its embodiment's, where the file has only one. With notes on what was assumed."""
        if self._sets is None:
            return self._only or self._foreign_set(robot), []
        if own := self._sets.of_dataset(owner, name_is_chosen=name_is_chosen, has_namesakes=has_namesakes):
            return own, []
        if len(alike := self._sets.of_embodiment(owner.embodiment_name)) == 1:
            return alike[0], []
        if (named := self._sets.named(owner)) and named.owner.location is None:
            return named, [
                f"{self.path} tells {owner.name!r} from its namesakes only by their order in the recipe that wrote it. "
                "Keep that order, or give each dataset the `name` of its set."
            ]
        found = listing(f"{one.owner.name} ({one.owner.embodiment_name})" for one in self._sets.all)
        raise CotrainError(
            f"has no one set of statistics for {owner.name!r} ({owner.embodiment_name}); it has: {found}.",
            "Give the dataset, or its embodiment, one of those names; or give the dataset `statistics: false`.",
            file=self.path,
        )

    def _foreign_set(self, robot: Robot) -> StatisticsSet:
        """DreamZero's file goes by embodiment. The others hold one robot."""
        embodiment = robot.embodiment.name
        if numbers := foreign_statistics(self._by_embodiment, robot, self.path):
            return StatisticsSet(Owner("", embodiment), numbers)
        if (entry := self._by_embodiment.get(embodiment)) is None:
            raise CotrainError(
                f"has no statistics for the embodiment {embodiment!r}, only for: {listing(self._by_embodiment)}.",
                "Give the embodiment recipe one of those as its `name`, or give the dataset `statistics: false`.",
                file=self.path,
            )
        return StatisticsSet(Owner("", embodiment), _numbers(entry, self.path))


def sets_in_state(state: Mapping[str, Any], origin: object) -> StatisticsSets:
    """Those of a stream's state, in the order of its datasets."""
    facts, locations = state.get("fingerprint", {}), state.get("locations", {})
    sets = []
    for number, (name, processor) in enumerate(state.get("processors", {}).items()):
        values, pinned = (
            facts.get(f"datasets.{number}.{key}") for key in ("state and action values", "pinned statistics")
        )
        marks = {"values": values, "location": locations.get(name)}
        sets.append(_processor_set(name, processor, origin, None if pinned == "None" else pinned, **marks))
    return StatisticsSets(sets)


def by_part_name(numbers: StoredStatistics, embodiment: Embodiment) -> Statistics:
    """A checkpoint names parts as its dataset did, which may be one of their aliases."""
    stored = numbers.arrays()
    return ByPart(*({**stored[kind], **_by_alias(stored[kind], getattr(embodiment, kind))} for kind in KINDS))


def read_stored(path: Path) -> tuple[str, dict[str, Any]]:
    """The file that a path stands for, and what it holds."""
    if path.is_dir():
        path = next((path / name for name in _IN_A_FOLDER if os.path.lexists(path / name)), path / PROCESSOR_FILE)
    if path.suffix == ".safetensors":  # a normaliser of LeRobot's, whose keys are COLUMN.STATISTIC
        tensors = local_file(path).read_with(lambda content: load(content.read() or b""), SafetensorError)
        columns: dict[str, Any] = defaultdict(dict)
        for key, values in tensors.items():
            columns[key.rpartition(".")[0]][key.rpartition(".")[2]] = values
        return str(path), dict(columns)
    if not zipfile.is_zipfile(path) and path.suffix not in _CHECKPOINTS:
        return str(path), read_json(local_file(path))
    from cotrain.artifacts.checkpoint import stored_state  # torch, which `cotrain stats` does not otherwise need

    return str(path), stored_state(path, path, _PIN_A_PROCESSOR)


def _read_remote(address: str, retry_seconds: float) -> tuple[str, dict[str, Any]]:
    inside = (f"{address.rstrip('/')}/{name}" for name in _IN_A_FOLDER)
    files = [named_file(one, retry_seconds) for one in (address, *inside)]
    file = next((one for one in files if (identity := one.info()) and identity.size), files[0])
    if not file.name.endswith(_CHECKPOINTS):
        return str(file), read_json(file)
    from cotrain.artifacts.checkpoint import remote_state

    return str(file), remote_state(file, _PIN_A_PROCESSOR)


def _numbers(entry: Any, origin: object) -> StoredStatistics:
    return StoredStatistics.parse(entry.get("statistics") if isinstance(entry, dict) else entry, origin)


def _processor_set(name: str, stored: Any, origin: object, pinned: str | None = None, **marks: Any) -> StatisticsSet:
    check_version(stored, "cotrain.processor", origin)
    robot = stored.get("robot")
    embodiment = Embodiment.parse(robot.get("embodiment") if isinstance(robot, dict) else robot, origin)
    return StatisticsSet(Owner(name, embodiment.name, embodiment, **marks), _numbers(stored, origin), pinned)


def _own_sets(entries: Any, path: str) -> StatisticsSets:
    if not isinstance(entries, dict) or not all(isinstance(entry, dict) for entry in entries.values()):
        raise CotrainError(
            "`datasets` must map names to statistics.", "Write the file with `cotrain stats -o`.", file=path
        )
    sets = []
    for name, entry in entries.items():
        embodiment = Embodiment.parse(entry["recipe"], path) if entry.get("recipe") else None
        values, location = (str(entry[key]) if entry.get(key) else None for key in ("values", "location"))
        owner = Owner(name, str(entry.get("embodiment")), embodiment, values, location)
        sets.append(StatisticsSet(owner, _numbers(entry, path)))
    return StatisticsSets(sets)


def _by_alias(stored: Mapping[str, PartStatistics], parts: tuple[Part, ...]) -> dict[str, PartStatistics]:
    found: dict[str, PartStatistics] = {}
    for part in parts:
        candidates = (alias if isinstance(alias, tuple) else (alias,) for alias in (part.name, *part.aliases))
        if names := next((names for names in candidates if all(name in stored for name in names)), None):
            found[part.name] = _joined([stored[str(name)] for name in names])
    return found


def _joined(members: list[PartStatistics]) -> PartStatistics:
    """The statistics that all members have in one layout, side by side."""
    keys = [key for key in members[0] if all(key in member for member in members)]
    alike = [key for key in keys if len({member[key].shape[:-1] for member in members}) == 1]
    return {key: np.concatenate([member[key] for member in members], axis=-1) for key in alike}
