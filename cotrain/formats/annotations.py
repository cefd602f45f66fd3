"""Further columns for a dataset of any format, from files that lie beside it."""

import io
import posixpath
import re
import string
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cotrain.cache import Arrays, cached, digest
from cotrain.cached_property import cached_property
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.formats.base import Format, NumericColumn, RecordedRows, Schema, Table
from cotrain.formats.parquet import (
    is_list,
    is_numeric,
    is_text,
    leaf_type,
    numbers_of,
    read_columns,
    read_rows,
    with_table,
)
from cotrain.recipe.mixture import ArrayFiles
from cotrain.storage.addresses import named_file, split, storage_at
from cotrain.storage.base import File, Seal, Stamps
from cotrain.storage.local import Folder

RATE_KEY = b"cotrain.steps_per_second"  # in a table's metadata: the rate that its actions were made for
EPISODE_NAME, EPISODE_NUMBER, ROW = "episode", "episode_index", "frame_index"
_KEYS = (EPISODE_NAME, EPISODE_NUMBER, ROW, "index", "__index_level_0__")
_NO_VALUE = "Give one for each row. NaN marks a row that has no value."

Values = dict[str, np.ndarray]  # by column: float64 [rows, width], or object [rows] for text


class Source(ABC):
    """One item of a recipe's `annotations`. Its faults are errors, as no other sample can stand in for them."""

    location: str
    key: str  # changes when a file does
    columns: dict[str, NumericColumn | None]  # None for text

    @abstractmethod
    def read(self, episode: int, names: Sequence[str], recorded: RecordedRows, kept: dict | None) -> Values:
        """With a row for each recorded one. `kept` may hold what the next episodes will need too."""

    def _empty(self, names: Iterable[str], count: int) -> Values:
        columns = {name: self.columns[name] for name in names}
        return {
            name: np.full((count, column.width), np.nan) if column else np.full(count, None)
            for name, column in columns.items()
        }


