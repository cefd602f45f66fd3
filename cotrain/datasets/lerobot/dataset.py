"""Open a LeRobot dataset, and index its tables once."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from cotrain.cache import Arrays, cached, digest
from cotrain.datasets.index import EpisodeIndex, index_arrays
from cotrain.datasets.json_files import read_json, read_json_lines, whole_number
from cotrain.datasets.lerobot.catalogue import read_catalogue
from cotrain.datasets.lerobot.metadata import INFO, read_info, read_modality
from cotrain.datasets.lerobot.probing import probe
from cotrain.datasets.lerobot.reader import LeRobotReader
from cotrain.datasets.lerobot.scanning import read_ahead, scan_table
from cotrain.datasets.lerobot.texts import TEXT_FILES, TextSource
from cotrain.datasets.storage import Folder
from cotrain.errors import CotrainError, listing
from cotrain.progress import tracked

_STEP_FILTER = "meta/step_filter.jsonl"
_STATS = "meta/stats.json"


class LeRobotDataset:
    """`choose` takes the numbers of all listed episodes and returns a mask of those to use."""

    def __init__(self, folder: Folder, choose: Callable[[np.ndarray], np.ndarray]) -> None:
        self._folder = folder
        self._info = read_info(folder)
        listed = read_catalogue(folder, self._info)
        self._catalogue = listed.only(choose(listed.ids) & ~np.isin(listed.ids, self._info.discarded_episode_indices))
        if not len(self._catalogue.ids):
            raise CotrainError(
                f"{folder.location}: no episode is left. Loosen `episodes` or `exclude_episodes` in the recipe, "
                f"or `discarded_episode_indices` in {INFO}."
            )
        self.location = folder.location
        self.schema, self._in_tables = probe(folder, self._info, read_modality(folder), self._catalogue)
        self.notes: list[str] = []

    def reader(self, *, cameras: Sequence[str], columns: Sequence[str], texts: Sequence[str]) -> LeRobotReader:
        folder, catalogue = self._folder, self._catalogue
        episodes = range(len(catalogue.ids))
        videos = (
            catalogue.file_name(i, camera) for camera in cameras if camera not in self._in_tables for i in episodes
        )
        folder.fetch(chain(self._table_names(), videos, TEXT_FILES))

        widths = {name: self.schema.columns[name].width for name in columns}
        files = digest(
            self.location,
            _files_digest(folder.root, chain(self._table_names(), TEXT_FILES, catalogue.listings)),
            catalogue.ids,
            catalogue.declared_lengths,
            catalogue.declared_rows,
            catalogue.files.get(None),
        )
        arrays = cached("index", digest(files, widths, texts), lambda: self._scan(widths, texts))
        index = EpisodeIndex.from_arrays(arrays, files, self._barred_starts())
        self.notes = self._describe(index)
        return LeRobotReader(folder, catalogue, self.schema, self._in_tables, index)

    def stored_quantiles(self) -> Mapping[str, tuple[np.ndarray, np.ndarray]]:
        stored = read_json(self._folder.path(_STATS)) if self._folder.has(_STATS) else {}
        found = {}
        for name, column in self.schema.columns.items():
            if isinstance(entry := stored.get(name), dict) and "q01" in entry and "q99" in entry:
                try:
                    low, high = np.array([entry["q01"], entry["q99"]], np.float64).reshape(2, column.width)
                except (TypeError, ValueError, OverflowError):
                    raise CotrainError(
                        f"{self._folder.root / _STATS}: q01 and q99 of {name!r} are not {column.width} numbers each. "
                        "cotrain computes its own; other loaders need them mended."
                    ) from None
                found[name] = low, high
        return found

    def _table_names(self) -> Iterable[str]:
        return (name for name, _ in self._catalogue.by_table(np.arange(len(self._catalogue.ids))))

    def _scan(self, widths: Mapping[str, int], texts: Sequence[str]) -> Arrays:
        folder, catalogue = self._folder, self._catalogue
        sources = [
            TextSource.open(folder, name, is_index=name in self.schema.columns, listings=catalogue.listings)
            for name in texts
        ]
        tables = read_ahead(
            lambda group: scan_table(folder.root / group[0], group[1], catalogue, widths, sources),
            catalogue.by_table(np.arange(len(catalogue.ids))),
        )
        scanned = tracked(chain.from_iterable(tables), f"Indexing {self.location}", len(catalogue.ids))
        return index_arrays(catalogue.ids, scanned)

    def _barred_starts(self) -> dict[int, np.ndarray]:
        if not self._folder.has(_STEP_FILTER):
            return {}
        path, ids = self._folder.path(_STEP_FILTER), self._catalogue.ids
        barred: dict[int, np.ndarray] = {}
        for line, record in read_json_lines(path):
            number, steps = whole_number(record, "episode_index", path, line), record.get("step_indices")
            if not isinstance(steps, list):
                raise CotrainError(f"{path}, line {line}: 'step_indices' must be a list of row numbers. Mend the line.")
            episode = int(np.searchsorted(ids, number))
            if steps and episode < len(ids) and ids[episode] == number:
                rows = [whole_number({"step_indices": step}, "step_indices", path, line) for step in steps]
                barred[episode] = np.unique([*barred.get(episode, ()), *rows])
        return barred

    def _describe(self, index: EpisodeIndex) -> list[str]:
        notes = []
        if (stale := index.lengths != self._catalogue.declared_lengths).any():
            notes.append(
                f"The listed length of episode(s) {listing(index.ids[stale], 8)} disagrees with the table; "
                "the table's rows are used."
            )
        if (empty := index.lengths == 0).any():
            notes.append(f"Episode(s) {listing(index.ids[empty], 8)} are empty and left out.")
        return notes


def _files_digest(root: Path, names: Iterable[str]) -> str:
    """Changes when any of the files is written, replaced or removed."""
    hasher = hashlib.blake2b(digest_size=16)
    for name in names:
        try:
            status = os.stat(f"{root}/{name}")  # noqa: PTH116 - three times as fast, and there can be a million
            hasher.update(f"{name} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n".encode())
        except OSError as error:
            hasher.update(f"{name} {error.errno}\n".encode())
    return hasher.hexdigest()
