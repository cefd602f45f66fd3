"""The chosen episodes of a dataset in any format, and their index."""

import hashlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from cotrain.cache import cached, digest
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.formats.index import EpisodeIndex, ScannedEpisode, index_arrays
from cotrain.formats.protocol import Format
from cotrain.formats.reader import Reader, checked_columns
from cotrain.progress import tracked
from cotrain.storage.file import LfsPointer


class Dataset:
    """`choose` takes the numbers of all listed episodes and returns a mask of those to use."""

    def __init__(self, format_: Format, choose: Callable[[np.ndarray], np.ndarray]) -> None:
        self.format, self.location = format_, format_.storage.location
        listed = format_.episodes()
        ids = np.asarray(listed.numbers, np.int64)
        if (np.diff(ids) <= 0).any():
            raise CotrainError(
                f"{type(format_).__name__}.episodes lists numbers that do not rise.", "Sort them.", file=self.location
            )
        keep = choose(ids) & ~np.isin(ids, list(listed.discarded))
        if not keep.any():
            discarded = f" The dataset itself discards {listing(listed.discarded, 8)}." if listed.discarded else ""
            raise CotrainError(
                f"no episode is left.{discarded}",
                "Loosen `episodes` or `exclude_episodes` in the recipe.",
                file=self.location,
            )
        self._ids = ids[keep]
        self._declared = None if listed.lengths is None else np.asarray(listed.lengths, np.int64)[keep]
        in_use = np.intersect1d(list(listed.barred_starts), self._ids).astype(np.int64).tolist()
        self._barred = {self._episode(number): np.unique(listed.barred_starts[number]) for number in in_use}
        self._barred_by = listed.barred_by
        self.schema = format_.schema(self._ids)

    def reader(self, *, cameras: Sequence[str] = (), columns: Sequence[str] = (), texts: Sequence[str] = ()) -> Reader:
        """Index the tables. `columns` go into the index's checksums, and `texts` divide episodes into spans."""
        self.format.fetch(self._ids, cameras)
        files, widths = self._files_digest(), {name: self.schema.columns[name].width for name in columns}
        scanned = tracked(self._scan(columns, texts), f"Indexing {self.location}", len(self._ids))
        arrays = cached("index", digest(files, widths, texts), lambda: index_arrays(self._ids, scanned))
        index = EpisodeIndex.from_arrays(arrays, files, self._barred)
        return Reader(self.format, self.schema, index, tuple(self._notes(index)), self._barred_by)

    def _episode(self, number: int) -> int:
        return int(np.searchsorted(self._ids, number))

    def _scan(self, columns: Sequence[str], texts: Sequence[str]) -> Iterator[tuple[int, ScannedEpisode]]:
        """A table that cannot be read keeps its declared length, so that training meets it and counts it."""
        for number, table in self.format.tables(self._ids, columns, texts):
            episode = self._episode(number)
            try:
                if isinstance(table, DataFault):
                    raise table
                numbers = checked_columns(self.format, self.schema, number, table.numbers, columns, table.length)
                yield episode, ScannedEpisode.of(table, numbers, texts)
            except LfsPointer:  # not a property of the data, so not to be cached
                raise
            except DataFault as fault:
                length = 1 if self._declared is None else int(self._declared[episode])
                yield episode, ScannedEpisode(length, fault=fault if length else None)

    def _files_digest(self) -> str:
        """Changes when any file behind the tables is written, replaced or removed."""
        hasher, kind = hashlib.blake2b(digest_size=16), type(self.format)
        for name in self.format.files(self._ids):
            hasher.update(f"{name!a} {self.format.storage.file(name).identity()}\n".encode())
        return digest(self.location, kind.__qualname__, kind.version, hasher.hexdigest(), self._ids, self._declared)

    def _notes(self, index: EpisodeIndex) -> Iterator[str]:
        if self._declared is not None and (stale := index.lengths != self._declared).any():
            yield (
                f"The listed length of episode(s) {listing(index.ids[stale], 8)} disagrees with the table; "
                "the table's rows are used."
            )
        if (empty := index.lengths == 0).any():
            yield f"Episode(s) {listing(index.ids[empty], 8)} are empty and left out."
