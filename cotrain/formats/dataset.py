"""The chosen episodes of a dataset in any format, and their index."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import lru_cache, partial

import numpy as np

from cotrain.cache import Arrays, Draft, cached_resumably, digest, shared_cache
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.formats.index import EpisodeIndex, IndexBuilder, ScannedEpisode
from cotrain.formats.number_cache import NumberCache, row_keys
from cotrain.formats.portions import portion_size, portions, read_tables
from cotrain.formats.protocol import Format
from cotrain.formats.reader import Baseline, Reader, checked_columns
from cotrain.formats.schema import Schema
from cotrain.formats.stamps import Stamps, stamp
from cotrain.lazy import cached_property
from cotrain.parallel import spread
from cotrain.progress import tracked
from cotrain.storage.changes import changed
from cotrain.storage.file import File, LfsPointer, Missing


class Dataset:
    """`choose` takes the numbers of all listed episodes and returns a mask of those to use.

    No episode is looked into until the `schema` is asked for.
    """

    def __init__(self, format_: Format, choose: Callable[[np.ndarray], np.ndarray]) -> None:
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
        return self.format.schema(self.ids)

    def reader(self, *, cameras: Sequence[str] = (), columns: Sequence[str] = (), texts: Sequence[str] = ()) -> Reader:
        """Index the tables. `columns` go into the index's checksums, and `texts` divide episodes into spans."""
        widths = {name: column.width for name, column in self.schema.columns.items() if name in columns}
        cameras = cameras if self.format.needs_footage else ()
        self.format.fetch(self.ids, cameras)
        stamps, kind = self._stamps(), type(self.format)
        reading = [kind.__qualname__, kind.version, self.format.settings, self.format.content_key()]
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
            self.format, self.schema, index, notes, self._barred_by, baseline, shared_cache.get(), number_cache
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
        for number, table in read_tables(self.format, portion, columns, texts):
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
        identity = lru_cache(maxsize=1)(File.identity)  # episodes that share a file follow one another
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
