"""Index a dataset's tables, and then read its numbers and footage."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice

import numpy as np

from cotrain import limits
from cotrain.cache import Arrays, Draft, SharedCache, cached_resumably, digest, setting, shared_cache
from cotrain.cached_property import cached_property
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.formats.annotations import Annotations
from cotrain.formats.base import Columns, Format, Schema, Table
from cotrain.formats.episode_index import EpisodeIndex, IndexBuilder, ScannedEpisode
from cotrain.formats.number_cache import NumberCache, row_keys
from cotrain.parallel import map_ahead, spread
from cotrain.progress import tracked
from cotrain.storage.base import RESTORE, File, LfsPointer, Missing, Seal, Stamps, changed, stamp
from cotrain.video.frames import EpisodeRows, Track

_FEWEST_EPISODES = 500  # in a portion: about a second's work
_MOST_PORTIONS = 256
_TABLES_AT_ONCE = 32
_SMALL_TABLE_BYTES = limits.MIB  # fetched whole; a larger one may be mostly pictures
_HEAD_START = 8  # tables, as a format reads a few ahead too


def portion_size(episodes: int) -> int:
    """It must not depend on the ranks, as the last bits of the statistics follow it."""
    return max(_FEWEST_EPISODES, episodes // _MOST_PORTIONS)


def portions(format_: Format, episodes: np.ndarray, size: int) -> list[np.ndarray]:
    """The episodes' numbers, at least `size` at a time but for the last, in the order in which the format reads."""
    if len(episodes) <= size:
        return [episodes]
    found, pending = [], []
    for group in format_.episodes_by_table(episodes):
        pending += group
        if len(pending) >= size:
            found.append(np.sort(np.array(pending, np.int64)))
            pending = []
    return [*found, np.sort(np.array(pending, np.int64))] if pending else found


def annotated_tables(
    format_: Format, annotations: Annotations, episodes: np.ndarray, columns: Sequence[str], texts: Sequence[str]
) -> Iterator[tuple[int, Table | DataFault]]:
    own = read_tables(format_, episodes, annotations.others(columns), annotations.others(texts))
    return annotations.joined(own, [*columns, *texts])


def read_tables(
    format_: Format, episodes: np.ndarray, columns: Sequence[str], texts: Sequence[str]
) -> Iterator[tuple[int, Table | DataFault]]:
    """`Format.tables`. From a remote storage, the coming small files are brought into the block cache meanwhile."""
    if not format_.storage.is_remote or len(episodes) < 2:
        yield from format_.tables(episodes, columns, texts)
        return
    names = dict.fromkeys(filter(None, map(format_.table_name, episodes.tolist())))
    files = (format_.storage.file(name) for name in names)
    with closing(map_ahead(_fetch_if_small, files, _TABLES_AT_ONCE)) as fetched:
        list(islice(fetched, _HEAD_START))
        for table in format_.tables(episodes, columns, texts):
            yield table
            next(fetched, None)


def _fetch_if_small(file: File) -> None:
    with suppress(DataFault):  # the format meets it again, and knows whose it is
        if (identity := file.info()) and identity.size <= _SMALL_TABLE_BYTES:
            file.read_bytes()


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
    annotations: Annotations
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
        for number, table in self.annotated_tables(self.index.ids[episodes], columns, []):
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

    def annotated_tables(
        self, numbers: np.ndarray, columns: Sequence[str], texts: Sequence[str]
    ) -> Iterator[tuple[int, Table | DataFault]]:
        """By the dataset's own numbers."""
        return annotated_tables(self.format, self.annotations, numbers, columns, texts)

    def track(self, episode: int, camera: str) -> Track:
        with setting(shared_cache, self.shared_cache):
            footage, baseline = self.format.footage(self._number(episode), camera), self.baseline
        seal: Seal | None = Seal(baseline.time_ns)
        if footage.file == self.table(episode):
            # Its pictures lie in the same rows as its numbers, which vouch for them.
            identity = footage.file.info()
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
        number, own = self._number(episode), self.annotations.others(columns)
        with setting(shared_cache, self.shared_cache):
            read = dict(self.format.rows(number, own, rows, int(self.index.first_rows[episode]))) if own else {}
        for name, values in self.annotations.read(number, columns, int(self.index.lengths[episode])).items():
            read[name] = values[rows.start : rows.stop]
        return checked_columns(self.format, self.schema, number, read, columns, len(rows))

    def _is_unchanged(self, episode: int) -> bool:
        if (table := self.table(episode)) is None:
            return False
        now = stamp(table.name, table.info())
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
            before = table and stamp(table.name, table.info())
            try:
                found = self._rows(episode, wanted, range(length))
            except DataFault as fault:
                # This raises if it really is bad.
                now = self.format.table(self._number(episode), self.annotations.others(wanted), [])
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


