"""Learn what a dataset really holds by looking at a few of its episodes."""

import re
from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cotrain import limits
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.formats.lerobot.catalogue import Catalogue
from cotrain.formats.lerobot.metadata import INFO, Feature, Info, Modality, ModalityPart
from cotrain.formats.lerobot.texts import (
    EPISODE_SOURCES,
    EPISODE_TASKS,
    PERSISTENT_COLUMN,
    SUBTASK_COLUMN,
    lists_tasks,
)
from cotrain.formats.parquet import column_of, is_numeric, is_text, numbers_of, row_batches, with_table
from cotrain.formats.schema import NamedPart, NumericColumn, Schema
from cotrain.recipe.pieces import Piece
from cotrain.spacing import evenly
from cotrain.storage.file import File, LfsPointer, Storage

_PROBES = 16
_VOTES = 3
_DEPTH_KEY = re.compile(r"depth(?!.*(rgb|colou?r))", re.IGNORECASE)  # a depth camera's colour stream is a colour camera
_INDEX_COLUMN = re.compile(rf"task_index|{SUBTASK_COLUMN}|annotation\..*")


class _Column(NamedTuple):
    kind: pa.DataType
    width: int | None  # None unless it is numeric


def probe(storage: Storage, info: Info, modality: Modality, catalogue: Catalogue) -> tuple[Schema, frozenset[str]]:
    """The schema, and the cameras whose pictures are in the tables."""
    features = info.features
    found = _probe_tables(storage, catalogue, features)
    types = {name: column.kind for name, column in found.items()}
    columns = {
        name: NumericColumn(width, features.get(name, Feature()).dimension_names(width))
        for name, (_, width) in found.items()
        if width and width <= limits.COLUMN_WIDTH
    }
    in_tables = frozenset(
        key
        for key, feature in features.items()
        if feature.dtype in ("image", "video") and key in types and _holds_pictures(types[key], feature)
    )
    cameras, unusable = _cameras(storage, info, modality, catalogue, in_tables)
    schema = Schema(
        fps=info.fps,
        robot_type=info.robot_type if isinstance(info.robot_type, str) else None,
        columns=columns,
        cameras=cameras,
        unusable_cameras=unusable,
        state_parts=_parts(modality.state, "observation.state"),
        action_parts=_parts(modality.action, "action"),
        texts=_texts(
            storage, modality, catalogue, {name: kind for name, kind in types.items() if name not in in_tables}
        ),
        parts_file="modality.json",
    )
    return schema, in_tables


def _probe_tables(storage: Storage, catalogue: Catalogue, declared: Container[str]) -> dict[str, _Column]:
    """What most of a few tables agree on, so that an odd one is a fault of its own and not of all the others."""
    faults = []
    tables: list[dict[str, _Column]] = []
    for name in dict.fromkeys(catalogue.file_name(episode) for episode in evenly(len(catalogue.ids), _PROBES)):
        try:
            tables.append(_probe_table(storage.file(name)))
        except LfsPointer:
            raise
        except DataFault as fault:
            faults.append(fault)
        if len(tables) == _VOTES or (len(tables) == 2 and tables[0] == tables[1]):
            break
    if not tables:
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
            name: _Column(kind, _width(parquet, name, file) if is_numeric(kind) else None)
            for name, kind in types.items()
        }

    return with_table(file, read)


def _width(parquet: pq.ParquetFile, name: str, file: File) -> int:
    """Of the first row that is not null."""
    for batch in row_batches(parquet, [name], 0, parquet.metadata.num_rows, 16):
        if len(filled := np.flatnonzero(column_of(batch, name, file).is_valid().to_numpy(zero_copy_only=False))):
            return int(numbers_of(batch.slice(int(filled[0]), 1), name, file).shape[1])
    return 1


def _holds_pictures(kind: pa.DataType, feature: Feature) -> bool:
    if pa.types.is_struct(kind) and "bytes" in [field.name for field in kind]:
        return True
    return feature.dtype == "image" and not is_numeric(kind)


def _cameras(
    storage: Storage, info: Info, modality: Modality, catalogue: Catalogue, in_tables: frozenset[str]
) -> tuple[dict[str, str], dict[str, str]]:
    declared = [key for key, feature in info.features.items() if feature.dtype in ("video", "image")]
    unusable = {}
    for key in declared:
        feature = info.features[key]
        if feature.is_depth or _DEPTH_KEY.search(key) or (feature.has_one_channel and feature.dtype == "image"):
            unusable[key] = "a depth map, not a colour camera"
        elif key not in in_tables and not catalogue.has_videos(key):
            unusable[key] = "neither a column of pictures nor a video file is listed for it"
        elif key not in in_tables:
            names = [catalogue.file_name(episode, key) for episode in evenly(len(catalogue.ids), _PROBES)]
            if not any(map(storage.has, names)):
                unusable[key] = f"no video at {storage.file(names[0])}"
    usable = [key for key in declared if key not in unusable]
    if not usable:
        causes = listing(f"{key} ({why})" for key, why in unusable.items())
        raise CotrainError(
            "no usable colour camera. Expected a feature of dtype video or image, with its files where "
            f"`video_path` says; declared: {causes}.",
            "Restore the files, or fix the template.",
            file=storage.file(INFO),
        )
    keys = {name: entry.original_key or f"observation.images.{name}" for name, entry in modality.video.items()}
    cameras = {name: key for name, key in keys.items() if key in usable}
    for key in usable:
        if key not in cameras.values():
            short = re.sub(r"^(observations?[./_])?((images?|videos?|rgb)[./])?", "", key) or key
            cameras[key if short in cameras else short] = key
    return cameras, unusable


def _parts(entries: Mapping[str, ModalityPart], default_column: str) -> dict[str, NamedPart]:
    return {
        name: NamedPart(
            Piece(entry.original_key or default_column, entry.start, entry.end), entry.absolute, entry.rotation_type
        )
        for name, entry in entries.items()
    }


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
    if lists_tasks(storage, catalogue.listings):
        texts[EPISODE_TASKS] = EPISODE_TASKS
    return texts | {name: name for name, (file, _) in EPISODE_SOURCES.items() if storage.has(file)}
