"""What the tables really hold: episode lengths, and the spans of rows that share an instruction."""

import json
import zlib
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Self

import numpy as np

from cotrain.cache import Arrays, from_array, to_array
from cotrain.cached_property import cached_property
from cotrain.errors import CotrainError, DataFault
from cotrain.formats.base import Columns, Table

# No instruction is carried out in three rows, so four texts in twelve rows are wordings.
_FLICKER_TEXTS, _FLICKER_ROWS = 4, 12
_STEADY_ROWS = 8

Texts = tuple[str | None, ...]  # one for each source of instructions


def changes(texts: np.ndarray) -> np.ndarray:
    """int64: row 0, and each row of object [rows] whose text differs from the one before."""
    return np.flatnonzero(np.append(True, texts[1:] != texts[:-1]))


def span_starts(texts: np.ndarray) -> np.ndarray:
    """int64: the first row of each instruction. That is every change, unless the text flickers."""
    edges = np.append(changes(texts), len(texts))
    if not _flickers(texts, edges):
        return edges[:-1]
    starts = [0]
    for start, stop in pairwise(_stretches(texts, edges)):
        if stop - start >= max(_STEADY_ROWS, 2 * len(set(texts[start:stop]))):  # its wordings do come round
            for row in (start, stop):
                if starts[-1] + _STEADY_ROWS <= row <= len(texts) - _STEADY_ROWS:
                    starts.append(row)
    return np.array(starts)


def _flickers(texts: np.ndarray, edges: np.ndarray) -> bool:
    """Whether the text changes very fast somewhere, or the same few texts keep coming back for moments."""
    if len(edges) <= _FLICKER_TEXTS:
        return False
    if (edges[_FLICKER_TEXTS:] - edges[:-_FLICKER_TEXTS] <= _FLICKER_ROWS).any():
        return True
    runs = np.diff(edges)
    return len(runs) >= 3 * len(set(texts[edges[:-1]])) and len(texts) / len(runs) < _STEADY_ROWS


def _stretches(texts: np.ndarray, edges: np.ndarray) -> list[int]:
    """The edges that no wording spans. A text that returns after another has held steady is a new instruction."""
    kept: list[int] = []
    last_seen: dict[str | None, int] = {}
    for start, stop in pairwise(edges.tolist()):
        kept.append(start)
        while kept[-1] > last_seen.get(texts[start], start):
            kept.pop()
        if stop - start >= _STEADY_ROWS:
            last_seen.clear()
        last_seen[texts[start]] = start
    return [*kept, len(texts)]


@dataclass(frozen=True)
class ScannedEpisode:
    length: int
    first_row: int = 0  # in its file
    spans: Sequence[tuple[int, Texts]] = ()  # each span's first row and its texts
    checksum: int = 0
    fault: DataFault | None = None
    wordings: Sequence[tuple[int, Texts]] = ()  # as `spans`, for each change of text; none if those are the spans
    numbers: Columns = field(default_factory=dict)

    @classmethod
    def of(cls, table: Table, numbers: Columns, sources: Sequence[str]) -> Self:
        """A new span starts wherever any source's instruction changes."""
        if not table.length:
            return cls(0)
        checksum = 0
        for values in numbers.values():
            checksum = zlib.crc32(values.tobytes(), checksum)
        texts = [np.asarray(table.texts.get(source, ()), object) for source in sources]
        starts, changed = {0}, {0}
        for source, rows in zip(sources, texts, strict=True):
            if rows.shape != (table.length,):
                raise CotrainError(
                    f"The format gave no list of {table.length} texts for {source!r}.", "Give one a row."
                )
            starts.update(span_starts(rows).tolist())
            changed.update(changes(rows).tolist())
        wordings = [(start, tuple(rows[start] for rows in texts)) for start in sorted(changed)]
        spans = [wording for wording in wordings if wording[0] in starts]
        return cls(table.length, table.first_row, spans, checksum, None, wordings if changed != starts else (), numbers)


