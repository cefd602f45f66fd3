"""When a video's frames are shown, from one opening and no decoding, which would be most of the cost of indexing it."""

import av
import numpy as np

from cotrain.media import mp4
from cotrain.media.survey import surveyed
from cotrain.media.timeline import Timeline
from cotrain.media.video_files import OpenVideo, open_video
from cotrain.storage.file import File


def first_look(file: File) -> tuple[Timeline, float]:
    """With the seconds before its first frame, in a player: the sound may start before the pictures."""
    with open_video(file, decodes=False) as video:
        timeline, start = _timeline(video), video.container.start_time
        start_s = start / av.time_base if start is not None and len(video.container.streams) > 1 else np.inf
    if timeline is None:
        with surveyed(file) as (_, survey):
            timeline = survey.timeline
    return timeline, max(0.0, float(timeline.ticks[0] * timeline.tick_s - start_s))


def _timeline(video: OpenVideo) -> Timeline | None:
    """None where it takes a survey: the file is damaged, or its times are not to be believed."""
    container, samples = video.container.format.name, None
    if container == "avi":
        return None
    if "mp4" in container:
        with video.raw_bytes() as content:
            if mp4.is_cut(content):
                return None
            samples = mp4.listed_samples(content, video.stream.frames)
    if samples is None:
        shown = [(one.pts, one.is_keyframe, one.is_corrupt, one.is_discard) for one in video.packets()]
        if any(tick is None or is_corrupt for tick, _, is_corrupt, _ in shown):
            return None
        stamps = np.array([tick for tick, _, _, is_hidden in shown if not is_hidden], np.int64)
        keyframe = next((tick for tick, is_keyframe, _, _ in shown if is_keyframe), None)
    elif (first := next(video.packets(), None)) and first.pts is not None:
        stamps = samples.ticks + first.pts
        keyframe = stamps[samples.keyframes[0]] if len(samples.keyframes) else None
    else:
        return None
    ticks = np.sort(stamps)
    if keyframe is None or not len(ticks) or not np.diff(ticks).all():
        return None
    return Timeline(float(video.stream.time_base or 0), ticks, int(ticks.searchsorted(keyframe)))
