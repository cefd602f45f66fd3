"""Where each episode lies in a video file that it shares."""

import numpy as np

from cotrain.media.timeline import Segment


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
