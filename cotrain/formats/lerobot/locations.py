"""The files that hold each episode's table and videos, and its place in those that it shares."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice, takewhile
from typing import Self

import numpy as np

from cotrain import limits
from cotrain.cache import cached, digest
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.formats.lerobot.episode_list import EpisodeList, Pointers
from cotrain.formats.lerobot.metadata import INFO, Info, PathTemplate
from cotrain.formats.parquet import numbers_of, read_columns
from cotrain.parallel import map_ahead
from cotrain.storage.base import File, Storage
from cotrain.storage.text_files import read_json_lines, whole_number
from cotrain.video.align import Segment

STEP_FILTER = "meta/step_filter.jsonl"

_MOST_PROBES = 256  # for unlisted tables, in the gaps of the numbering and again after its end
_TABLES_AHEAD = 2
_UNNUMBERED = -1  # stands for the episodes of a table that has no `episode_index`

Contents = dict[str, dict[int, int]]  # table -> episode number -> rows; a table that cannot be read is absent


def segment_of(fields: np.ndarray) -> Segment:
    """From one row of `segment_fields`."""
    start, stop, stop_is_last_frame, following, first, file_stop, rows_before, file_rows = fields.tolist()
    return Segment(start, stop, bool(stop_is_last_frame), following, first, file_stop, int(rows_before), int(file_rows))


def equal_rows(pairs: np.ndarray) -> list[np.ndarray]:
    """The indices of equal rows of [N, 2]."""
    order = np.lexsort(pairs.T[::-1])
    return np.split(order, np.flatnonzero(np.diff(pairs[order], axis=0).any(axis=1)) + 1) if len(order) else []


def segment_fields(
    files: np.ndarray, starts: np.ndarray, stops: np.ndarray, lengths: np.ndarray, fps: float
) -> np.ndarray:
    """float64 [E, fields of `Segment`]. `files` is [E, 2], and the times are seconds."""
    starts, stops = (np.where(np.abs(times) < 1e9, times, np.nan) for times in (starts, stops))
    stop_is_last_frame = (np.abs((stops - starts) * fps - (lengths - 1)) < 0.5).mean() > 0.5
    following, first, file_stop, rows_before, file_rows = np.zeros((5, len(starts)))
    for members in equal_rows(files):
        distinct = np.append(np.unique(np.nan_to_num(starts[members], nan=np.inf, posinf=np.inf)), np.inf)
        later = np.searchsorted(distinct, starts[members], side="right")
        following[members], first[members] = distinct[np.minimum(later, len(distinct) - 1)], distinct[0]
        filled = members[lengths[members] > 0]
        filled = filled[np.argsort(starts[filled])]
        rows = lengths[filled].astype(np.float64)
        rows_before[filled], file_rows[members] = np.cumsum(rows) - rows, rows.sum()
        file_stop[members] = _file_stop(starts[filled], stops[filled], rows, fps, stop_is_last_frame=stop_is_last_frame)
        if (files[members.max() + 1 : members.max() + 2] < 0).any():  # the next episode has no file, and may be here
            file_stop[members] = np.nan
        # Two episodes cannot start on one frame; taking either at its word would show the wrong pictures.
        _, inverse, counts = np.unique(starts[filled], return_inverse=True, return_counts=True)
        starts[filled[counts[inverse] > 1]] = np.nan
    conventions = np.full(len(starts), stop_is_last_frame)
    return np.stack([starts, stops, conventions, following, first, file_stop, rows_before, file_rows], axis=1)


def _file_stop(
    starts: np.ndarray, stops: np.ndarray, lengths: np.ndarray, fps: float, *, stop_is_last_frame: bool
) -> float:
    """Where one file should end, from its episodes in order. NaN if that is unknown, or no episode follows another."""
    if len(starts) < 2 or np.isnan(starts).any():
        return np.nan
    if not stops[-1] > starts[-1]:
        return float(starts[-1] + lengths[-1] / fps)
    # Episodes that are each a frame short also look as if they stopped on their last frame, but they abut.
    return float(stops[-1] + (stop_is_last_frame and (starts[-1] - stops[-2]) * fps > 0.5) / fps)


@dataclass(frozen=True)
class EpisodeLocations:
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


def read_catalogue(storage: Storage, info: Info) -> EpisodeLocations:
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
    return EpisodeLocations(ids, lengths, rows, files, times, info.chunks_size, tables, videos, episode_list)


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


def reconciled(
    storage: Storage, info: Info, catalogue: EpisodeLocations, in_use: np.ndarray
) -> tuple[EpisodeLocations, list[str]]:
    """The catalogue, pointing at where the rows of the episodes `in_use` (bool [E]) really are; and notes."""
    notes = [
        f"Part of the episode list cannot be read, so the episodes that it lists are left out: {cause} "
        "Restore the file to use them."
        for cause in catalogue.episode_list.damaged.values()
    ]
    if catalogue.shares_tables:
        catalogue, moved, unlisted = _with_rows_found(storage, catalogue, in_use)
        if moved:
            notes.append(
                f"{catalogue.episode_list.name} does not name the table that holds episode(s) {listing(moved, 8)}; "
                "their rows are read from where they are."
            )
    else:
        unlisted = _unlisted_own_tables(storage, catalogue)
    if unlisted := sorted(set(unlisted) - set(info.discarded_episode_indices)):
        notes.append(
            f"Episode(s) {listing(unlisted, 8)} have rows, but are not in {catalogue.episode_list.name}, so they are "
            "left out. List them there to use them."
        )
    return catalogue, [*notes, *_totals_notes(info, catalogue)]


def _with_rows_found(
    storage: Storage, catalogue: EpisodeLocations, in_use: np.ndarray
) -> tuple[EpisodeLocations, list[int], list[int]]:
    """Also the numbers of the episodes that were found elsewhere, and of those that are not listed."""
    present = catalogue.tables.shared_files(storage)
    groups = list(catalogue.by_table(np.flatnonzero(in_use)))
    # A table that only serves episodes out of use is not read, and so not downloaded, unless rows are being sought.
    spared = {name for name, _ in catalogue.by_table(np.flatnonzero(~in_use))} - {name for name, _ in groups}
    contents = _contents(storage, [name for name in present if name not in spared])
    lost = [
        episode
        for name, episodes in groups
        for episode in episodes
        if catalogue.declared_lengths[episode]
        and contents.get(name, {}).keys().isdisjoint((int(catalogue.ids[episode]), _UNNUMBERED))
    ]
    if lost:
        contents |= _contents(storage, [name for name in present if name in spared])
    sought = set(catalogue.ids[lost].tolist())
    holders = defaultdict(list)
    for name, held in contents.items():
        for number in sought.intersection(held):
            holders[number].append(name)
    pairs, moved = catalogue.files[None].copy(), []
    for episode in lost:
        number, length = int(catalogue.ids[episode]), catalogue.declared_lengths[episode]
        # The length tells the episode from what an earlier recording left under the same number. 1 is for unknown.
        fitting = [name for name in holders.get(number, ()) if length in (1, contents[name][number])]
        if len(fitting) == 1:
            pairs[episode] = present[fitting[0]]
            moved.append(number)
    unlisted = set().union(*contents.values()) - {_UNNUMBERED, *catalogue.ids.tolist()}
    return replace(catalogue, files={**catalogue.files, None: pairs}), sorted(moved), list(unlisted)


def _contents(storage: Storage, names: Sequence[str]) -> Contents:
    storage.fetch(names)
    files = [storage.file(name) for name in names]

    def read(tables: Iterable[int]) -> np.ndarray:
        """int64 [N, 3]: table, episode number and rows."""
        pieces = map_ahead(lambda table: np.insert(_episodes_in(files[table]), 0, table, axis=1), tables, _TABLES_AHEAD)
        return np.concatenate([np.empty((0, 3), np.int64), *pieces])

    key = digest(storage.location, names, [file.info() for file in files])
    stored = cached("contents", key, lambda: {"rows": read(range(len(files)))})["rows"]
    unread = np.setdiff1d(range(len(files)), stored[:, 0]).astype(np.int64).tolist()  # a failure is never remembered
    contents: Contents = defaultdict(dict)
    for table, number, rows in np.concatenate([stored, read(unread)]).tolist():
        contents[names[table]][number] = rows
    return dict(contents)


def _episodes_in(file: File) -> np.ndarray:
    """int64 [N, 2]: episode number and rows. A table that cannot be read has none, and is reported when indexed."""
    try:
        table = read_columns(file, "episode_index".__eq__)
        if not table.num_columns:
            return np.array([[_UNNUMBERED, 0]])
        owners = numbers_of(table, "episode_index", file, 1)[:, 0]
    except DataFault:
        owners = np.empty(0)
    return np.stack(np.unique(owners[(owners >= 0) & (owners < 2**53)], return_counts=True), axis=1).astype(np.int64)


def _unlisted_own_tables(storage: Storage, catalogue: EpisodeLocations) -> list[int]:
    """Where each episode has a table. A few names are tried, which costs less than listing a million."""
    template, ids = catalogue.tables, catalogue.ids
    if not (template.per_episode or template.per_file):
        return []

    def exists(number: int) -> bool:
        return storage.has(template.name(episode=number, chunk=number // catalogue.chunk_size, file=number))

    gaps = np.setdiff1d(np.arange(min(ids[-1], len(ids) + _MOST_PROBES)), ids)[:_MOST_PROBES].tolist()
    return [*filter(exists, gaps), *islice(takewhile(exists, count(int(ids[-1]) + 1)), _MOST_PROBES)]


def _totals_notes(info: Info, catalogue: EpisodeLocations) -> Iterator[str]:
    name, lengths = catalogue.episode_list.name, catalogue.declared_lengths
    if isinstance(info.total_episodes, int | float) and info.total_episodes != len(lengths):
        yield f"{INFO} has total_episodes {info.total_episodes}, but {name} lists {len(lengths)}; the list is used."
    # Empty episodes have their own note, and a length of 1 may be an unknown one.
    elif isinstance(info.total_frames, int | float) and lengths.min() > 1 and info.total_frames != lengths.sum():
        yield f"{INFO} has total_frames {info.total_frames}, but {name} adds up to {lengths.sum()}; the rows are used."