@dataclass(frozen=True)
class EpisodeIndex:
    """Flat arrays, so that a million episodes stay small. E episodes, S spans, W wordings."""

    ids: np.ndarray  # int64 [E], rising: the dataset's own numbers
    lengths: np.ndarray  # int64 [E]; as declared where the table is unreadable
    first_rows: np.ndarray  # int64 [E]
    offsets: np.ndarray  # int64 [E]: the rows of the episodes that were scanned before it
    checksums: np.ndarray  # uint32 [E], of the numbers in use
    span_episodes: np.ndarray  # int64 [S], rising
    span_starts: np.ndarray  # int64 [S]
    span_texts: np.ndarray  # int64 [S]: an index into `text_offsets`
    wording_episodes: np.ndarray  # int64 [W], rising: only those whose text changes within a span
    wording_starts: np.ndarray  # int64 [W]
    wording_texts: np.ndarray  # int64 [W]
    text_offsets: np.ndarray  # int64 [distinct + 1], into `text_bytes`
    text_bytes: np.ndarray  # uint8: each distinct `Texts` as JSON
    faults: Mapping[int, DataFault]  # episode -> why its table cannot be read
    files_digest: str = ""  # changes whenever a table's file does
    barred_starts: Mapping[int, np.ndarray] = field(default_factory=dict)  # episode -> rows where no window starts

    @cached_property
    def is_readable(self) -> np.ndarray:
        """bool [E]: false for the episodes among `faults`."""
        return ~np.isin(np.arange(len(self.ids)), list(self.faults))

    @cached_property
    def readable_rows(self) -> int:
        return int(self.lengths[self.is_readable].sum())

    @property
    def span_stops(self) -> np.ndarray:
        """int64 [S]: one past each span's last row."""
        stops = self.lengths[self.span_episodes]
        continues = np.flatnonzero(np.diff(self.span_episodes) == 0)
        stops[continues] = self.span_starts[continues + 1]
        return stops

    def span_at(self, episode: int, row: int) -> tuple[int, int]:
        """The span that holds a row, and one past its last row."""
        first, end = self.span_episodes.searchsorted((episode, episode + 1)).tolist()
        span = first + int(self.span_starts[first:end].searchsorted(row, "right")) - 1
        return span, int(self.span_starts[span + 1] if span + 1 < end else self.lengths[episode])

    def texts(self, text: int) -> Texts:
        """One of the distinct entries that `span_texts` points at."""
        return tuple(json.loads(self.text_bytes[self.text_offsets[text] : self.text_offsets[text + 1]].tobytes()))

    def texts_at(self, episode: int, row: int) -> Texts:
        """As that row words them."""
        first, end = self.wording_episodes.searchsorted((episode, episode + 1)).tolist()
        if first == end:
            return self.texts(self.span_texts[self.span_at(episode, row)[0]])
        return self.texts(self.wording_texts[first + np.searchsorted(self.wording_starts[first:end], row, "right") - 1])

    def spans_with(self, chosen: np.ndarray) -> np.ndarray:
        """bool [S]: whether any of a span's wordings is among `chosen`, which is bool [distinct]."""
        found, worded = chosen[self.span_texts], chosen[self.wording_texts]
        offsets = np.cumsum(self.lengths) - self.lengths
        rows = offsets[self.wording_episodes[worded]] + self.wording_starts[worded]
        found[np.searchsorted(offsets[self.span_episodes] + self.span_starts, rows, "right") - 1] = True
        return found

    @property
    def text_arrays(self) -> tuple[np.ndarray, ...]:
        """All that decides a row's texts and span."""
        wordings = (self.wording_episodes, self.wording_starts, self.wording_texts) if len(self.wording_texts) else ()
        return self.span_episodes, self.span_starts, self.span_texts, self.text_bytes, *wordings

    @classmethod
    def from_arrays(cls, arrays: Arrays, files_digest: str, barred_starts: Mapping[int, np.ndarray]) -> Self:
        faults = {int(episode): DataFault().about(**fields) for episode, fields in from_array(arrays["faults"]).items()}
        numeric = {name: array for name, array in arrays.items() if name != "faults"}
        return cls(**numeric, faults=faults, files_digest=files_digest, barred_starts=barred_starts)


