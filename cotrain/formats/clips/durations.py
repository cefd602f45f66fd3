"""Open each video once, to learn its rate and which of its frames each clip is."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from cotrain.cache import Arrays, cached, digest, from_array, to_array
from cotrain.errors import DataFault
from cotrain.formats.clips.clip_list import ClipList, Cut
from cotrain.formats.clips.files import Files
from cotrain.parallel import map_ahead
from cotrain.progress import tracked
from cotrain.storage.base import File, LfsPointer
from cotrain.video.align import Timeline
from cotrain.video.frame_index import probe_video

_VERSION = 2
_GROUP = 512  # videos in an entry of the cache, on average
_VIDEOS_AT_ONCE, _REMOTE_AT_ONCE = 4, 16
_OVERRUN_S = 1.0  # annotations often end a little after their video
_FIX = (
    "Correct the list or the option `unit`, or leave the episode out with `exclude_episodes`. "
    "If the videos are already cut, set the option `start_column: false`."
)

Measure = tuple[float, float, float, float]


@dataclass(frozen=True)
class Measures:
    """Of C clips."""

    firsts: np.ndarray  # int64 [C]: frames of the video
    stops: np.ndarray  # int64 [C]
    spans_s: np.ndarray  # float64 [C]: from the first frame to the last
    rates: np.ndarray  # float64 [C]: the video's frames a second; NaN if it has one frame, or a fault
    faults: Mapping[int, Mapping[str, Any]]  # the attributes of a `DataFault`
    key: str  # changes when a video or a cut does


def measure(files: Files, catalogue: ClipList, catalogue_key: str, clips: np.ndarray) -> Measures:
    """Of these clips of the catalogue."""
    videos = [catalogue.videos[clip] for clip in clips.tolist()]
    key = digest(_VERSION, catalogue_key, clips, files.versions(videos))
    stored = cached("measures", key, lambda: _measure_all(files, videos, list(map(catalogue.cut, clips.tolist()))))
    firsts, stops = stored["values"][:, :2].T.astype(np.int64)
    faults = {int(at): fields for at, fields in from_array(stored["faults"]).items()}
    return Measures(firsts, stops, stored["values"][:, 2], stored["values"][:, 3], faults, key)


def _measure_all(files: Files, videos: Sequence[str], cuts: Sequence[Cut]) -> Arrays:
    """Cached in groups too, so that an interrupted run goes on where it was, and a new video costs only its group."""
    clips: dict[str, list[int]] = {}
    for clip, video in enumerate(videos):
        clips.setdefault(video, []).append(clip)
    progress = tracked(range(len(clips)), f"Opening the videos of {files.location}", len(clips))
    values = np.empty((len(videos), 4))
    faults: dict[int, object] = {}
    for group in _groups(list(clips)):
        members = [clip for video in group for clip in clips[video]]
        wanted = [[cuts[clip] for clip in clips[video]] for video in group]
        key = digest(_VERSION, files.storage.location, group, files.versions(group), wanted)
        steps = islice(progress, len(group))
        stored = cached("clips", key, partial(_measure_group, files, group, wanted, steps))
        list(steps)
        values[members] = stored["values"]
        faults |= {members[int(at)]: fields for at, fields in from_array(stored["faults"]).items()}
    list(progress)
    return {"values": values, "faults": to_array(faults)}


def _groups(videos: list[str]) -> Iterator[list[str]]:
    """A group's end depends on that video's name alone, so adding a video moves no other group."""
    start = 0
    for stop, video in enumerate(videos, start=1):
        if stop == len(videos) or zlib.crc32(video.encode(errors="replace")) % _GROUP == 0:
            yield videos[start:stop]
            start = stop


def _measure_group(files: Files, videos: list[str], cuts: list[list[Cut]], steps: Iterator[int]) -> Arrays:
    jobs = zip(map(files.file, videos), cuts, strict=True)
    found: list[Measure | DataFault] = []
    for measures in map_ahead(
        lambda job: _measure_video(*job), jobs, _REMOTE_AT_ONCE if files.is_remote else _VIDEOS_AT_ONCE
    ):
        found += measures
        next(steps)
    return {
        "values": np.array([(0, 0, 0, np.nan) if isinstance(one, DataFault) else one for one in found], np.float64),
        "faults": to_array({at: vars(one) for at, one in enumerate(found) if isinstance(one, DataFault)}),
    }


def _measure_video(file: File, cuts: list[Cut]) -> list[Measure | DataFault]:
    try:
        timeline, late_s = file.reading(partial(probe_video, file))
    except LfsPointer:  # not a property of the data, so not to be cached
        raise
    except DataFault as fault:
        return [fault] * len(cuts)
    rate = _rate(timeline)
    return [_measure_cut(file, timeline, cut, rate, late_s) for cut in cuts]


def _rate(timeline: Timeline) -> float:
    """From the usual steps, so that a pause does not count, nor times that are rounded to milliseconds."""
    steps = np.diff(timeline.ticks)
    usual = steps[np.abs(steps - timeline.step) <= timeline.step / 4]
    return float(1 / ((usual if len(usual) else steps).mean() * timeline.tick_s)) if len(steps) else np.nan


def _measure_cut(file: File, timeline: Timeline, cut: Cut, rate: float, late_s: float) -> Measure | DataFault:
    count = len(timeline)
    if cut.unit == "frames":
        first, stop = int(cut.start), count if cut.stop is None else min(int(cut.stop), count)
        end, overrun = float(count), _OVERRUN_S * rate if count > 1 else 1
    else:
        first = timeline.first_from(cut.start - late_s) if cut.start else 0
        stop = count if cut.stop is None else timeline.first_from(cut.stop - late_s)
        end, overrun = late_s + float(timeline.seconds(-1)) + timeline.step * timeline.tick_s, _OVERRUN_S
    until = "its end" if cut.stop is None else f"{cut.stop:.10g}"
    if cut.stop is not None and cut.stop < cut.start:
        return DataFault(f"the clip from {cut.start:.10g} to {until} {cut.unit} runs backwards.", _FIX, file=file)
    if first >= count or (cut.stop or 0) > end + overrun:
        cause = f"it lasts {end:.6g} {cut.unit}, and the list has a clip from {cut.start:.10g} to {until}."
        return DataFault(cause, _FIX, file=file)
    first = min(max(first, timeline.lead_in), count - 1)  # a cut may have left frames that cannot be decoded
    return first, stop, float(timeline.seconds(max(first, stop - 1)) - timeline.seconds(first)), rate
