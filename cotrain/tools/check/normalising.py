"""Checks of what the normaliser makes of a dataset. They judge from its data, whatever statistics are pinned."""

from collections.abc import Iterator, Sequence

import numpy as np

from cotrain.errors import listing
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.diagnostics import Mismatch, dimension_labels, mismatches, own_mismatches
from cotrain.mixture.pinning import pinned_file
from cotrain.mixture.pooling import codec_of, covering_rare_values, measurable, statistics_of
from cotrain.recipe.mixture import Mixture
from cotrain.statistics.measuring import measure
from cotrain.steps.normalizer import Statistics, dimension_modes
from cotrain.steps.space import KINDS, Kind
from cotrain.tools.check.findings import Finding, Severity
from cotrain.tools.distributions import MOST_EPISODES, MUCH_CLAMPED, Distribution, distributions

_RARE = 100  # times as far from the least to the most as from q01 to q99
_SQUEEZED = 0.2  # of [-1, 1], a tenth


def check_statistics(group: Sequence[BoundDataset], recipe: Mixture) -> tuple[list[Finding], dict[str, float]]:
    """For datasets that share statistics. With the share of each one's values that normalising clamps."""
    first, (statistics, notes) = group[0], statistics_of(group, recipe)
    findings = check_likeness(group, recipe)
    findings += _findings([one for dataset in group for one in own_mismatches(dataset)], recipe)
    if pinned := pinned_file(first, recipe):  # the notes on computed ones have findings of their own
        statistics = covering_rare_values([(first, statistics)], recipe)[first.name]
        fix = "Nothing is needed, if that is as meant."
        findings += [Finding.about(first, [], "warning", "pinned_statistics", note, fix) for note in notes]
    clamped_shares = {}
    for dataset in group:
        if not (spread := distributions(dataset, codec_of(dataset, statistics, recipe))):
            continue
        own, _ = measure(measurable([dataset]), recipe.statistics)
        for kind in filter(dataset.chain.output.__getitem__, KINDS):
            findings += _still_dimensions(dataset, kind, own, statistics)
        findings += _ranges(dataset, spread, is_pinned=bool(pinned))
        clamped_shares[dataset.name] = sum(one.clamped for one in spread) / len(spread)
    return findings, clamped_shares


def check_likeness(group: Sequence[BoundDataset], recipe: Mixture) -> list[Finding]:
    """For datasets that are normalised with the same numbers."""
    return _findings(list(mismatches(group, MOST_EPISODES)), recipe)


def _findings(found: Sequence[Mismatch], recipe: Mixture) -> list[Finding]:
    severity: Severity = "warning" if recipe.statistics.allow_mismatch else "error"
    return [
        Finding(severity if one.is_fault else "warning", one.code, None, "datasets", one.message, one.fix)
        for one in found
    ]


def _still_dimensions(dataset: BoundDataset, kind: Kind, own: Statistics, used: Statistics) -> Iterator[Finding]:
    space = dataset.chain.output
    labels, real = np.array(dimension_labels(dataset, kind)), np.array([one.real for one in space.dimensions(kind)])
    extent = _extent(dataset, kind, own, "min", "max")
    if len(constant := labels[real & (extent == 0)]):
        message = f"{len(constant)} {kind} dimension(s) never change: {listing(constant, 8)}."
        yield Finding.about(dataset, [], "warning", "constant_dimensions", message, "Leave them out of the parts.")

    modes = np.concatenate(list(dimension_modes(space, dataset.robot.embodiment.normalize)[kind].values()))
    moves = real & (extent > 0) & np.array([one.bounds is None for one in space.dimensions(kind)])
    unmoved = _extent(dataset, kind, used, "min", "max") == 0
    if len(new := labels[moves & unmoved & ~np.isin(modes, ["none", "binary"])]):
        message = f"These {kind} dimensions move, but are constant in the pinned statistics: {listing(new, 8)}."
        message += " They get the range of this data." if kind == "action" else " The model may not see them move."
        fix = "To compute statistics for this dataset, give it `statistics: false`."
        yield Finding.about(dataset, [], "warning", "constant_in_statistics", message, fix)
    is_rare = _extent(dataset, kind, used, "q01", "q99") * _RARE < extent
    if len(rare := labels[moves & ~unmoved & is_rare & np.isin(modes, ["q99", "q01_q99"])]):
        message = (
            f"These {kind} dimensions reach over {_RARE} times as far as from their q01 to their q99, so quantiles "
            f"scale them badly: {listing(rare, 8)}."
        )
        fix = "If they move rarely, normalise them with min_max. If those rows are glitches, nothing is needed."
        yield Finding.about(dataset, [], "warning", "rare_values", message, fix)


def _extent(dataset: BoundDataset, kind: Kind, statistics: Statistics, low: str, high: str) -> np.ndarray:
    """float64 [width]: from one statistic to another, over all steps of a block; NaN where they are not given."""
    extents = []
    for name, part in dataset.chain.output[kind].items():
        given = statistics[kind].get(name, {})
        lows, highs = (np.atleast_2d(given.get(key, np.nan)) for key in (low, high))
        fits = lows.shape[1] == highs.shape[1] == part.width
        with np.errstate(over="ignore"):
            extents.append(highs.max(axis=0) - lows.min(axis=0) if fits else np.full(part.width, np.nan))
    return np.concatenate(extents)


def _ranges(dataset: BoundDataset, spread: list[Distribution], *, is_pinned: bool) -> Iterator[Finding]:
    own = "`statistics: false`" if is_pinned else "statistics.share: dataset"
    if clamped := [f"{one.kind} {one.label} ({one.clamped:.0%})" for one in spread if one.clamped > MUCH_CLAMPED]:
        message = f"Normalising clamps over {MUCH_CLAMPED:.0%} of the values of: {listing(clamped, 8)}."
        fix = f"Use min_max for those parts, or statistics of this dataset's own ({own})."
        yield Finding.about(dataset, [], "warning", "clamped", message, fix)
    actions = [one for one in spread if one.kind == "action"]
    if wide := [one.label for one in actions if not one.is_bounded and np.abs(one.values).max() > 1.001]:
        message = f"Normalised actions leave [-1, 1], which DreamZero's model asserts against: {listing(wide, 8)}."
        yield Finding.about(
            dataset, [], "warning", "action_range", message, "For that model, normalise with q99 or min_max."
        )
    moving = [one for one in actions if one.is_bounded and np.ptp(one.values) > 0]
    if is_pinned and len(narrow := [one.label for one in moving if np.ptp(one.values) < _SQUEEZED]) > len(moving) / 2:
        message = f"Under the pinned statistics, these actions fill less than a tenth of [-1, 1]: {listing(narrow, 8)}."
        fix = f"Check that they are in the same units and steps, or compute statistics of this dataset's own ({own})."
        yield Finding.about(dataset, [], "warning", "squeezed", message, fix)
