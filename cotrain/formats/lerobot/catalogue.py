"""The list of episodes, and the file that holds each one's table and videos."""

import re
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from cotrain import limits
from cotrain.errors import CotrainError
from cotrain.formats.lerobot.metadata import INFO, Info
from cotrain.formats.lerobot.segments import equal_rows, segment_fields, segment_of
from cotrain.formats.lerobot.templates import PathTemplate
from cotrain.formats.parquet import numbers_of, read_columns
from cotrain.media.timeline import Segment
from cotrain.storage.file import Storage
from cotrain.storage.json_files import check_size, read_json_lines, whole_number

EPISODES = "meta/episodes.jsonl"
STEP_FILTER = "meta/step_filter.jsonl"
_FIELDS = re.compile(r"episode_index|length|dataset_from_index|(data|videos/.+)/(chunk_index|file_index|\w+_timestamp)")


@dataclass(frozen=True)
class Catalogue:
    """Arrays with one entry for each of E episodes, in the order of their numbers."""

    ids: np.ndarray  # int64 [E]
    declared_lengths: np.ndarray  # int64 [E]
    declared_rows: np.ndarray  # int64 [E]: where v3.0 says each starts in its table's file
    files: Mapping[str | None, np.ndarray]  # by camera, None for tables: int64 [E, 2], chunk and file. Empty in v2.
    times: Mapping[str, np.ndarray]  # by camera: float64 [E, fields], from `segment_fields`
    chunk_size: int
    tables: PathTemplate
    videos: PathTemplate | None
    listings: tuple[str, ...]  # the tables that list the episodes; none where a .jsonl file does

    def only(self, keep: np.ndarray) -> Self:
        """The episodes where the mask is true."""
        return replace(
            self,
            ids=self.ids[keep],
            declared_lengths=self.declared_lengths[keep],
            declared_rows=self.declared_rows[keep],
            files={camera: pairs[keep] for camera, pairs in self.files.items()},
            times={camera: times[keep] for camera, times in self.times.items()},
        )

    @property
    def shares_tables(self) -> bool:
        return bool(self.files) and not self.tables.per_episode

    def has_videos(self, camera: str) -> bool:
        return self.videos is not None and (not self.files or camera in self.files or self.videos.per_episode)

    def file_name(self, episode: int, camera: str | None = None) -> str:
        template = self.tables if camera is None else self.videos
        assert template is not None
        number = int(self.ids[episode])
        own_file = (number // self.chunk_size, number)
        chunk, file = self.files[camera][episode].tolist() if camera in self.files else own_file
        return template.name(episode=number, chunk=chunk, file=file, camera=camera or "")

    def segment(self, episode: int, camera: str) -> Segment | None:
        if camera not in self.times or (self.videos and self.videos.per_episode):
            return None
        return segment_of(self.times[camera][episode])

    def by_table(self, episodes: np.ndarray) -> Iterator[tuple[str, list[int]]]:
        """Each table's name, with those of the episodes that it holds."""
        if not self.shares_tables:
            return ((self.file_name(episode), [episode]) for episode in map(int, episodes))
        groups = (episodes[members].tolist() for members in equal_rows(self.files[None][episodes]))
        return ((self.file_name(group[0]), group) for group in groups)


def read_catalogue(storage: Storage, info: Info) -> Catalogue:
    origin = f"{storage.file(INFO)}:"
    cameras = [key for key, feature in info.features.items() if feature.dtype in ("video", "image")]
    tables = PathTemplate.parse(info.data_path, f"{origin} data_path", [])
    videos = PathTemplate.parse(info.video_path, f"{origin} video_path", cameras) if info.video_path else None
    listings = _episode_tables(storage) if info.shares_files else []
    if listings:
        fields = _read_episode_tables(storage, listings)
    elif storage.has(EPISODES) and (tables.per_episode or not info.shares_files):
        fields = _read_episode_lines(storage)
    else:
        missing = "meta/episodes/chunk-000/file-000.parquet" if info.shares_files else EPISODES
        raise CotrainError("the list of episodes is missing.", "Restore the file.", file=storage.file(missing))
    if not len(fields["episode_index"]):
        raise CotrainError("lists no episodes.", "Restore the file.", file=storage.file((listings or [EPISODES])[0]))

    # An episode that was recorded again is listed twice, and the later line holds.
    _, from_the_end = np.unique(fields["episode_index"][::-1], return_index=True)
    fields = {name: values[::-1][from_the_end] for name, values in fields.items()}
    ids, lengths = fields["episode_index"], np.minimum(fields["length"], limits.EPISODE_ROWS)
    files: dict[str | None, np.ndarray] = {}
    times: dict[str, np.ndarray] = {}
    for camera, prefix in [(None, "data"), *((camera, f"videos/{camera}") for camera in cameras)]:
        if f"{prefix}/chunk_index" in fields and f"{prefix}/file_index" in fields:
            if camera is None or f"{prefix}/from_timestamp" in fields:
                files[camera] = np.stack([fields[f"{prefix}/chunk_index"], fields[f"{prefix}/file_index"]], axis=1)
            if camera is not None and camera in files:
                stops = fields.get(f"{prefix}/to_timestamp", np.full(len(ids), np.nan))
                times[camera] = segment_fields(
                    files[camera], fields[f"{prefix}/from_timestamp"], stops, lengths, info.fps
                )
    rows = fields.get("dataset_from_index", np.cumsum(lengths) - lengths).copy()
    for members in equal_rows(files[None]) if None in files else []:
        rows[members] -= rows[members].min()
    if listings and None not in files and not tables.per_episode:
        raise CotrainError(
            "lacks data/chunk_index or data/file_index.", "Restore the file.", file=storage.file(listings[0])
        )
    own_files = np.stack([ids // info.chunks_size, ids], axis=1)
    tables.check_tells_apart(files.get(None, own_files))
    for camera in cameras:
        if videos and info.features[camera].dtype == "video" and (camera in files or not files):
            videos.check_tells_apart(files.get(camera, own_files))
    return Catalogue(ids, lengths, rows, files, times, info.chunks_size, tables, videos, tuple(listings))


def read_barred_starts(storage: Storage) -> dict[int, np.ndarray]:
    """By episode number, the rows at which no window may start."""
    barred: dict[int, list[int]] = {}
    file = storage.file(STEP_FILTER)
    for line, record in read_json_lines(file) if storage.has(STEP_FILTER) else ():
        number, steps = whole_number(record, "episode_index", file, line), record.get("step_indices")
        if not isinstance(steps, list):
            raise CotrainError("'step_indices' must be a list of row numbers.", "Fix the line.", file=file, line=line)
        rows = [whole_number({"step_indices": step}, "step_indices", file, line) for step in steps]
        barred.setdefault(number, []).extend(rows)
    return {number: np.array(rows, np.int64) for number, rows in barred.items() if rows}


def _read_episode_lines(storage: Storage) -> dict[str, np.ndarray]:
    file = storage.file(EPISODES)
    ids, lengths = array("q"), array("q")
    for line, record in read_json_lines(file):
        ids.append(whole_number(record, "episode_index", file, line))
        lengths.append(1 if record.get("length") is None else whole_number(record, "length", file, line))
    return {"episode_index": np.array(ids, np.int64), "length": np.array(lengths, np.int64)}


def _episode_tables(storage: Storage) -> list[str]:
    pattern = r"meta/episodes/(chunk-\d+/)?(file|episodes?)[-_]\d+\.parquet"
    return [name for name in storage.names("meta/episodes") if re.fullmatch(pattern, name)]


def _read_episode_tables(storage: Storage, names: list[str]) -> dict[str, np.ndarray]:
    storage.fetch(names)
    pieces: list[dict[str, np.ndarray]] = []
    for file in (storage.file(name) for name in names):
        check_size(file, limits.LISTING_BYTES)
        table = read_columns(file, lambda name: bool(_FIELDS.fullmatch(name)))
        fields = {name: numbers_of(table, name, file, 1)[:, 0] for name in table.column_names}
        ids = fields.get("episode_index")
        if ids is None or not ((ids >= 0) & (ids < 2**53) & (ids == np.floor(ids))).all():
            raise CotrainError("`episode_index` must hold whole numbers, 0 or more.", "Restore the file.", file=file)
        pieces.append({"length": np.ones(len(ids)), **fields})
    merged = {}
    for name in dict.fromkeys(name for piece in pieces for name in piece):
        values = np.concatenate([piece.get(name, np.full(len(piece["length"]), np.nan)) for piece in pieces])
        # A missing file number becomes one that no file has, which makes a fault of that episode alone.
        whole = np.clip(np.nan_to_num(values, nan=-1), 0 if name == "length" else -1, 2**53).astype(np.int64)
        merged[name] = values if name.endswith("timestamp") else whole
    return merged
