"""Keep evaluation data out of training: the splits that a dataset declares, and episodes that share frames."""

import numpy as np

from cotrain.formats.dataset import Dataset
from cotrain.mixture.entries import ResolvedEntry

_FRAMES_APART = 2**32  # more than any recording has


def whole_held_out(entry: ResolvedEntry, dataset: Dataset, chosen: np.ndarray) -> np.ndarray:
    """bool [E], from those that the recipe's list or fraction chose."""
    if chosen.any() and entry.validation_episodes is None:
        # One draw for each group, or a video with many captions would nearly always be held out.
        groups = frame_groups(dataset.format.extents(dataset.ids))
        chosen = chosen[np.unique(groups, return_index=True)[1]][groups]
    return chosen | _in_evaluation_splits(entry, dataset)


def frame_groups(extents: np.ndarray) -> np.ndarray:
    """int64 [E], from 0: equal for episodes that share frames, also by way of others. See `Format.extents`."""
    recordings = np.unique(extents[:, 0], return_inverse=True)[1]
    firsts, stops = recordings * _FRAMES_APART + extents[:, 1:].T
    order = np.argsort(firsts, kind="stable")
    reach = np.maximum.accumulate(stops[order])
    groups = np.empty(len(order), np.int64)
    groups[order] = np.append(0, np.cumsum(firsts[order][1:] >= reach[:-1]))
    return groups


def _in_evaluation_splits(entry: ResolvedEntry, dataset: Dataset) -> np.ndarray:
    splits, inside = dataset.schema.evaluation_splits, np.zeros(len(dataset.ids), bool)
    for name in splits.keys() - set(entry.train_on_splits):
        for numbers in splits[name]:
            inside[slice(*np.searchsorted(dataset.ids, [numbers.start, numbers.stop]))] = True
    return inside
