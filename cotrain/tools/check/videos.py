"""Checks of a dataset's cameras."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cotrain import limits
from cotrain.arrays import evenly
from cotrain.errors import DataFault
from cotrain.mixture.dataset import BoundDataset
from cotrain.parallel import map_ahead
from cotrain.progress import tracked
from cotrain.render.canvas import Placement, paint_clip
from cotrain.samples.canvas_spec import Augmentation, Box
from cotrain.storage.base import Missing
from cotrain.tools.check.findings import EXCLUDE, Finding, Severity
from cotrain.video.align import WRONG_TOTAL
from cotrain.video.frames import Clip, Track

_EPISODES_LOOKED_AT = 64  # without --deep
_FRAMES_LOOKED_AT = 7
_ROWS_AT_ONCE = 250
_BYTES_AT_ONCE = 512 * limits.MIB
_THUMBNAIL = Box(0, 0, 36, 64)  # averaging removes the codec's noise
_BLACK_LEVEL, _SAME_LEVEL = 10, 2
_FIX_TOTAL = (
    "Look at the file's last episode with `cotrain preview`. If it is out of step, correct from_timestamp in the list "
    "of episodes, or leave the episodes out with `exclude_episodes`."
)


@dataclass(frozen=True)
class _Seen:
    fault: DataFault | None = None
    adjustment: str | None = None
    is_black: bool = False
    is_frozen: bool = False


def check_videos(dataset: BoundDataset, *, deep: bool, workers: int) -> Iterator[Finding]:
    """Every file is opened and measured. All frames are decoded if `deep`, and else a few of a few episodes."""
    index = dataset.index
    episodes = np.setdiff1d(np.flatnonzero(index.lengths), list(index.faults)).tolist()
    looked_at = {episodes[at] for at in evenly(len(episodes), _EPISODES_LOOKED_AT)}
    views = zip(dataset.robot.cameras, dataset.robot.embodiment.listed_views, strict=True)
    optional = {camera: view.optional for camera, view in views if camera}
    jobs = [(episode, camera) for episode in episodes for camera in optional]

    def look(job: tuple[int, str]) -> _Seen:
        length = int(index.lengths[job[0]])
        count = length if deep else _FRAMES_LOOKED_AT if job[0] in looked_at else 0
        return _look(dataset, *job, rows=evenly(length, count))

    gathered: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    faulty_cameras: Counter[int] = Counter()
    results = map_ahead(look, jobs, max(workers, 1))
    for seen, (episode, camera) in zip(tracked(results, f"Videos of {dataset.name}", len(jobs)), jobs, strict=True):
        if seen.fault:
            faulty_cameras[episode] += 1
            is_last_view = faulty_cameras[episode] == len(optional)
            goes_black = optional[camera] and not is_last_view and isinstance(seen.fault, Missing)
            severity: Severity = "warning" if goes_black else "error"
            yield Finding.of_fault(dataset, episode, severity, "bad_video", seen.fault)
        if seen.adjustment == WRONG_TOTAL:
            file = dataset.reader.track(episode, camera).footage.file
            gathered["video_total", f"{file}: {WRONG_TOTAL}.", _FIX_TOTAL].append(episode)
        elif seen.adjustment:
            gathered[
                "video_length", f"{camera}: {seen.adjustment}.", "Nothing is needed, if that is as recorded."
            ].append(episode)
        if seen.is_black:
            gathered["black_camera", f"{camera} is black for much of the episode.", EXCLUDE].append(episode)
        elif seen.is_frozen:
            gathered["frozen_camera", f"{camera} shows one picture for half the episode or more.", EXCLUDE].append(
                episode
            )
    for (code, message, fix), affected in gathered.items():
        yield Finding.about(dataset, affected, "warning", code, message, fix)


def _look(dataset: BoundDataset, episode: int, camera: str, rows: np.ndarray) -> _Seen:
    black = still = longest = 0
    held = None
    try:
        track = dataset.reader.track(episode, camera)
        adjustment = track.examine()
        for clip in _clips(track, rows, size.nbytes if (size := dataset.frame_formats.get(camera)) else 1):
            for picture in _thumbnails(clip):
                black += picture.max() <= _BLACK_LEVEL
                if held is not None and np.abs(picture - held).max() <= _SAME_LEVEL:
                    still += 1
                    longest = max(longest, still)
                else:
                    held, still = picture, 0
    except DataFault as fault:
        return _Seen(fault)
    return _Seen(None, adjustment, black > len(rows) / 4, longest >= max(2, (len(rows) - 1) / 2))


def _clips(track: Track, rows: np.ndarray, frame_bytes: int) -> Iterator[Clip]:
    """The rows' frames in pieces. Each is read with the row before it, as a window that spans the two would be."""
    count = max(1, min(_ROWS_AT_ONCE, _BYTES_AT_ONCE // frame_bytes))
    for at in range(0, len(rows), count):
        overlap = min(at, 1)
        clip = track.read(rows[at - overlap : at + count]).clip
        yield clip.take(np.arange(overlap, len(clip)))


def _thumbnails(clip: Clip) -> np.ndarray:
    """int16 [T, h, w, 3]."""
    small = np.empty((len(clip), _THUMBNAIL.height, _THUMBNAIL.width, 3), np.uint8)
    paint_clip(clip, Placement(Box(0, 0, clip.height, clip.width), _THUMBNAIL), Augmentation(), small)
    return small.astype(np.int16)
