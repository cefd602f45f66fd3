"""Checks of what the normaliser makes of a dataset."""

from collections.abc import Iterator

import numpy as np

from cotrain.errors import listing
from cotrain.mixture.dataset import BoundDataset
from cotrain.steps.normalizer import PartStatistics, Statistics
from cotrain.steps.space import KINDS
from cotrain.tools.check.findings import Finding
from cotrain.tools.distributions import MUCH_CLAMPED, Distribution, dimension_labels


def check_normalising(dataset: BoundDataset, statistics: Statistics, spread: list[Distribution]) -> Iterator[Finding]:
    space = dataset.chain.output
    for kind in KINDS:
        same = [
            is_same
            for name, part in space[kind].items()
            for is_same in _constant(statistics[kind].get(name, {}), part.width)
        ]
        labels = zip(dimension_labels(dataset, kind), space.dimensions(kind), same, strict=True)
        if constant := [label for label, dimension, is_same in labels if is_same and dimension.real]:
            message = f"{len(constant)} {kind} dimension(s) never change: {listing(constant, 8)}."
            yield Finding.about(dataset, [], "warning", "constant_dimensions", message, "Leave them out of the parts.")
    if clamped := [f"{one.kind} {one.label} ({one.clamped:.0%})" for one in spread if one.clamped > MUCH_CLAMPED]:
        message = f"Normalising clamps over {MUCH_CLAMPED:.0%} of the values of: {listing(clamped, 8)}."
        fix = "Use min_max for those parts, or statistics of this dataset's own (statistics.share: dataset)."
        yield Finding.about(dataset, [], "warning", "clamped", message, fix)
    if wide := [
        one.label for one in spread if one.kind == "action" and not one.clamped and np.abs(one.values).max() > 1.001
    ]:
        message = f"Normalised actions leave [-1, 1], which DreamZero's model asserts against: {listing(wide, 8)}."
        yield Finding.about(
            dataset, [], "warning", "action_range", message, "For that model, normalise with q99 or min_max."
        )


def _constant(part: PartStatistics, width: int) -> list[bool]:
    if not {"min", "max"} <= part.keys():
        return [False] * width
    return [bool(same.all()) for same in (part["min"] == part["max"]).reshape(-1, width).T]
