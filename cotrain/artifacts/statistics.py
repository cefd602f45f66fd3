"""Statistics in a file: cotrain's own, a saved processor's, or those of a DreamZero checkpoint."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cotrain.artifacts.processor import PROCESSOR_FILE, StoredStatistics
from cotrain.artifacts.versions import check_version
from cotrain.errors import CotrainError, listing
from cotrain.recipe.embodiment import Embodiment, Part
from cotrain.steps.normalizer import PartStatistics, Statistics
from cotrain.steps.space import KINDS, ByPart
from cotrain.storage.folder import local_file
from cotrain.storage.json_files import read_json

_FORMAT = "cotrain.statistics"


def statistics_json(by_dataset: Mapping[str, tuple[Embodiment, Statistics]]) -> str:
    datasets = {
        name: {"embodiment": embodiment.name, "statistics": StoredStatistics.of(statistics).model_dump()}
        for name, (embodiment, statistics) in by_dataset.items()
    }
    return json.dumps({"format": _FORMAT, "version": 1, "datasets": datasets}, indent=1)


def holds_statistics(path: Path) -> bool:
    """Whether the file is one of `statistics_json`, or empty."""
    try:
        return path.is_file() and (not path.stat().st_size or read_json(local_file(path)).get("format") == _FORMAT)
    except CotrainError:
        return False


def read_statistics(file: str, dataset: str, embodiment: Embodiment) -> Statistics:
    path = Path(file) / PROCESSOR_FILE if Path(file).is_dir() else Path(file)
    stored = read_json(local_file(path))
    entry: Any
    if stored.get("format") == "cotrain.processor":
        check_version(stored, "cotrain.processor", path)
        entry = stored
    elif "format" in stored:
        check_version(stored, _FORMAT, path)
        entry = _own_entry(stored.get("datasets"), dataset, embodiment.name, path)
    elif (entry := stored.get(embodiment.name)) is None:
        raise CotrainError(
            f"has no statistics for the embodiment {embodiment.name!r}, only for: {listing(stored)}.",
            "Give the embodiment recipe one of those as its `name`.",
            file=path,
        )
    statistics = StoredStatistics.parse(entry.get("statistics") if isinstance(entry, dict) else entry, path).arrays()
    return ByPart(*({**statistics[kind], **_by_alias(statistics[kind], getattr(embodiment, kind))} for kind in KINDS))


def _own_entry(entries: Any, dataset: str, embodiment: str, path: Path) -> Any:
    """The dataset's own entry; or its embodiment's, where the file has only one set for that."""
    if not isinstance(entries, dict) or not all(isinstance(entry, dict) for entry in entries.values()):
        raise CotrainError(
            "`datasets` must map names to statistics.", "Write the file with `cotrain stats -o`.", file=path
        )
    alike = {name: entry for name, entry in entries.items() if entry.get("embodiment") == embodiment}
    if dataset in alike or len({json.dumps(entry) for entry in alike.values()}) == 1:
        return alike.get(dataset, next(iter(alike.values())))
    found = listing(f"{name} ({entry.get('embodiment')})" for name, entry in entries.items())
    raise CotrainError(
        f"has no one set of statistics for {dataset!r} ({embodiment}); it has: {found}.",
        "Give the dataset, or its embodiment, one of those names.",
        file=path,
    )


def _by_alias(stored: Mapping[str, PartStatistics], parts: tuple[Part, ...]) -> dict[str, PartStatistics]:
    """A checkpoint names parts as its dataset did, which may be one of their aliases."""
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