class TableSource(Source):
    """A parquet file with a row for each row of an episode, or without `frame_index` for each episode."""

    def __init__(self, file: File, format_: Format) -> None:
        info = file.info()
        if info is None:
            raise CotrainError("there is no such file.", "Check the path in `annotations`.", file=file)
        self._file, self._format = replace(file, seal=Seal(0, info.content_stamp)), format_
        self.location, self.key = str(file), digest(str(file), info[:2])
        with_table(file, self._describe)

    def _describe(self, parquet: pq.ParquetFile) -> None:
        schema = parquet.schema_arrow
        self._keys = [name for name in (EPISODE_NAME, EPISODE_NUMBER) if name in schema.names][:1]
        if not self._keys:
            cause = f"has no column {EPISODE_NUMBER!r} or {EPISODE_NAME!r}, only: {listing(schema.names)}."
            raise CotrainError(cause, f"Add one, and {ROW!r}.", file=self._file)
        self._has_rows = ROW in schema.names
        self._edges = np.cumsum([0, *(parquet.metadata.row_group(at).num_rows for at in range(parquet.num_row_groups))])
        rate = float((schema.metadata or {}).get(RATE_KEY, 0)) or None
        self.columns = {}
        for field in schema:
            if field.name not in _KEYS and is_numeric(field.type):
                self.columns[field.name] = _numeric_column(parquet, field, self._file, rate)
            elif field.name not in _KEYS and is_text(field.type) and not is_list(field.type):
                self.columns[field.name] = None

    def read(self, episode: int, names: Sequence[str], recorded: RecordedRows, kept: dict | None) -> Values:
        values, positions = self._empty(names, recorded.own), self._positions(episode)
        if not len(positions):
            return values
        table = self._rows_at(positions, [*names, *[ROW] * self._has_rows], kept)
        rows = self._checked_rows(table, episode, recorded.own)
        for name in names:
            column = self.columns[name]
            values[name][rows] = (
                numbers_of(table, name, self._file, column.width) if column else table[name].to_pylist()
            )
        return values

    def _checked_rows(self, table: pa.Table, episode: int, count: int) -> np.ndarray | slice:
        rows = numbers_of(table, ROW, self._file, 1)[:, 0] if self._has_rows else np.zeros(len(table))
        if not ((rows >= 0) & (rows < count) & (rows % 1 == 0)).all():
            cause = (
                f"its {ROW} runs from {rows.min():g} to {rows.max():g} in episode {episode}, which has {count} rows."
            )
            raise CotrainError(cause, "Count each episode's rows from 0.", file=self._file)
        if len(np.unique(rows)) < len(rows):
            cause = f"it has two values for one row of episode {episode}."
            raise CotrainError(cause, f"Give each its own {ROW}.", file=self._file)
        return rows.astype(np.int64) if self._has_rows else slice(None)

    def _rows_at(self, positions: np.ndarray, names: list[str], kept: dict | None) -> pa.Table:
        start, stop = int(positions.min()), int(positions.max()) + 1
        if kept is None:
            return read_rows(self._file, names, start, stop).take(positions - start)
        first, table = kept.get(self.key, (0, ()))
        if not first <= start < stop <= first + len(table):  # whole row groups, as a part costs nearly as much
            first, last = self._edges[self._edges <= start][-1], self._edges[self._edges >= stop][0]
            table = read_rows(self._file, names, int(first), int(last)).combine_chunks()
            kept[self.key] = first, table
        return table.take(positions - first)

    def _positions(self, episode: int) -> np.ndarray:
        """int64: the episode's rows in the file."""
        numbers, edges, order = (self._index[name] for name in ("numbers", "edges", "order"))
        positions = np.arange(edges[numbers.searchsorted(episode)], edges[numbers.searchsorted(episode, "right")])
        return order[positions] if len(order) else positions

    @cached_property
    def _index(self) -> Arrays:
        listed = np.asarray(self._format.episodes().numbers, np.int64)
        names = self._format.episode_names(listed) if self._keys == [EPISODE_NAME] else None
        return cached("annotations", digest(self.key, listed, names), lambda: self._indexed(listed, names))

    def _indexed(self, listed: np.ndarray, names: list[str] | None) -> Arrays:
        known = dict(zip(map(str, listed), listed, strict=True)) | dict(zip(names or (), listed, strict=False))
        column = read_columns(self._file, self._keys.__contains__)[0].combine_chunks()
        encoded = column if pa.types.is_dictionary(column.type) else column.dictionary_encode()
        labels = encoded.dictionary.cast(pa.string()).to_pylist()
        unknown = [label for label in labels if label not in known] + ["null"] * bool(column.null_count)
        if unknown:
            cause = f"it has the episode(s) {listing(unknown, 5)}, which {self._format.location} lacks."
            raise CotrainError(cause, f"Its episodes: {listing(names or listed, 4)}.", file=self._file)
        episodes = np.array([known[label] for label in labels], np.int64)[encoded.indices.to_numpy()]
        numbers, counts = np.unique(episodes, return_counts=True)
        order = np.argsort(episodes, kind="stable") if (np.diff(episodes) < 0).any() else np.zeros(0, np.int64)
        return {"numbers": numbers, "edges": np.append(0, counts.cumsum()), "order": order}


def _numeric_column(parquet: pq.ParquetFile, field: pa.Field, file: File, rate: float | None) -> NumericColumn:
    dtype = pa.array([], leaf_type(field.type)).to_numpy(zero_copy_only=False).dtype.name
    for batch in parquet.iter_batches(256, columns=[field.name], use_threads=False) if is_list(field.type) else ():
        if batch[0].null_count < len(batch):
            return NumericColumn(numbers_of(batch, field.name, file).shape[1], dtype=dtype, steps_per_second=rate)
    return NumericColumn(1, shape=(), dtype=dtype, steps_per_second=rate)


