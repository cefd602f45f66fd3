"""Keep evaluation data out of training: the splits that a dataset declares, and episodes that share frames."""

from collections import defaultdict
from pathlib import PurePath

import numpy as np

from cotrain.errors import CotrainError, listing
from cotrain.formats.base import is_evaluation_split
from cotrain.formats.reader import Reader
from cotrain.mixture.entries import ResolvedEntry

_FRAMES_APART = 2**32  # more than any recording has


def whole_held_out(entry: ResolvedEntry, reader: Reader, chosen: np.ndarray) -> np.ndarray:
    """bool [E], from those that the recipe's list or fraction chose."""
    if chosen.any() and entry.validation_episodes is None:
        # One draw for each group, or a video with many captions would nearly always be held out.
        groups = frame_groups(reader.format.extents(reader.index.ids))
        drawn = chosen[np.unique(groups, return_index=True)[1]]
        # By chance, a few groups may all fall on one side.
        drawn[groups[chosen.argmax()]] |= not drawn.any()
        if drawn.all() and len(drawn) > 1:
            drawn[groups[chosen.argmin()]] = False
        chosen = drawn[groups]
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


def evaluation_splits(entry: ResolvedEntry, reader: Reader) -> dict[str, np.ndarray]:
    """By name, bool [E]: as the format declares them, or a field `split`, or the folders that the episodes lie in."""
    format_, ids = reader.format, reader.index.ids
    splits: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(ids), bool))
    for name, runs in reader.schema.evaluation_splits.items():
        for numbers in runs:
            splits[name][slice(*np.searchsorted(ids, [numbers.start, numbers.stop]))] = True
    folders = [name.partition("#")[0].split("/")[:-1] for name in format_.episode_names(ids) or ()]
    fields = format_.fields_of(ids, ["split"])["split"] if "split" in format_.episode_field_names() else []
    for labels in (folders, ([str(value)] for value in fields)):
        for episode, names in enumerate(labels):
            for name in filter(is_evaluation_split, names):
                splits[name][episode] = True
    if entry.is_match and is_evaluation_split(own := PurePath(entry.path).name):
        splits[own][:] = True
    return dict(splits)


def _in_evaluation_splits(entry: ResolvedEntry, reader: Reader) -> np.ndarray:
    splits = evaluation_splits(entry, reader)
    if splits and entry.train_on_splits and splits.keys().isdisjoint(entry.train_on_splits) and not entry.is_match:
        raise CotrainError(
            f"`train_on_splits` names {listing(entry.train_on_splits)}, which it does not declare.",
            f"Choose from: {listing(splits)}.",
            file=entry.path,
        )
    kept_out = [inside for name, inside in splits.items() if name not in entry.train_on_splits]
    return np.logical_or.reduce([np.zeros(len(reader.index.ids), bool), *kept_out])
