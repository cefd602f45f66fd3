"""Learn a dataset's cameras, columns and texts by looking at a few of its episodes."""

import math
import re
from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cotrain import limits
from cotrain.arrays import evenly
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.formats.base import NamedPart, NumericColumn, Schema
from cotrain.formats.lerobot.footage import is_picture_shape
from cotrain.formats.lerobot.locations import EpisodeLocations
from cotrain.formats.lerobot.metadata import INFO, DeclaredFeature, Info, Modality, ModalityPart, lance_refusal
from cotrain.formats.lerobot.tables import EPISODE_SOURCES, EPISODE_TASKS, PERSISTENT_COLUMN, SUBTASK_COLUMN
from cotrain.formats.names import DEPTH_KEY, named_only, why_not_colour, words_of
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
from cotrain.recipe.embodiment import Piece
from cotrain.storage.base import File, LfsPointer, Storage

_PROBES = 16
_NO_VIDEO = "no video"
# It matches whole words of a key.
_CAMERA_WORDS = re.compile(r"\b(images?|img|rgb|cam|cameras?|pixels|videos?)\b")

_VOTES = 3
_INDEX_COLUMN = re.compile(rf"task_index|{SUBTASK_COLUMN}|annotation\..*")
_ROW_NUMBERS = {"index", "frame_index", "episode_index"}
_TASK_WORDS = {"task", "tasks", "subtask", "instruction", "language", "annotation", "prompt", "description", "skill"}


class Cameras(NamedTuple):
    keys: dict[str, str]  # by short name
    unusable: dict[str, str]  # key -> why
    named_only: dict[str, str]  # key -> why
    encoded: frozenset[str]  # the keys of columns that hold encoded pictures, or their paths
    arrays: frozenset[str]  # the keys of columns that hold pixels


def find_cameras(
    storage: Storage,
    info: Info,
    modality: Modality,
    catalogue: EpisodeLocations,
    types: Mapping[str, pa.DataType],
    *,
    needs_videos: bool,
) -> Cameras:
    """`types` are those of the tables' columns."""
    features = info.features
    encoded = frozenset(key for key in info.cameras if key in types and _holds_encoded(types[key], features[key]))
    arrays = frozenset(key for key in features if key in types and _holds_arrays(key, types[key], features[key]))
    unusable = {}
    declared = [key for key in features if key in arrays or key in info.cameras]
    for key in declared:
        feature = features[key]
        if feature.is_depth or DEPTH_KEY.search(key) or (feature.has_one_channel and feature.dtype == "image"):
            unusable[key] = "a depth map, not a colour camera"
        elif key in arrays and not pa.types.is_integer(leaf_type(types[key])):
            unusable[key] = f"its arrays hold {leaf_type(types[key])}, not uint8"
        elif key not in encoded | arrays and (why := _why_no_videos(storage, catalogue, key)):
            unusable[key] = why
    if not needs_videos and unusable.keys() == set(declared):  # all were left behind, on purpose
        unusable = {key: why for key, why in unusable.items() if not why.startswith(_NO_VIDEO)}
    usable = [key for key in declared if key not in unusable]
    if not usable:
        causes = unusable or {key: f"dtype {feature.dtype!r}" for key, feature in features.items()}
        found = listing(f"{key} ({why})" for key, why in causes.items())
        raise CotrainError(
            "no usable colour camera. Expected a feature of dtype video or image, with its files where "
            f"`video_path` says, or a column of uint8 arrays; declared: {found}.",
            "Restore the files, or fix the template." if unusable else "Declare a camera under `features`.",
            file=storage.file(INFO),
        )
    doubtful = named_only({key: _why_not_colour(key, features[key]) for key in usable})
    return Cameras(_by_short_name(usable, modality), unusable, doubtful, encoded, arrays)


def _holds_encoded(kind: pa.DataType, feature: DeclaredFeature) -> bool:
    if pa.types.is_struct(kind) and "bytes" in [field.name for field in kind]:
        return True
    return feature.dtype == "image" and not is_numeric(kind)


def _holds_arrays(key: str, kind: pa.DataType, feature: DeclaredFeature) -> bool:
    is_meant = feature.dtype in ("uint8", "image") or _CAMERA_WORDS.search(" ".join(words_of(key)))
    return bool(is_meant) and feature.dtype != "video" and is_numeric(kind) and is_picture_shape(feature.sides)


def _why_no_videos(storage: Storage, catalogue: EpisodeLocations, key: str) -> str | None:
    if catalogue.videos is None:
        return "neither a column of pictures nor a video file is listed for it"
    episodes = evenly(len(catalogue.ids), _PROBES)
    names = [catalogue.file_name(episode, key) for episode in episodes if catalogue.is_located(episode, key)]
    if not (names and catalogue.has_videos(key)):
        columns = f"videos/{key}/chunk_index, file_index and from_timestamp"
        return f"{catalogue.episode_list.name} does not say where its videos are: that takes the columns {columns}"
    return None if any(map(storage.has, names)) else f"{_NO_VIDEO} at {storage.file(names[0])}"


def _why_not_colour(key: str, feature: DeclaredFeature) -> str | None:
    words = " ".join(words_of(key))
    if why := why_not_colour(key):
        return why
    if len(feature.sides) == 3 and 1 in feature.sides:
        return "it has one channel, so it is not a colour camera"
    if feature.dtype not in ("video", "image") and not _CAMERA_WORDS.search(words):
        return "an array that is not named like a camera"
    return None


def _by_short_name(usable: list[str], modality: Modality) -> dict[str, str]:
    keys = {name: entry.original_key or f"observation.images.{name}" for name, entry in modality.video.items()}
    cameras = {name: key for name, key in keys.items() if key in usable}
    for key in usable:
        if key not in cameras.values():
            short = re.sub(r"^(observations?[./_])?((images?|videos?|rgb)[./])?", "", key) or key
            cameras[key if short in cameras else short] = key
    return cameras


class _Column(NamedTuple):
    kind: pa.DataType
    shape: tuple[int, ...] | None  # of one row; None unless it is numeric

    @property
    def width(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape)


def probe(
    storage: Storage, info: Info, modality: Modality, catalogue: EpisodeLocations, *, needs_videos: bool
) -> tuple[Schema, Cameras]:
    features = info.features
    found = _probe_tables(storage, catalogue, features)
    types = {name: column.kind for name, column in found.items()}
    columns = {
        name: NumericColumn(
            width, features.get(name, DeclaredFeature()).dimension_names(width), one.shape, _dtype(one.kind)
        )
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


def _probe_tables(storage: Storage, catalogue: EpisodeLocations, declared: Container[str]) -> dict[str, _Column]:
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
    storage: Storage, modality: Modality, catalogue: EpisodeLocations, types: Mapping[str, pa.DataType]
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
