"""What the tables really hold: episode lengths, and the spans of rows that share an instruction."""

import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from cotrain.cache import Arrays, from_array, to_array
from cotrain.errors import CotrainError, DataFault
from cotrain.formats.protocol import Columns, Table

Texts = tuple[str | None, ...]  # one for each source of instructions


@dataclass(frozen=True)
class ScannedEpisode:
    length: int
    first_row: int = 0  # in its file
    spans: Sequence[tuple[int, Texts]] = ()  # each span's first row and its texts
    checksum: int = 0
    fault: DataFault | None = None

    @classmethod
    def of(cls, table: Table, numbers: Columns, sources: Sequence[str]) -> Self:
        """A new span starts wherever any source's text changes."""
        if not table.length:
            return cls(0)
        checksum = 0
        for values in numbers.values():
            checksum = zlib.crc32(values.tobytes(), checksum)
        texts = [np.asarray(table.texts.get(source, ()), object) for source in sources]
        changes = np.arange(table.length) == 0
        for source, rows in zip(sources, texts, strict=True):
            if rows.shape != changes.shape:
                raise CotrainError(
                    f"The format gave no list of {table.length} texts for {source!r}.", "Give one a row."
                )
            changes[1:] |= rows[1:] != rows[:-1]
        spans = [(start, tuple(rows[start] for rows in texts)) for start in np.flatnonzero(changes).tolist()]
        return cls(table.length, table.first_row, spans, checksum)


@dataclass(frozen=True)
class EpisodeIndex:
    """Flat arrays, so that a million episodes stay small. E episodes, S spans."""

    ids: np.ndarray  # int64 [E], rising: the dataset's own numbers
    lengths: np.ndarray  # int64 [E]; as declared where the table is unreadable
    first_rows: np.ndarray  # int64 [E]
    checksums: np.ndarray  # uint32 [E], of the numbers in use
    span_episodes: np.ndarray  # int64 [S], rising
    span_starts: np.ndarray  # int64 [S]
    span_texts: np.ndarray  # int64 [S]: an index into `text_offsets`
    text_offsets: np.ndarray  # int64 [distinct + 1], into `text_bytes`
    text_bytes: np.ndarray  # uint8: each distinct `Texts` as JSON
    faults: Mapping[int, DataFault]  # episode -> why its table cannot be read
    files_digest: str = ""  # changes whenever a table's file does
    barred_starts: Mapping[int, np.ndarray] = field(default_factory=dict)  # episode -> rows where no window starts

    @property
    def span_stops(self) -> np.ndarray:
        """int64 [S]: one past each span's last row."""
        stops = self.lengths[self.span_episodes]
        continues = np.flatnonzero(np.diff(self.span_episodes) == 0)
        stops[continues] = self.span_starts[continues + 1]
        return stops

    def span_at(self, episode: int, row: int) -> tuple[int, int]:
        """The span that holds a row, and one past its last row."""
        first, end = np.searchsorted(self.span_episodes, [episode, episode + 1])
        span = int(first + np.searchsorted(self.span_starts[first:end], row, side="right")) - 1
        return span, int(self.span_starts[span + 1] if span + 1 < end else self.lengths[episode])

    def texts(self, text: int) -> Texts:
        """One of the distinct entries that `span_texts` points at."""
        return tuple(json.loads(self.text_bytes[self.text_offsets[text] : self.text_offsets[text + 1]].tobytes()))

    @classmethod
    def from_arrays(cls, arrays: Arrays, files_digest: str, barred_starts: Mapping[int, np.ndarray]) -> Self:
        faults = {int(episode): DataFault().about(**fields) for episode, fields in from_array(arrays["faults"]).items()}
        numeric = {name: array for name, array in arrays.items() if name != "faults"}
        return cls(**numeric, faults=faults, files_digest=files_digest, barred_starts=barred_starts)


def index_arrays(ids: np.ndarray, scanned: Iterable[tuple[int, ScannedEpisode]]) -> Arrays:
    """Gather episodes, scanned in any order, into the arrays of an `EpisodeIndex`."""
    lengths, first_rows = np.zeros((2, len(ids)), np.int64)
    checksums = np.zeros(len(ids), np.uint32)
    faults: dict[int, dict[str, object]] = {}
    distinct: dict[bytes, int] = {}
    spans: list[int] = []
    for episode, found in scanned:
        lengths[episode], first_rows[episode], checksums[episode] = found.length, found.first_row, found.checksum
        if found.fault:
            faults[episode] = vars(found.fault)
        for start, texts in (found.spans or [(0, ())]) if found.length else []:
            spans += (episode, start, distinct.setdefault(json.dumps(texts).encode(), len(distinct)))
    # An unreadable table has only its declared length, and a wild one would draw every sample and exhaust memory.
    unread = np.isin(np.arange(len(ids)), list(faults))
    lengths[unread] = np.minimum(lengths[unread], 10 * lengths[~unread].max(initial=1))
    table = np.array(spans, np.int64).reshape(-1, 3)
    episodes, starts, text_numbers = table[np.argsort(table[:, 0], kind="stable")].T.copy()
    return {
        "ids": ids,
        "lengths": lengths,
        "first_rows": first_rows,
        "checksums": checksums,
        "span_episodes": episodes,
        "span_starts": starts,
        "span_texts": text_numbers,
        "text_offsets": np.cumsum([0, *map(len, distinct)]),
        "text_bytes": np.frombuffer(b"".join(distinct), np.uint8),
        "faults": to_array(faults),
    }
