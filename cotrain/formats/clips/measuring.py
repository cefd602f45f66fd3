"""Open each video once, to learn its rate and which of its frames each clip is."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import av
import numpy as np

from cotrain.cache import Arrays, cached, digest, from_array, to_array
from cotrain.errors import DataFault
from cotrain.formats.clips.catalogue import Cut
from cotrain.formats.clips.files import Files
from cotrain.media.survey import surveyed
from cotrain.media.timeline import Timeline
from cotrain.parallel import map_ahead
from cotrain.progress import tracked
from cotrain.storage.file import File, LfsPointer

_VERSION = 1
_GROUP = 512  # videos in an entry of the cache, on average
_VIDEOS_AT_ONCE = 4
_OVERRUN_S = 1.0  # annotations often end a little after their video
_FIX = "Correct the list or the option `unit`, or leave the episode out with `exclude_episodes`."

Measure = tuple[float, float, float, float]


@dataclass(frozen=True)
class Measures:
    """Of C clips."""

    firsts: np.ndarray  # int64 [C]: frames of the video
    stops: np.ndarray  # int64 [C]
    spans_s: np.ndarray  # float64 [C]: from the first frame to the last
    rates: np.ndarray  # float64 [C]: the video's frames a second; NaN if it has one frame, or a fault
    faults: Mapping[int, DataFault]
    key: str  # changes when a video or a cut does


def measure(files: Files, videos: Sequence[str], cuts: Sequence[Cut]) -> Measures:
    """Cached in groups, so that an interrupted run goes on where it was, and a new video costs only its group."""
    clips: dict[str, list[int]] = {}
    for clip, video in enumerate(videos):
        clips.setdefault(video, []).append(clip)
    files.storage.fetch(clips)
    progress = tracked(range(len(clips)), f"Opening the videos of {files.storage.location}", len(clips))
    values, faults, keys = np.empty((len(videos), 4)), {}, []
    for group in _groups(list(clips)):
        members = [clip for video in group for clip in clips[video]]
        wanted = [[cuts[clip] for clip in clips[video]] for video in group]
        keys.append(digest(_VERSION, files.storage.location, files.versions(group), wanted))
        steps = islice(progress, len(group))
        stored = cached("clips", keys[-1], partial(_measure_group, files, group, wanted, steps))
        list(steps)
        values[members] = stored["values"]
        faults |= {members[int(at)]: DataFault().about(**one) for at, one in from_array(stored["faults"]).items()}
    list(progress)
    firsts, stops = values[:, :2].T.astype(np.int64)
    return Measures(firsts, stops, values[:, 2], values[:, 3], faults, digest(keys, videos))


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
    for measures in map_ahead(lambda job: _measure_video(*job), jobs, _VIDEOS_AT_ONCE):
        found += measures
        next(steps)
    return {
        "values": np.array([(0, 0, 0, np.nan) if isinstance(one, DataFault) else one for one in found], np.float64),
        "faults": to_array({at: vars(one) for at, one in enumerate(found) if isinstance(one, DataFault)}),
    }


def _measure_video(file: File, cuts: list[Cut]) -> list[Measure | DataFault]:
    def read() -> tuple[Timeline, float]:
        with surveyed(file) as (video, survey):
            timeline, start = survey.timeline, video.container.start_time
            # Times count as a player's do, from the start of the file, whose sound may come before its pictures.
            has_others = start is not None and len(video.container.streams) > 1
            return timeline, timeline.ticks[0] * timeline.tick_s - (start or 0) / av.time_base if has_others else 0.0

    try:
        timeline, late_s = file.reading(read)
    except LfsPointer:  # not a property of the data, so not to be cached
        raise
    except DataFault as fault:
        return [fault] * len(cuts)
    rate = _rate(timeline)
    return [_measure_cut(file, timeline, cut, rate, max(late_s, 0.0)) for cut in cuts]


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
    return first, stop, float(timeline.seconds(max(first, stop - 1)) - timeline.seconds(first)), rate
