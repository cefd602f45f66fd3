"""Learn what a dataset really holds by looking at a few of its episodes."""

import math
import re
from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cotrain import limits
from cotrain.errors import CotrainError, DataFault
from cotrain.formats.lerobot.cameras import Cameras, find_cameras
from cotrain.formats.lerobot.catalogue import Catalogue
from cotrain.formats.lerobot.metadata import INFO, Feature, Info, Modality, ModalityPart, lance_refusal
from cotrain.formats.lerobot.texts import EPISODE_SOURCES, EPISODE_TASKS, PERSISTENT_COLUMN, SUBTASK_COLUMN
from cotrain.formats.parquet import (
    column_of,
    is_list,
    is_numeric,
    is_text,
    leaf_type,
    numbers_of,
    row_batches,
    with_table,
)
from cotrain.formats.schema import NamedPart, NumericColumn, Schema
from cotrain.formats.words import words_of
from cotrain.recipe.pieces import Piece
from cotrain.spacing import evenly
from cotrain.storage.file import File, LfsPointer, Storage

_PROBES = 16
_VOTES = 3
_INDEX_COLUMN = re.compile(rf"task_index|{SUBTASK_COLUMN}|annotation\..*")
_ROW_NUMBERS = {"index", "frame_index", "episode_index"}
_TASK_WORDS = {"task", "tasks", "subtask", "instruction", "language", "annotation", "prompt", "description", "skill"}


class _Column(NamedTuple):
    kind: pa.DataType
    shape: tuple[int, ...] | None  # of one row; None unless it is numeric

    @property
    def width(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape)


def probe(
    storage: Storage, info: Info, modality: Modality, catalogue: Catalogue, *, needs_videos: bool
) -> tuple[Schema, Cameras]:
    features = info.features
    found = _probe_tables(storage, catalogue, features)
    types = {name: column.kind for name, column in found.items()}
    columns = {
        name: NumericColumn(width, features.get(name, Feature()).dimension_names(width), one.shape, _dtype(one.kind))
        for name, one in found.items()
        if (width := one.width) and width <= limits.COLUMN_WIDTH
    }
    cameras = find_cameras(storage, info, modality, catalogue, types, needs_videos=needs_videos)
    texts = _texts(storage, modality, catalogue, {name: types[name] for name in types if name not in cameras.encoded})
    further = [name for name, column in found.items() if _may_number_tasks(name, column)]
    further += catalogue.episode_list.subtask_sources
    further = [name for name in further if name not in texts and name not in texts.values()]
    schema = Schema(
        fps=info.fps,
        robot_type=info.robot_type if isinstance(info.robot_type, str) else None,
        columns=columns,
        cameras=cameras.keys,
        unusable_cameras=cameras.unusable,
        state_parts=_parts(modality.state, "observation.state"),
        action_parts=_parts(modality.action, "action"),
        texts=texts | {name: name for name in further},
        parts_file="modality.json",
        named_only_cameras=cameras.named_only,
        named_only_texts=frozenset(further),
        evaluation_splits=info.evaluation_splits,
    )
    return schema, cameras


def _probe_tables(storage: Storage, catalogue: Catalogue, declared: Container[str]) -> dict[str, _Column]:
    """What most of a few tables agree on, so that an odd one is a fault of its own and not of all the others."""
    faults = []
    tables: list[dict[str, _Column]] = []
    for name, episode in {catalogue.file_name(one): one for one in evenly(len(catalogue.ids), _PROBES)}.items():
        try:
            if not catalogue.is_located(episode):
                raise catalogue.unlocated(episode)
            tables.append(_probe_table(storage.file(name)))
        except LfsPointer:
            raise
        except DataFault as fault:
            faults.append(fault)
        if len(tables) == _VOTES or (len(tables) == 2 and tables[0] == tables[1]):
            break
    if not tables:
        if any(".lance/" in name for name in storage.names()):
            raise lance_refusal(storage)
        raise CotrainError(
            f"none of the {len(faults)} table(s) tried can be read. The first: {faults[0].cause}",
            f"Restore the files; or if they are elsewhere, fix `data_path` in {INFO}.",
            file=storage.location,
        )
    columns = {}
    for name in dict.fromkeys(name for table in sorted(tables, key=len, reverse=True) for name in table):
        votes = [table[name] for table in tables if name in table]
        if 2 * len(votes) + (name in declared) > len(tables):
            widths = [vote.width for vote in votes]
            columns[name] = max(votes, key=lambda vote: (widths.count(vote.width), vote.width is not None))
    return columns


def _probe_table(file: File) -> dict[str, _Column]:
    def read(parquet: pq.ParquetFile) -> dict[str, _Column]:
        types = {field.name: field.type for field in parquet.schema_arrow}
        if len(types) < len(parquet.schema_arrow):
            raise DataFault("two columns have one name.", "Restore the file.", file=file)
        if not parquet.metadata.num_rows:
            raise DataFault("has no rows.", file=file)
        return {
            name: _Column(kind, _shape(parquet, name, file) if is_numeric(kind) else None)
            for name, kind in types.items()
        }

    return with_table(file, read)


def _shape(parquet: pq.ParquetFile, name: str, file: File) -> tuple[int, ...]:
    """Of the first row that is not null."""
    for batch in row_batches(parquet, [name], 0, parquet.metadata.num_rows, 16):
        if len(filled := np.flatnonzero(column_of(batch, name, file).is_valid().to_numpy(zero_copy_only=False))):
            row = batch.slice(int(filled[0]), 1)
            width = int(numbers_of(row, name, file).shape[1])
            cell, sides = column_of(row, name, file), []
            while is_list((cell := getattr(cell, "storage", cell)).type) and len(cell):
                sides.append(len(cell.flatten()) // len(cell))
                cell = cell.flatten()
            return tuple(sides) if math.prod(sides) == width else (width,)
    return (1,)


def _dtype(kind: pa.DataType) -> str:
    return str(pa.array([], leaf_type(kind)).to_numpy(zero_copy_only=False).dtype)


def _parts(entries: Mapping[str, ModalityPart], default_column: str) -> dict[str, NamedPart]:
    return {
        name: NamedPart(
            Piece(entry.original_key or default_column, entry.start, entry.end), entry.absolute, entry.rotation_type
        )
        for name, entry in entries.items()
    }


def _may_number_tasks(name: str, column: _Column) -> bool:
    """Such as `coarse_task_index`, or `quality_index`, which some writers also look up in the list of tasks."""
    if column.width != 1 or name in _ROW_NUMBERS:
        return False
    words = set(words_of(name))
    is_whole = pa.types.is_integer(leaf_type(column.kind)) or "id" in words
    return bool(words & {"index", "idx"} or (is_whole and words & _TASK_WORDS))


def _texts(
    storage: Storage, modality: Modality, catalogue: Catalogue, types: Mapping[str, pa.DataType]
) -> dict[str, str]:
    texts = {}
    for name, entry in modality.annotation.items():
        if (column := entry.original_key or f"annotation.{name}") in types:
            texts[name] = column
    for column, kind in types.items():
        if is_text(kind) or (is_numeric(kind) and _INDEX_COLUMN.fullmatch(column)) or column == PERSISTENT_COLUMN:
            texts.setdefault(column.removeprefix("annotation."), column)
    if "tasks" in catalogue.episode_list.examples:
        texts[EPISODE_TASKS] = EPISODE_TASKS
    return texts | {name: name for name, (file, _) in EPISODE_SOURCES.items() if storage.has(file)}
