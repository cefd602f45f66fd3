"""Keep evaluation data out of training: the splits that a dataset declares, and episodes that share frames."""

import numpy as np

from cotrain.errors import CotrainError, listing
from cotrain.formats.reader import Reader
from cotrain.mixture.entries import ResolvedEntry

_FRAMES_APART = 2**32  # more than any recording has


def whole_held_out(entry: ResolvedEntry, reader: Reader, chosen: np.ndarray) -> np.ndarray:
    """bool [E], from those that the recipe's list or fraction chose."""
    if chosen.any() and entry.validation_episodes is None:
        # One draw for each group, or a video with many captions would nearly always be held out.
        groups = frame_groups(reader.format.extents(reader.index.ids))
        chosen = chosen[np.unique(groups, return_index=True)[1]][groups]
        if chosen.all() and groups.any():  # by chance, a few groups may all be drawn
            chosen = groups != groups[-1]
    return chosen | _in_evaluation_splits(entry, reader)


def frame_groups(extents: np.ndarray) -> np.ndarray:
    """int64 [E], from 0: equal for episodes that share frames, also by way of others. See `Format.extents`."""
    recordings = np.unique(extents[:, 0], return_inverse=True)[1]
    firsts, stops = recordings * _FRAMES_APART + extents[:, 1:].T
    order = np.argsort(firsts, kind="stable")
    reach = np.maximum.accumulate(stops[order])
    groups = np.empty(len(order), np.int64)
    groups[order] = np.append(0, np.cumsum(firsts[order][1:] >= reach[:-1]))
    return groups


def _in_evaluation_splits(entry: ResolvedEntry, reader: Reader) -> np.ndarray:
    splits, ids = reader.schema.evaluation_splits, reader.index.ids
    if splits and entry.train_on_splits and splits.keys().isdisjoint(entry.train_on_splits):  # a glob's may differ
        raise CotrainError(
            f"`train_on_splits` names {listing(entry.train_on_splits)}, which it does not declare.",
            f"Choose from: {listing(splits)}.",
            file=entry.path,
        )
    inside = np.zeros(len(ids), bool)
    for name in splits.keys() - set(entry.train_on_splits):
        for numbers in splits[name]:
            inside[slice(*np.searchsorted(ids, [numbers.start, numbers.stop]))] = True
    return inside