class ArraySource(Source):
    """An .npy or .npz file for each episode, or one for all the segments of a video."""

    def __init__(self, given: ArrayFiles, format_: Format, retry_seconds: float) -> None:
        folder, template = split(given.files)
        while "{" in folder:
            folder, last = split(folder)
            template = f"{last}/{template}"
        self.location, self._column, storage = given.files, given.column, storage_at(folder, retry_seconds)
        # Once it is opened, a folder that is absent counts as an outage.
        self._storage = storage if isinstance(storage, Folder) and not storage.is_folder("") else storage.opened(".")
        self._is_by_episode = "{episode" in template
        self._names = _file_names(template, format_, self.location)
        pattern = "".join(
            re.escape(text) + ".+" * bool(field) for text, field, _, _ in string.Formatter().parse(template)
        )
        found = [name for name in self._storage.names() if re.fullmatch(pattern, name) and not name.startswith(".")]
        if stray := sorted(set(found).difference(self._names.values())):
            cause = f"no episode of {format_.location} goes with {listing(stray, 4)}."
            advice = f"Move them away, or mend the template. Its first would be {next(iter(self._names.values()))}."
            raise CotrainError(cause, advice, file=self.location)
        if not found:
            raise CotrainError("matches no file.", "Check the template in `annotations`.", file=self.location)
        self._found, self._stamps = set(found), Stamps.of(self._storage, found)
        self.key = digest(self.location, self._column, self._stamps.values)
        self.columns = {name: _described(values) for name, values in self._arrays(self._storage.file(found[0])).items()}

    def read(self, episode: int, names: Sequence[str], recorded: RecordedRows, kept: dict | None) -> Values:
        if self._names[episode] not in self._found:
            return self._empty(names, recorded.own)
        file = self._storage.file(self._names[episode])
        arrays = self._arrays(file)
        if not self._stamps.has_content_of(file):
            raise CotrainError("has changed since set-up.", "Start again, or resume from a checkpoint.", file=file)
        first, total = (0, recorded.own) if self._is_by_episode else (recorded.first, recorded.total)
        values = {}
        for name in names:
            column = self.columns[name]
            if name not in arrays or _width(_described(arrays[name])) != _width(column):
                raise CotrainError(
                    f"its {name!r} is absent, or unlike the first file's.", "Make them alike.", file=file
                )
            if len(arrays[name]) != total:
                cause = f"its {name!r} has {len(arrays[name])} values, and episode {episode} has {total} rows."
                raise CotrainError(cause, _NO_VALUE, file=file)
            own = arrays[name][first : first + recorded.own]
            values[name] = own.reshape(-1, column.width).astype(np.float64) if column else own.astype(object)
        return values

    def _arrays(self, file: File) -> dict[str, np.ndarray]:
        def load(content: io.RawIOBase) -> dict[str, np.ndarray]:
            loaded = np.load(io.BufferedReader(content), allow_pickle=False)
            return {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)

        arrays = file.read_with(load, ValueError, EOFError, zipfile.BadZipFile, zlib.error)
        if self._column and self._column not in arrays and len(arrays) == 1:
            arrays = dict.fromkeys([self._column], *arrays.values())
        arrays = {name: values for name, values in arrays.items() if self._column in (None, name)}
        usable = {name: one for name, one in arrays.items() if name and np.ndim(one) and one.dtype.kind in "buifU"}
        if not usable:
            cause = f"it has no array of numbers or text called {self._column or 'by any name'}."
            raise CotrainError(cause, "Say what to call it, or which to take, with `column`.", file=file)
        return usable


def _described(values: np.ndarray) -> NumericColumn | None:
    shape = values.shape[1:]
    return None if values.dtype.kind == "U" else NumericColumn(int(np.prod(shape)), None, shape, values.dtype.name)


def _width(column: NumericColumn | None) -> int | None:
    return column.width if column else None


def _file_names(template: str, format_: Format, origin: str) -> dict[int, str]:
    """By the number of every listed episode."""
    numbers = np.asarray(format_.episodes().numbers, np.int64)
    labels = format_.episode_names(numbers) or [f"episode_{number:06d}" for number in numbers]
    names, owners = {}, dict[str, str]()
    for number, label in zip(numbers.tolist(), labels, strict=True):
        recording = label.partition("#")[0] if format_.resamples else label
        path = posixpath.splitext(label.partition("#")[0])[0]
        try:
            names[number] = template.format(stem=posixpath.basename(path), path=path, episode=number)
        except (LookupError, ValueError, AttributeError):
            raise CotrainError("is no template.", "Use {stem}, {path} or {episode}.", file=origin) from None
        if owners.setdefault(names[number], recording) != recording:
            cause = f"{owners[names[number]]} and {recording} would both take {names[number]}."
            raise CotrainError(cause, "Tell them apart with {path} or {episode}.", file=origin)
    return names


