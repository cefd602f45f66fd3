"""Whether statistics that came from elsewhere suit a dataset's own values. Judged on a few episodes."""

from collections.abc import Iterator

import numpy as np

from cotrain.errors import listing
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.glimpse import glimpse
from cotrain.mixture.likeness import in_smaller_units
from cotrain.steps.normalizer import PartStatistics, Statistics, measured_parts
from cotrain.steps.space import KINDS, Kind, PartKey

_MUCH_OUTSIDE = 0.25
_SAME_ENDS = 0.1  # of the range


def parts_outside(dataset: BoundDataset, statistics: Statistics) -> dict[PartKey, float]:
    """The parts of which much lies outside the statistics' range, with that share."""
    shares = {}
    for key, values, (low, high) in _compared(dataset, statistics):
        is_judged = low < high  # a constant has a rule of its own
        slack = 1e-3 * (high - low)
        missed = ((values < low - slack) | (values > high + slack))[:, is_judged]
        if missed.size and missed.mean() > _MUCH_OUTSIDE:
            shares[key] = float(missed.mean())
    return shares


def shares_missed(shares: dict[PartKey, float]) -> str:
    return listing(f"{share:.0%} of the {kind} part {name!r}" for (kind, name), share in shares.items())


def dwarfed_kinds(dataset: BoundDataset, statistics: Statistics) -> list[Kind]:
    """The state or the action, if most of its moving dimensions seem to be in smaller units than the statistics."""
    small, moving = dict.fromkeys(KINDS, 0), dict.fromkeys(KINDS, 0)
    for (kind, _), values, ends in _compared(dataset, statistics):
        small[kind] += int(in_smaller_units(values, ends).sum())
        moving[kind] += int(np.count_nonzero(np.ptp(values, axis=0)))
    return [kind for kind in KINDS if 2 * small[kind] > moving[kind]]


def absolute_looking_parts(dataset: BoundDataset, statistics: Statistics) -> list[str]:
    """Relative action parts that have the range of their state in the statistics, as absolute actions would."""
    found = []
    for kind, name in measured_parts(dataset.chain.output, dataset.robot.embodiment.normalize):
        part = dataset.chain.output[kind][name]
        action, state = (_ends(statistics[side].get(name, {}), part.width) for side in ("action", "state"))
        if kind == "action" and action is not None and state is not None and not part.rotation:
            extent = state[1] - state[0]
            is_judged = (extent > 0) & [dimension.relative for dimension in part.dimensions]
            is_same = np.abs(action - state).max(axis=0) < _SAME_ENDS * extent
            found += [name] * bool(2 * is_same[is_judged].sum() > is_judged.sum())
    return found


def _compared(dataset: BoundDataset, statistics: Statistics) -> Iterator[tuple[PartKey, np.ndarray, np.ndarray]]:
    """Each measured part, with its quantiles in the data [levels, width] and its ends in the statistics [2, width]."""
    seen = glimpse(dataset)
    for kind, name in measured_parts(dataset.chain.output, dataset.robot.embodiment.normalize):
        if (values := seen[kind].get(name)) is not None:
            ends = _ends(statistics[kind].get(name, {}), values.shape[1])
            if ends is not None:
                yield (kind, name), values, ends


def _ends(part: PartStatistics, width: int) -> np.ndarray | None:
    """[2, width], over all steps of a block. None if they are not given, which binding the normaliser reports."""
    keys = next((keys for keys in (("q01", "q99"), ("min", "max")) if set(keys) <= part.keys()), ())
    if not keys or any(part[key].shape[-1:] != (width,) for key in keys):
        return None
    return np.stack([np.atleast_2d(part[keys[0]]).min(axis=0), np.atleast_2d(part[keys[1]]).max(axis=0)])
