"""Where each episode lies in a video file that it shares."""

import numpy as np

from cotrain.media.timeline import Segment


def segment_of(fields: np.ndarray) -> Segment:
    """From one row of `segment_fields`."""
    start, stop, stop_is_last_frame, following, first = fields.tolist()
    return Segment(start, stop, bool(stop_is_last_frame), following, first)


def equal_rows(pairs: np.ndarray) -> list[np.ndarray]:
    """The indices of equal rows of [N, 2]."""
    order = np.lexsort(pairs.T[::-1])
    return np.split(order, np.flatnonzero(np.diff(pairs[order], axis=0).any(axis=1)) + 1) if len(order) else []


def segment_fields(
    files: np.ndarray, starts: np.ndarray, stops: np.ndarray, lengths: np.ndarray, fps: float
) -> np.ndarray:
    starts, stops = (np.where(np.abs(times) < 1e9, times, np.nan) for times in (starts, stops))
    one_short = np.abs((stops - starts) * fps - (lengths - 1)) < 0.5
    following, first = np.empty((2, len(starts)))
    for members in equal_rows(files):
        distinct = np.append(np.unique(np.nan_to_num(starts[members], nan=np.inf, posinf=np.inf)), np.inf)
        later = np.searchsorted(distinct, starts[members], side="right")
        following[members], first[members] = distinct[np.minimum(later, len(distinct) - 1)], distinct[0]
        # Two episodes cannot start on one frame; taking either at its word would show the wrong pictures.
        filled = members[lengths[members] > 0]
        _, inverse, counts = np.unique(starts[filled], return_inverse=True, return_counts=True)
        starts[filled[counts[inverse] > 1]] = np.nan
    return np.stack([starts, stops, np.full(len(starts), one_short.mean() > 0.5), following, first], axis=1)