class IndexBuilder:
    """Gathers episodes, scanned in any order, into the arrays of an `EpisodeIndex`."""

    def __init__(self, ids: np.ndarray) -> None:
        self._ids = ids
        self._lengths, self._first_rows, self._offsets = np.zeros((3, len(ids)), np.int64)
        self.rows = 0  # read so far
        self._checksums = np.zeros(len(ids), np.uint32)
        self._faults: dict[int, dict[str, object]] = {}
        self._distinct: dict[Texts, int] = {}
        self._spans, self._wordings = array("q"), array("q")  # episode, start and text, over and over

    @classmethod
    def resumed(cls, draft: Arrays) -> Self:
        builder, so_far = cls(draft["ids"]), EpisodeIndex.from_arrays(draft, "", {})
        builder._lengths, builder._first_rows, builder._checksums = so_far.lengths, so_far.first_rows, so_far.checksums
        builder._offsets, builder.rows = so_far.offsets, so_far.readable_rows
        builder._faults = {episode: vars(fault) for episode, fault in so_far.faults.items()}
        builder._distinct = {so_far.texts(text): text for text in range(len(so_far.text_offsets) - 1)}
        for kind, triples in (("span", builder._spans), ("wording", builder._wordings)):
            triples.frombytes(
                np.stack([draft[f"{kind}_{one}"] for one in ("episodes", "starts", "texts")], 1).tobytes()
            )
        return builder

    def add(self, scanned: Iterable[tuple[int, ScannedEpisode]]) -> Self:
        for episode, found in scanned:
            self._add(episode, found)
        return self

    def _add(self, episode: int, found: ScannedEpisode) -> None:
        self._lengths[episode], self._first_rows[episode] = found.length, found.first_row
        self._checksums[episode], distinct = found.checksum, self._distinct
        self._offsets[episode] = self.rows
        if found.fault:
            self._faults[episode] = vars(found.fault)
        else:
            self.rows += found.length
        for start, texts in (found.spans or [(0, ())]) if found.length else []:
            self._spans.extend((episode, start, distinct.setdefault(texts, len(distinct))))
        for start, texts in found.wordings:
            self._wordings.extend((episode, start, distinct.setdefault(texts, len(distinct))))

    def draft(self) -> Arrays:
        encoded = [json.dumps(texts).encode() for texts in self._distinct]
        return {
            "ids": self._ids,
            "lengths": self._lengths,
            "first_rows": self._first_rows,
            "offsets": self._offsets,
            "checksums": self._checksums,
            **_by_episode("span", self._spans),
            **_by_episode("wording", self._wordings),
            "text_offsets": np.cumsum([0, *map(len, encoded)]),
            "text_bytes": np.frombuffer(b"".join(encoded), np.uint8),
            "faults": to_array(self._faults),
        }

    def finished(self) -> Arrays:
        # An unreadable table has only its declared length, and a wild one would exhaust memory.
        unread, lengths = np.isin(np.arange(len(self._ids)), list(self._faults)), self._lengths.copy()
        lengths[unread] = np.minimum(lengths[unread], 10 * lengths[~unread].max(initial=1))
        return self.draft() | {"lengths": lengths}


def _by_episode(kind: str, triples: Sequence[int]) -> Arrays:
    table = np.array(triples, np.int64).reshape(-1, 3)
    episodes, starts, texts = table[np.argsort(table[:, 0], kind="stable")].T.copy()
    return {f"{kind}_episodes": episodes, f"{kind}_starts": starts, f"{kind}_texts": texts}
