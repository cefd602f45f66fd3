"""The numbers and footage of an indexed dataset."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cotrain.cache import SharedCache, setting, shared_cache
from cotrain.errors import CotrainError, DataFault
from cotrain.formats.index import EpisodeIndex, ScannedEpisode
from cotrain.formats.number_cache import NumberCache, row_keys
from cotrain.formats.portions import read_tables
from cotrain.formats.protocol import Columns, Format, Table
from cotrain.formats.schema import Schema
from cotrain.formats.stamps import Stamps, stamp
from cotrain.media.footage import EpisodeRows, Track
from cotrain.storage.changes import Seal, changed
from cotrain.storage.file import RESTORE, File, Missing


@dataclass(frozen=True)
class Baseline:
    """The dataset as it was at set-up."""

    time_ns: int
    stamps: Stamps
    columns: tuple[str, ...]  # those in the index's checksums
    videos: Mapping[str, np.ndarray | None]  # by camera, uint64 [E]: each file's `content_stamp`, or 0 if absent
    confirmed: np.ndarray  # uint64 [E], filled as it goes: a later stamp under which the episode's rows were the same


@dataclass(frozen=True)
class Reader:
    """`episode` counts through `index`, and is not the dataset's own number.

    A bad file is a `DataFault`, and a sound one that is not what was indexed is `Changed`.
    """

    format: Format
    schema: Schema
    index: EpisodeIndex
    notes: tuple[str, ...]  # what was adjusted in indexing it
    barred_by: str  # what bars `index.barred_starts`
    baseline: Baseline
    shared_cache: SharedCache | None  # a format may keep parts of its index there, which it reads as it needs them
    number_cache: NumberCache
    trusts_video_times: bool = False

    def numbers(self, episode: int, columns: Sequence[str], start: int, stop: int) -> Columns:
        """From the number cache, or else from the table, which then fills the cache."""
        self._number(episode)
        if not columns:
            return {}
        cache, keys = self.number_cache, row_keys(episode, range(start, stop))
        offset = int(self.index.offsets[episode]) + start
        found = {name: cache.read(name, self.schema.columns[name].width, offset, keys) for name in columns}
        cached = {name: values for name, values in found.items() if values is not None}
        if cache.is_verified and len(cached) == len(found):
            return cached
        read = self._from_table(episode, columns, start, stop)
        for name, values in read.items():
            if name not in cached:
                cache.write(name, values, offset, keys, self.index.readable_rows)
            elif not np.array_equal(values, cached[name], equal_nan=True):  # as after an edit to a format's code
                raise CotrainError(
                    f"{type(self.format).__name__} now reads other numbers from {name!r} than it did when indexing.",
                    "Raise the format's `version`, which renews the index and the statistics.",
                    file=self.table_file(episode),
                )
        cache.is_verified |= bool(cached)
        return read

    def _from_table(self, episode: int, columns: Sequence[str], start: int, stop: int) -> Columns:
        if self.table(episode):
            # The file is looked at after the reading, so that a change in the middle of that shows too.
            try:
                read = self._rows(episode, columns, range(start, stop))
            except DataFault as fault:
                if not isinstance(fault, Missing) and self._is_unchanged(episode):
                    raise
            else:
                if self._is_unchanged(episode):
                    return read
        return {name: values[start:stop] for name, values in self._confirmed(episode, columns).items()}

    def whole_episodes(self, episodes: np.ndarray, columns: Sequence[str]) -> Iterator[tuple[int, Columns | DataFault]]:
        """Each episode's columns, in any order, reading each file once. What comes of them is fit to be cached."""
        for number, table in read_tables(self.format, self.index.ids[episodes], columns, []):
            episode = int(np.searchsorted(self.index.ids, number))
            found = table if isinstance(table, DataFault) else self._columns(episode, table, columns)
            if episode not in self.index.faults and not self._is_as_indexed(episode, found, columns):
                try:
                    found = self._confirmed(episode, columns)
                except DataFault as fault:
                    if self.table(episode) or self._should_be_readable(fault, columns):
                        raise changed(self.table_file(episode)) from fault
                    found = fault
            yield episode, found

    def track(self, episode: int, camera: str) -> Track:
        with setting(shared_cache, self.shared_cache):
            footage, baseline = self.format.footage(self._number(episode), camera), self.baseline
        seal: Seal | None = Seal(baseline.time_ns)
        if footage.file == self.table(episode):
            # Its pictures lie in the same rows as its numbers, which vouch for them.
            identity = footage.file.identity()
            seal = Seal(baseline.time_ns, identity.content_stamp if identity else None)
            if not self._is_unchanged(episode):
                self._confirmed(episode, baseline.columns)
        elif (stamps := baseline.videos.get(camera)) is not None:
            seal = (
                Seal(baseline.time_ns, stamps.item(episode)) if stamps[episode] else None
            )  # an absent one may be put back
        length, first_row = self.index.lengths.item(episode), self.index.first_rows.item(episode)
        rows = EpisodeRows(length, self.schema.fps, first_row, self.trusts_video_times)
        return Track(replace(footage, file=replace(footage.file, seal=seal)), rows)

    def has_action(self, episode: int, rows: np.ndarray) -> np.ndarray:
        """bool, like `rows`: false where the stored action is only a filler."""
        found = np.ones(len(rows), bool)
        for filler in self.schema.filler_actions:
            found &= rows != filler % self.index.lengths[episode]
        return found

    def table_file(self, episode: int) -> str:
        return self.format.table_file(int(self.index.ids[episode]))

    def _number(self, episode: int) -> int:
        """The dataset's own, for an episode whose table could be indexed."""
        if episode in self.index.faults:
            raise self.index.faults[episode].about()
        return int(self.index.ids[episode])

    def table(self, episode: int) -> File | None:
        name = self.format.table_name(int(self.index.ids[episode]))
        return None if name is None else self.format.storage.file(name)

    def _rows(self, episode: int, columns: Sequence[str], rows: range) -> Columns:
        number = self._number(episode)
        with setting(shared_cache, self.shared_cache):
            read = self.format.rows(number, columns, rows, int(self.index.first_rows[episode]))
        return checked_columns(self.format, self.schema, number, read, columns, len(rows))

    def _is_unchanged(self, episode: int) -> bool:
        if (table := self.table(episode)) is None:
            return False
        now = stamp(table.name, table.identity())
        return now in self.baseline.stamps or now == self.baseline.confirmed[episode].tobytes()

    def _is_as_indexed(self, episode: int, found: Columns | DataFault, columns: Sequence[str]) -> bool:
        if isinstance(found, DataFault):
            return not self._should_be_readable(found, columns) and self._is_unchanged(episode)
        return self._is_unchanged(episode) if self.table(episode) else self._has_checksum(episode, found)

    def _should_be_readable(self, fault: DataFault, columns: Sequence[str]) -> bool:
        """Whether indexing read what has now failed."""
        return isinstance(fault, Missing) or set(columns) <= set(self.baseline.columns)

    def _has_checksum(self, episode: int, found: Columns) -> bool:
        if not set(self.baseline.columns) <= found.keys():
            return False
        indexed = {name: found[name] for name in self.baseline.columns}
        scanned = ScannedEpisode.of(Table(int(self.index.lengths[episode])), indexed, [])
        return bool(scanned.checksum == self.index.checksums[episode])

    def _confirmed(self, episode: int, columns: Sequence[str]) -> Columns:
        """All rows of an episode whose file may have changed, if the index's checksum shows that they have not."""
        table, indexed = self.table(episode), self.baseline.columns
        length, wanted = int(self.index.lengths[episode]), list(dict.fromkeys([*indexed, *columns]))

        def read() -> Columns:
            before = table and stamp(table.name, table.identity())
            try:
                found = self._rows(episode, wanted, range(length))
            except DataFault as fault:
                now = self.format.table(self._number(episode), wanted, [])  # which raises if it really is bad
                if (now.length, now.first_row) == (length, self.index.first_rows[episode]):
                    raise
                raise changed(self.table_file(episode)) from fault
            # With no numbers, or with pseudo-actions, the checksum does not cover what is used.
            is_checksummed = indexed and set(columns) <= set(indexed)
            is_covered = not table or is_checksummed or self.baseline.stamps.has_content_of(table)
            if not (is_covered and self._has_checksum(episode, found)):
                raise changed(self.table_file(episode))
            if before:
                self.baseline.confirmed[episode] = np.frombuffer(before, np.uint64)[0]
            return {name: found[name] for name in columns}

        return replace(table, seal=Seal(self.baseline.time_ns)).reading(read) if table else read()

    def _columns(self, episode: int, table: Table, columns: Sequence[str]) -> Columns | DataFault:
        try:
            number, length = self._number(episode), int(self.index.lengths[episode])
            return checked_columns(self.format, self.schema, number, table.numbers, columns, length)
        except DataFault as fault:
            return fault


def checked_columns(
    format_: Format, schema: Schema, number: int, read: Mapping[str, np.ndarray], columns: Sequence[str], rows: int
) -> Columns:
    """What a format read, as float64 [rows, width]."""
    checked = {}
    for name in columns:
        shape = (rows, schema.columns[name].width)
        checked[name] = np.asarray(read.get(name, ()), np.float64) if rows else np.empty(shape)
        if checked[name].shape != shape:
            raise DataFault(
                f"column {name!r} of episode {number} has the shape {list(checked[name].shape)}, not {list(shape)}.",
                RESTORE,
                file=format_.table_file(number),
            )
    return checked
