"""Compare the episode list with the tables and totals: find rows that are elsewhere, and notice unlisted ones."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice, takewhile

import numpy as np

from cotrain.cache import cached, digest
from cotrain.errors import DataFault, listing
from cotrain.formats.lerobot.catalogue import Catalogue
from cotrain.formats.lerobot.metadata import INFO, Info
from cotrain.formats.parquet import numbers_of, read_columns
from cotrain.parallel import map_ahead
from cotrain.storage.file import File, Storage

_MOST_PROBES = 256  # for unlisted tables, in the gaps of the numbering and again after its end
_TABLES_AHEAD = 2
_UNNUMBERED = -1  # stands for the episodes of a table that has no `episode_index`

Contents = dict[str, dict[int, int]]  # table -> episode number -> rows; a table that cannot be read is absent


def reconciled(storage: Storage, info: Info, catalogue: Catalogue, in_use: np.ndarray) -> tuple[Catalogue, list[str]]:
    """The catalogue, pointing at where the rows of the episodes `in_use` (bool [E]) really are; and notes."""
    notes = [
        f"Part of the episode list cannot be read, so the episodes that it lists are left out: {cause} "
        "Restore the file to use them."
        for cause in catalogue.episode_list.damaged.values()
    ]
    if catalogue.shares_tables:
        catalogue, moved, unlisted = _with_rows_found(storage, catalogue, in_use)
        if moved:
            notes.append(
                f"{catalogue.episode_list.name} does not name the table that holds episode(s) {listing(moved, 8)}; "
                "their rows are read from where they are."
            )
    else:
        unlisted = _unlisted_own_tables(storage, catalogue)
    if unlisted := sorted(set(unlisted) - set(info.discarded_episode_indices)):
        notes.append(
            f"Episode(s) {listing(unlisted, 8)} have rows, but are not in {catalogue.episode_list.name}, so they are "
            "left out. List them there to use them."
        )
    return catalogue, [*notes, *_totals_notes(info, catalogue)]


def _with_rows_found(
    storage: Storage, catalogue: Catalogue, in_use: np.ndarray
) -> tuple[Catalogue, list[int], list[int]]:
    """Also the numbers of the episodes that were found elsewhere, and of those that are not listed."""
    present = catalogue.tables.shared_files(storage)
    groups = list(catalogue.by_table(np.flatnonzero(in_use)))
    # A table that only serves episodes out of use is not read, and so not downloaded, unless rows are being sought.
    spared = {name for name, _ in catalogue.by_table(np.flatnonzero(~in_use))} - {name for name, _ in groups}
    contents = _contents(storage, [name for name in present if name not in spared])
    lost = [
        episode
        for name, episodes in groups
        for episode in episodes
        if catalogue.declared_lengths[episode]
        and contents.get(name, {}).keys().isdisjoint((int(catalogue.ids[episode]), _UNNUMBERED))
    ]
    if lost:
        contents |= _contents(storage, [name for name in present if name in spared])
    sought = set(catalogue.ids[lost].tolist())
    holders = defaultdict(list)
    for name, held in contents.items():
        for number in sought.intersection(held):
            holders[number].append(name)
    pairs, moved = catalogue.files[None].copy(), []
    for episode in lost:
        number, length = int(catalogue.ids[episode]), catalogue.declared_lengths[episode]
        # The length tells the episode from what an earlier recording left under the same number. 1 is for unknown.
        fitting = [name for name in holders.get(number, ()) if length in (1, contents[name][number])]
        if len(fitting) == 1:
            pairs[episode] = present[fitting[0]]
            moved.append(number)
    unlisted = set().union(*contents.values()) - {_UNNUMBERED, *catalogue.ids.tolist()}
    return replace(catalogue, files={**catalogue.files, None: pairs}), sorted(moved), list(unlisted)


def _contents(storage: Storage, names: Sequence[str]) -> Contents:
    storage.fetch(names)
    files = [storage.file(name) for name in names]

    def read(tables: Iterable[int]) -> np.ndarray:
        """int64 [N, 3]: table, episode number and rows."""
        pieces = map_ahead(lambda table: np.insert(_episodes_in(files[table]), 0, table, axis=1), tables, _TABLES_AHEAD)
        return np.concatenate([np.empty((0, 3), np.int64), *pieces])

    key = digest(storage.location, names, [file.identity() for file in files])
    stored = cached("contents", key, lambda: {"rows": read(range(len(files)))})["rows"]
    unread = np.setdiff1d(range(len(files)), stored[:, 0]).astype(np.int64).tolist()  # a failure is never remembered
    contents: Contents = defaultdict(dict)
    for table, number, rows in np.concatenate([stored, read(unread)]).tolist():
        contents[names[table]][number] = rows
    return dict(contents)


def _episodes_in(file: File) -> np.ndarray:
    """int64 [N, 2]: episode number and rows. A table that cannot be read has none, and is reported when indexed."""
    try:
        table = read_columns(file, "episode_index".__eq__)
        if not table.num_columns:
            return np.array([[_UNNUMBERED, 0]])
        owners = numbers_of(table, "episode_index", file, 1)[:, 0]
    except DataFault:
        owners = np.empty(0)
    return np.stack(np.unique(owners[(owners >= 0) & (owners < 2**53)], return_counts=True), axis=1).astype(np.int64)


def _unlisted_own_tables(storage: Storage, catalogue: Catalogue) -> list[int]:
    """Where each episode has a table. A few names are tried, which costs less than listing a million."""
    template, ids = catalogue.tables, catalogue.ids
    if not (template.per_episode or template.per_file):
        return []

    def exists(number: int) -> bool:
        return storage.has(template.name(episode=number, chunk=number // catalogue.chunk_size, file=number))

    gaps = np.setdiff1d(np.arange(min(ids[-1], len(ids) + _MOST_PROBES)), ids)[:_MOST_PROBES].tolist()
    return [*filter(exists, gaps), *islice(takewhile(exists, count(int(ids[-1]) + 1)), _MOST_PROBES)]


def _totals_notes(info: Info, catalogue: Catalogue) -> Iterator[str]:
    name, lengths = catalogue.episode_list.name, catalogue.declared_lengths
    if isinstance(info.total_episodes, int | float) and info.total_episodes != len(lengths):
        yield f"{INFO} has total_episodes {info.total_episodes}, but {name} lists {len(lengths)}; the list is used."
    # Empty episodes have their own note, and a length of 1 may be an unknown one.
    elif isinstance(info.total_frames, int | float) and lengths.min() > 1 and info.total_frames != lengths.sum():
        yield f"{INFO} has total_frames {info.total_frames}, but {name} adds up to {lengths.sum()}; the rows are used."