class Dataset:
    """`choose` takes the numbers of all listed episodes and returns a mask of those to use.

    No episode is looked into until the `schema` is asked for.
    """

    def __init__(
        self, format_: Format, choose: Callable[[np.ndarray], np.ndarray], annotations: Annotations | None = None
    ) -> None:
        self.annotations = annotations or Annotations(format_)
        self.format, self.location = format_, format_.location
        self._set_up_ns = time.time_ns()
        listed = format_.episodes()
        ids = np.asarray(listed.numbers, np.int64)
        if (np.diff(ids) <= 0).any():
            raise CotrainError(
                f"{type(format_).__name__}.episodes lists numbers that do not rise.", "Sort them.", file=self.location
            )
        self.chosen = choose(ids)  # bool, for each listed episode
        keep = self.chosen & ~np.isin(ids, list(listed.discarded))
        if not keep.any():
            discarded = f" The dataset itself discards {listing(listed.discarded, 8)}." if listed.discarded else ""
            raise CotrainError(
                f"no episode is left.{discarded}",
                "Loosen `episodes` or `exclude_episodes` in the recipe.",
                file=self.location,
            )
        self.ids = ids[keep]
        self._declared = None if listed.lengths is None else np.asarray(listed.lengths, np.int64)[keep]
        in_use = np.intersect1d(list(listed.barred_starts), self.ids).astype(np.int64).tolist()
        self._barred = {self._episode(number): np.unique(listed.barred_starts[number]) for number in in_use}
        self._barred_by = listed.barred_by

    @cached_property
    def schema(self) -> Schema:
        return self.annotations.added_to(self.format.schema(self.ids))

    def reader(self, *, cameras: Sequence[str] = (), columns: Sequence[str] = (), texts: Sequence[str] = ()) -> Reader:
        """Index the tables. `columns` go into the index's checksums, and `texts` divide episodes into spans."""
        widths = {name: column.width for name, column in self.schema.columns.items() if name in columns}
        cameras = cameras if self.format.needs_footage else ()
        self.format.fetch(self.ids, cameras)
        stamps, kind = self._stamps(), type(self.format)
        reading = [
            kind.__qualname__,
            kind.version,
            self.format.settings,
            self.format.content_key(),
            *self.annotations.key,
        ]
        files = digest(self.location, reading, stamps.values, self.ids, self._declared)

        number_cache = NumberCache(files)
        for name in columns:
            number_cache.mark_used(name)
        build = partial(self._index, columns, texts, stamps, number_cache)
        arrays = cached_resumably("index", digest(files, widths, columns, texts), build)
        index = EpisodeIndex.from_arrays(arrays, files, self._barred)
        # A remote storage holds each file to one version by itself.
        videos = {camera: self._video_stamps(index, camera) for camera in cameras if not self.format.storage.is_remote}
        confirmed = np.zeros(len(self.ids), np.uint64)
        baseline = Baseline(self._set_up_ns, stamps, tuple(columns), videos, confirmed)
        notes = tuple(self._notes(index))
        return Reader(
            self.format,
            self.annotations,
            self.schema,
            index,
            notes,
            self._barred_by,
            baseline,
            shared_cache.get(),
            number_cache,
        )

    def _episode(self, number: int) -> int:
        return int(np.searchsorted(self.ids, number))

    def _index(
        self, columns: Sequence[str], texts: Sequence[str], stamps: Stamps, number_cache: NumberCache, draft: Draft
    ) -> Arrays:
        to_do, builder, done = portions(self.format, self.ids, portion_size(len(self.ids))), IndexBuilder(self.ids), 0
        if len(to_do) > 1 and (saved := draft.read()):
            done, builder = int(saved.pop("portions")), IndexBuilder.resumed(saved)
        with closing(spread(partial(self._scanned, columns, texts, stamps), to_do[done:])) as results:
            for scanned in tracked(results, f"Indexing {self.location}", len(to_do) - done):
                _cache_numbers(number_cache, scanned, builder.rows)
                builder.add(scanned)
                if (done := done + 1) < len(to_do):
                    draft.update(lambda: builder.draft() | {"portions": np.array(done)})
        if not np.array_equal(self._stamps().values, stamps.values):  # or it would be cached for the old files
            raise changed(self.location, "its files changed while they were indexed")
        return builder.finished()

    def _scanned(
        self, columns: Sequence[str], texts: Sequence[str], stamps: Stamps, portion: np.ndarray
    ) -> list[tuple[int, ScannedEpisode]]:
        return list(self._scan(columns, texts, stamps, portion))

    def _scan(
        self, columns: Sequence[str], texts: Sequence[str], stamps: Stamps, portion: np.ndarray
    ) -> Iterator[tuple[int, ScannedEpisode]]:
        """A table that cannot be read keeps its declared length and its fault."""
        for number, table in annotated_tables(self.format, self.annotations, portion, columns, texts):
            episode = self._episode(number)
            try:
                if isinstance(table, DataFault):
                    raise table
                numbers = checked_columns(self.format, self.schema, number, table.numbers, columns, table.length)
                yield episode, ScannedEpisode.of(table, numbers, texts)
            except LfsPointer:  # not a property of the data, so not to be cached
                raise
            except DataFault as fault:
                name = self.format.table_name(number) if isinstance(fault, Missing) else None
                if name and stamp(name, None) not in stamps:
                    raise changed(fault.file, "it went missing while the dataset was indexed") from None
                length = 1 if self._declared is None else int(self._declared[episode])
                yield episode, ScannedEpisode(length, fault=fault if length else None)

    def _stamps(self) -> Stamps:
        return Stamps.of(self.format.storage, self.format.files(self.ids))

    def _video_stamps(self, index: EpisodeIndex, camera: str) -> np.ndarray | None:
        """uint64 [E]: 0 for a video that is absent. None where the pictures lie in the tables, which have stamps."""
        stamps = np.zeros(len(self.ids), np.uint64)
        identity = lru_cache(maxsize=1)(File.info)  # episodes that share a file follow one another
        for episode in np.flatnonzero(index.is_readable).tolist():
            number = int(self.ids[episode])
            with suppress(DataFault):  # training meets it again
                file = self.format.footage(number, camera).file
                if file.name == self.format.table_name(number):
                    return None
                stamps[episode] = found.content_stamp if (found := identity(file)) else 0
        return stamps

    def _notes(self, index: EpisodeIndex) -> Iterator[str]:
        yield from self.schema.notes
        if self._declared is not None and (stale := index.lengths != self._declared).any():
            yield (
                f"The listed length of episode(s) {listing(index.ids[stale], 8)} disagrees with the table; "
                "the table's rows are used."
            )
        if (empty := index.lengths == 0).any():
            yield f"Episode(s) {listing(index.ids[empty], 8)} are empty and left out."
        if len(reworded := np.unique(index.wording_episodes)):
            yield (
                f"The wording changes every few rows in episode(s) {listing(index.ids[reworded], 8)}. These are taken "
                "for paraphrases of one instruction, and a window has the wording of its first row."
            )


def _cache_numbers(cache: NumberCache, scanned: list[tuple[int, ScannedEpisode]], offset: int) -> None:
    with_numbers = {episode: found for episode, found in scanned if found.numbers}
    if not with_numbers:
        return
    keys = np.concatenate([row_keys(episode, range(found.length)) for episode, found in with_numbers.items()])
    tables = [found.numbers for found in with_numbers.values()]
    for name in tables[0]:
        cache.write(name, np.concatenate([table[name] for table in tables]), offset, keys)