class Annotations:
    """All of one dataset's. `optional` sources are those that it holds itself, and that no recipe has asked for."""

    def __init__(self, format_: Format, sources: Sequence[Source] = (), optional: Sequence[File] = ()) -> None:
        self._format, self._sources, self._optional = format_, list(sources), optional
        self._by_column: dict[str, Source] = {}

    @classmethod
    def open(cls, format_: Format, given: Sequence[str | ArrayFiles], dataset: str, retry_seconds: float) -> Self:
        def source(item: str | ArrayFiles) -> Source:
            if isinstance(item, ArrayFiles):
                return ArraySource(
                    item.with_changes(files=item.files.replace("{dataset}", dataset)), format_, retry_seconds
                )
            path = item.replace("{dataset}", dataset)
            if path.lower().endswith((".npy", ".npz", ".json", ".csv")):
                advice = "Name a parquet file, or arrays as {column: NAME, files: 'labels/{stem}.npy'}."
                raise CotrainError("is no table of annotations.", advice, file=path)
            return TableSource(named_file(table_in(path, dataset), retry_seconds), format_)

        try:
            return cls(format_, list(map(source, given)), format_.annotation_files())
        except DataFault as fault:
            raise _as_error(fault) from None

    @property
    def key(self) -> list[str]:
        return sorted({source.key for source in self._by_column.values()})

    def added_to(self, schema: Schema) -> Schema:
        taken, notes = {*schema.columns, *schema.texts}, list(schema.notes)
        for source in self._sources:
            if clashes := sorted(taken.intersection(source.columns)):
                cause = f"the dataset has the column(s) {listing(clashes)} already."
                raise CotrainError(cause, "Rename them, and name the new ones in the embodiment.", file=source.location)
            taken.update(source.columns)
            self._by_column |= dict.fromkeys(source.columns, source)
        asked = set(self._by_column)
        for file in self._optional:
            try:
                source = TableSource(file, self._format)
            except DataFault as fault:
                notes.append(f"Its scores cannot be used: {fault.cause}")
                continue
            self._by_column |= dict.fromkeys(source.columns.keys() - taken - self._by_column.keys(), source)
        added = {name: source.columns[name] for name, source in self._by_column.items()}
        unasked = added.keys() - asked
        return replace(
            schema,
            columns={**schema.columns, **{name: replace(one, is_sparse=True) for name, one in added.items() if one}},
            texts={**schema.texts, **{name: name for name, one in added.items() if not one}},
            named_only_columns=schema.named_only_columns | unasked,
            named_only_texts=schema.named_only_texts | unasked,
            notes=tuple(notes),
        )

    def others(self, names: Iterable[str]) -> list[str]:
        """Those that the format itself holds."""
        return [name for name in names if name not in self._by_column]

    def joined(
        self, tables: Iterable[tuple[int, Table | DataFault]], names: Sequence[str]
    ) -> Iterator[tuple[int, Table | DataFault]]:
        kept: dict[str, Any] = {}
        for episode, table in tables:
            if isinstance(table, Table) and table.length:
                values = self.read(episode, names, table.length, kept)
                texts = {name: column for name, column in values.items() if column.dtype == object}
                numbers = {name: column for name, column in values.items() if name not in texts}
                table = replace(table, numbers={**table.numbers, **numbers}, texts={**table.texts, **texts})
            yield episode, table

    def read(
        self, episode: int, names: Sequence[str], length: int, kept: dict | None = None
    ) -> Mapping[str, np.ndarray]:
        """Those of the columns that are annotations, with a value for each of the episode's rows."""
        by_source: dict[Source, list[str]] = {}
        for name in filter(self._by_column.__contains__, names):
            by_source.setdefault(self._by_column[name], []).append(name)
        if not by_source:
            return {}
        try:
            recorded = self._format.recorded_rows(episode, length)
            read = [source.read(episode, own, recorded, kept) for source, own in by_source.items()]
        except DataFault as fault:
            raise _as_error(fault) from None
        return {name: column[recorded.shown] for values in read for name, column in values.items()}


def table_in(path: str, dataset: str) -> str:
    """A parquet file; or in a folder, the dataset's own."""
    return path if path.lower().endswith(".parquet") else f"{path.rstrip('/')}/{dataset}.parquet"


def _as_error(fault: DataFault) -> CotrainError:
    return CotrainError(fault.cause, "Write it again, with plain arrays.").about(file=fault.file)
