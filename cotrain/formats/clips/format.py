"""Video with captions behind the format protocol. Each clip is an episode with one camera and no numbers."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath

import numpy as np

from cotrain import limits
from cotrain.cache import digest
from cotrain.cached_property import cached_property
from cotrain.errors import DataFault, listing
from cotrain.formats.base import Format, Listing, RecordedRows, Schema, Settings, Table, recording_key
from cotrain.formats.clips.discovery import Clips, are_clips
from cotrain.formats.clips.durations import measure
from cotrain.formats.clips.files import COMPRESSED_TARS
from cotrain.formats.clips.list_parsing import TABLE_SUFFIXES
from cotrain.formats.clips.table import ClipOptions
from cotrain.formats.walk import first_names
from cotrain.parallel import map_ahead
from cotrain.storage.base import RESTORE, Storage
from cotrain.video.decode import TIE_S, VideoRange
from cotrain.video.frame_index import probe_video

_CAMERA = "video"
_SAME_RATE = 0.002  # 29.97 is 30
_MOST_ROWS_A_FRAME = 1000
_CAPTIONS_AT_ONCE = 16
_MODALITY = r"(depths?|seg|segmentations?|masks?|(surface_)?normals?|(optical_)?flow|disparity)(_?(maps?|videos?))?"
# A folder or a file of just that name, or a suffix on a name of one word.
_CONTROL = re.compile(rf"(^|/){_MODALITY}(/|\.\w+$)|(^|/)([^\W_]+|[^/]*\d)[_.-]{_MODALITY}\.\w+$", re.IGNORECASE)


class Videos(Format):
    suffixes = (*TABLE_SUFFIXES, ".txt", ".tar", *COMPRESSED_TARS)
    options_type = ClipOptions
    resamples = True

    def __init__(self, storage: Storage, settings: Settings) -> None:
        super().__init__(storage, settings)
        self._clips = Clips(storage, settings.file, settings.options)

    @classmethod
    def recognises(cls, storage: Storage) -> bool:
        names = first_names(storage)
        return are_clips(names) or any(name.lower().endswith((".tar", *COMPRESSED_TARS)) for name in names)

    @classmethod
    def sought(cls) -> str:
        return "tars, nor videos alone or with their captions"

    def episodes(self) -> Listing:
        return Listing(np.arange(len(self._clips.catalogue.videos)), discarded=list(self._control_videos))

    def schema(self, episodes: np.ndarray) -> Schema:
        clips, self._numbers = self._clips, episodes
        self._measures = measure(clips.files, clips.catalogue, clips.key, episodes)
        rates = np.sort(self._measures.rates[np.isfinite(self._measures.rates)])
        usual = float(f"{rates[len(rates) // 2]:.5g}") if len(rates) else None
        rates_differ = bool(usual and (np.abs(rates / usual - 1) > _SAME_RATE).any())
        if len(self._measures.faults) == len(episodes):
            usual = 1.0  # what is wrong with the videos is then reported, not that they have no rate
        wanted = self.settings.rate
        self._fps = self.frame_rate(wanted if wanted and (rates_differ or not usual) else usual)
        self._is_by_time = bool(wanted or self.settings.fps or rates_differ)
        self._texts = ["caption", *(f"caption_{at}" for at in range(2, clips.wordings + 1))][: clips.wordings]
        self._key = digest(self._measures.key, clips.sidecars_key(episodes.tolist()))

        notes = [*clips.catalogue.notes, *self._notes(episodes.tolist())]
        if control := self._control_videos:
            notes.append(f"Masks, depth and the like of other videos are left out: {listing(control.values(), 3)}.")
        schema = Schema.of(fps=self._fps, cameras=[_CAMERA], texts=self._texts)
        return replace(schema, notes=tuple(notes))

    def table(self, episode: int, columns: Sequence[str], texts: Sequence[str]) -> Table:
        length = self._length(episode)
        captions = dict(zip(self._texts, self._clips.captions(episode), strict=False)) if texts else {}
        return Table(
            length, texts={name: np.broadcast_to(np.array(captions.get(name), object), length) for name in texts}
        )

    def tables(
        self, episodes: np.ndarray, columns: Sequence[str], texts: Sequence[str]
    ) -> Iterator[tuple[int, Table | DataFault]]:
        in_turn = super().tables
        if not (self._clips.files.is_remote and self._clips.catalogue.sidecars):
            return in_turn(episodes, columns, texts)
        return map_ahead(lambda one: next(in_turn(one, columns, texts)), episodes[:, None], _CAPTIONS_AT_ONCE)

    def footage(self, episode: int, camera: str) -> VideoRange:
        at, measures = self._position(episode), self._measures
        file = self._clips.files.file(self._clips.catalogue.videos[episode])
        return VideoRange(file, int(measures.firsts[at]), int(measures.stops[at]), self._row_s(at))

    def files(self, episodes: np.ndarray) -> Iterable[str]:
        return []  # `content_key` covers them, without a second look at each

    def content_key(self) -> str:
        return self._key

    def table_file(self, episode: int) -> str:
        return str(self._clips.files.file(self._clips.catalogue.videos[episode]))

    def extents(self, episodes: np.ndarray) -> np.ndarray:
        videos = [self._clips.catalogue.videos[episode] for episode in episodes.tolist()]
        keys = {video: recording_key(posixpath.join(self.storage.location, video)) for video in set(videos)}
        at = self._numbers.searchsorted(episodes)
        return np.stack([[keys[video] for video in videos], self._measures.firsts[at], self._measures.stops[at]], 1)

    def recorded_rows(self, episode: int, length: int) -> RecordedRows:
        clip, is_segment = self.footage(episode, _CAMERA), "#" in self._clips.catalogue.name(episode)
        count, rows = clip.stop - clip.first, np.arange(length)
        if clip.row_s is None and not is_segment:
            return RecordedRows(rows, count, 0, count)
        timeline, _ = clip.file.reading(partial(probe_video, clip.file))
        whole = (clip.first, len(timeline)) if is_segment else (0, count)
        return RecordedRows(clip.frames_at(rows, timeline), count, *whole)

    def episode_names(self, episodes: np.ndarray) -> list[str]:
        return list(map(self._clips.catalogue.name, episodes.tolist()))

    def episode_field_names(self) -> list[str]:
        return self._clips.field_names()

    def episode_fields(self, names: Sequence[str]) -> dict[str, list]:
        return {name: self._clips.field(name) for name in names}

    def _position(self, episode: int) -> int:
        at = int(self._numbers.searchsorted(episode))
        if fault := self._measures.faults.get(at):
            raise DataFault().about(**fault)
        return at

    def _row_s(self, at: int) -> float | None:
        """None where the rows are the frames. A video at nearly the dataset's rate keeps its own, and drops none."""
        own = float(self._measures.rates[at])
        return (1 / own if abs(own / self._fps - 1) <= _SAME_RATE else 1 / self._fps) if self._is_by_time else None

    def _length(self, episode: int) -> int:
        at, measures = self._position(episode), self._measures
        frames = int(measures.stops[at] - measures.firsts[at])
        if (row_s := self._row_s(at)) is None or frames < 2:
            return max(frames, 0)
        length = int((measures.spans_s[at] + 0.5 / measures.rates[at] - TIE_S) / row_s) + 1
        if length > min(_MOST_ROWS_A_FRAME * frames, limits.EPISODE_ROWS):
            cause = f"its {frames} frames last {measures.spans_s[at]:.6g} s, which would be {length:,} rows."
            raise DataFault(cause, RESTORE, file=self.table_file(episode))
        return length

    def _notes(self, episodes: list[int]) -> Iterator[str]:
        catalogue, faults = self._clips.catalogue, self._measures.faults
        if faults:
            first = faults[min(faults)]
            yield (
                f"{len(faults):,} of {len(episodes):,} clips cannot be read, and give no samples. "
                f"The first: {first['cause']} {first['advice']}"
            )
        if not self._texts:
            if self.settings.options.text_column is not False:
                yield "No captions were found. Set one of the options `list`, `text_column` and `caption_from`."
        elif bare := [at for at in episodes if not (catalogue.sidecars or catalogue.captions)[at]]:
            yield f"Episode(s) {listing(bare, 8)} have no caption, such as {catalogue.videos[bare[0]]}."

    @cached_property
    def _control_videos(self) -> dict[int, str]:
        """By clip: those such as depth/a.mp4 or a_mask.mp4, beside a colour video. A list names only what is meant."""
        catalogue = self._clips.catalogue
        videos = [] if catalogue.lists else catalogue.videos
        doubtful = {clip: video for clip, video in enumerate(videos) if _CONTROL.search(video)}
        if all("/normal/" in f"/{video.lower()}" for video in doubtful.values()):  # as opposed to anomalous, say
            return {}
        colour = [PurePosixPath(video) for clip, video in enumerate(videos) if clip not in doubtful]
        names, stems = {path.name for path in colour}, {_bare(path) for path in colour}
        paths = {clip: PurePosixPath(video) for clip, video in doubtful.items()}
        return {clip: doubtful[clip] for clip, path in paths.items() if path.name in names or _bare(path) in stems}


def _bare(path: PurePosixPath) -> tuple[PurePosixPath, str]:
    """What a_rgb.mp4, a_depth.mp4 and a.mp4 share."""
    return path.parent, re.sub(rf"[_.-]?({_MODALITY}|rgb|colou?r|video)$", "", path.stem, flags=re.IGNORECASE)
