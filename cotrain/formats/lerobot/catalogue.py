"""The list of episodes, and the file that holds each one's table and videos."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from cotrain import limits
from cotrain.errors import CotrainError, DataFault
from cotrain.formats.lerobot.episode_list import EpisodeList, Pointers
from cotrain.formats.lerobot.metadata import INFO, Info
from cotrain.formats.lerobot.segments import equal_rows, segment_fields, segment_of
from cotrain.formats.lerobot.templates import PathTemplate
from cotrain.media.timeline import Segment
from cotrain.storage.file import Storage
from cotrain.storage.json_files import read_json_lines, whole_number

STEP_FILTER = "meta/step_filter.jsonl"


@dataclass(frozen=True)
class Catalogue:
    """Arrays with one entry for each of E episodes, in the order of their numbers."""

    ids: np.ndarray  # int64 [E]
    declared_lengths: np.ndarray  # int64 [E]
    declared_rows: np.ndarray  # int64 [E]: where v3.0 says each starts in its table's file
    files: Mapping[str | None, np.ndarray]  # by camera, None for tables: int64 [E, 2], chunk and file; -1 for null
    times: Mapping[str, np.ndarray]  # by camera: float64 [E, fields], from `segment_fields`
    chunk_size: int
    tables: PathTemplate
    videos: PathTemplate | None
    episode_list: EpisodeList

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
        return None in self.files and not self.tables.per_episode

    def has_videos(self, camera: str) -> bool:
        return self.videos is not None and (not self.files or camera in self.files or self.videos.per_episode)

    def is_located(self, episode: int, camera: str | None = None) -> bool:
        """Whether the episode list says which file holds the episode's rows, or this camera's frames."""
        return camera not in self.files or bool(self.files[camera][episode].min() >= 0)

    def unlocated(self, episode: int, camera: str | None = None) -> DataFault:
        columns = "data" if camera is None else f"videos/{camera}"
        return DataFault(
            f"{columns}/chunk_index or file_index is null or absent for episode {self.ids[episode]}"
            f"{', and no table holds its rows' if camera is None else ', so its video cannot be found'}.",
            "Fill them in, or leave the episode out with `exclude_episodes`.",
            file=self.episode_list.storage.file(self.episode_list.name),
        )

    def file_name(self, episode: int, camera: str | None = None) -> str:
        """The episode list's own, for an episode that it does not locate."""
        if not self.is_located(episode, camera):
            return self.episode_list.name
        template = self.tables if camera is None else self.videos
        assert template is not None
        number = int(self.ids[episode])
        own_file = (number // self.chunk_size, number)
        chunk, file = self.files[camera][episode].tolist() if camera in self.files else own_file
        return template.name(episode=number, chunk=chunk, file=file, camera=camera or "")

    def segment(self, episode: int, camera: str) -> Segment | None:
        if camera not in self.times or (self.videos and self.videos.per_episode):
            return None
        segment = segment_of(self.times[camera][episode])
        # The episodes that a damaged list has lost may follow in the file.
        return replace(segment, file_stop_s=np.nan) if self.episode_list.damaged else segment

    def by_table(self, episodes: np.ndarray) -> Iterator[tuple[str, list[int]]]:
        """Each table's name, with those of the episodes that it holds."""
        if not self.shares_tables:
            return ((self.file_name(episode), [episode]) for episode in map(int, episodes))
        groups = (episodes[members].tolist() for members in equal_rows(self.files[None][episodes]))
        return ((self.file_name(group[0]), group) for group in groups)


def read_catalogue(storage: Storage, info: Info) -> Catalogue:
    origin = f"{storage.file(INFO)}:"
    tables = PathTemplate.parse(info.data_path, f"{origin} data_path", [])
    videos = PathTemplate.parse(info.video_path, f"{origin} video_path", info.cameras) if info.video_path else None
    episode_list, pointers = EpisodeList.read(storage, info, may_be_lines=tables.per_episode or not info.shares_files)
    if not len(pointers["episode_index"]):
        raise CotrainError("lists no episodes.", "Restore the file.", file=storage.file(episode_list.name))

    # An episode that was recorded again is listed twice, and the later line holds.
    _, from_the_end = np.unique(pointers["episode_index"][::-1], return_index=True)
    pointers = {name: values[::-1][from_the_end] for name, values in pointers.items()}
    ids, lengths = pointers["episode_index"].astype(np.int64), _lengths(pointers)
    own_files = np.stack([ids // info.chunks_size, ids], axis=1)
    files: dict[str | None, np.ndarray] = {}
    times: dict[str, np.ndarray] = {}
    if episode_list.tables:
        files[None] = _files(pointers, "data", tables, own_files)
    for camera in info.cameras if episode_list.tables and videos else ():
        assert videos is not None
        pairs = _files(pointers, prefix := f"videos/{camera}", videos, own_files)
        starts = _column(pointers, f"{prefix}/from_timestamp")
        if np.isnan(starts).all() and len(np.unique(pairs, axis=0)) == len(ids):  # a file each, so it goes unsaid
            starts = np.zeros(len(ids))
        if (pairs >= 0).all(axis=1).any() and not np.isnan(starts).all():
            files[camera] = pairs
            stops = _column(pointers, f"{prefix}/to_timestamp")
            times[camera] = segment_fields(pairs, starts, stops, lengths, info.fps)
    rows = _whole(pointers.get("dataset_from_index", np.cumsum(lengths) - lengths))
    for members in equal_rows(files[None]) if None in files else []:
        rows[members] -= rows[members].min()
    tables.check_tells_apart(files.get(None, own_files))
    for camera in info.cameras:
        if videos and info.features[camera].dtype == "video" and (camera in files or not files):
            videos.check_tells_apart(files.get(camera, own_files))
    return Catalogue(ids, lengths, rows, files, times, info.chunks_size, tables, videos, episode_list)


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


def _column(pointers: Pointers, name: str) -> np.ndarray:
    return pointers.get(name, np.full(len(pointers["episode_index"]), np.nan))


def _whole(values: np.ndarray) -> np.ndarray:
    """int64, with -1 for null."""
    return np.clip(np.nan_to_num(values, nan=-1), -1, 2**53).astype(np.int64)


def _lengths(pointers: Pointers) -> np.ndarray:
    """int64 [E], with 1 where nothing says."""
    lengths = _column(pointers, "length")
    with np.errstate(invalid="ignore"):
        spanned = _column(pointers, "dataset_to_index") - _column(pointers, "dataset_from_index")
    return _whole(np.nan_to_num(np.where(np.isnan(lengths), spanned, lengths), nan=1)).clip(0, limits.EPISODE_ROWS)


def _files(pointers: Pointers, prefix: str, template: PathTemplate, own_files: np.ndarray) -> np.ndarray:
    """int64 [E, 2]: chunk and file, with -1 for null."""
    pairs = np.stack([_whole(_column(pointers, f"{prefix}/{field}_index")) for field in ("chunk", "file")], axis=1)
    if template.per_episode:
        return np.where(pairs < 0, own_files, pairs)
    if f"{prefix}/chunk_index" not in pointers:  # a writer with one chunk may not mention it
        pairs[:, 0] = 0
    return pairs
