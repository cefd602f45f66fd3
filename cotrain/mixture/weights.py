"""From the recipe's weights, or a user's new ones, to each dataset's schedule."""

import math
from collections.abc import Mapping, Sequence
from typing import SupportsFloat

import numpy as np

from cotrain.errors import CotrainError, listing
from cotrain.mixture.dataset import BoundDataset
from cotrain.recipe.mixture import Mixture
from cotrain.sampling.shares import Schedule, knots, weights_at


def recipe_weights(datasets: Sequence[BoundDataset], recipe: Mixture) -> list[Schedule]:
    """The datasets of a glob split their entry's weight by size."""
    steps = np.array([dataset.training.steps for dataset in datasets], np.float64)
    groups = np.array([dataset.entry.group for dataset in datasets])
    schedules: list[Schedule] = []
    for dataset, size in zip(datasets, steps, strict=True):
        entry = dataset.entry
        schedule = entry.schedule or {0: 1.0 if entry.weight is None else entry.weight}
        only_validates = dataset.held_out.all() and steps[groups == entry.group].any()  # as a glob's test set does
        if any(schedule.values()) and not only_validates:
            dataset.require_windows()
        if recipe.size_temperature:
            schedules.append({0: float(size / steps.max()) ** (1 / recipe.size_temperature)})
        else:
            part = float(size / max(steps[groups == dataset.entry.group].sum(), 1))
            schedules.append({position: weight * part for position, weight in schedule.items()})
    _refuse_all_zero(datasets, schedules, first=0)
    return schedules


def changed_weights(
    datasets: Sequence[BoundDataset], schedules: Sequence[Schedule], changes: Mapping[int, SupportsFloat], first: int
) -> list[Schedule]:
    """For the positions from `first` on, with a level weight for each dataset whose index is among `changes`."""
    changed = list(schedules)
    for index, given in changes.items():
        weight = float(given) if isinstance(given, SupportsFloat) else math.nan
        if not 0 <= weight < math.inf:
            raise CotrainError(f"The weight of {datasets[index].name} is {given!r}.", "Give a number from 0.")
        if weight:
            datasets[index].require_windows()
        changed[index] = {0: weight}
    _refuse_all_zero(datasets, changed, first)
    return changed


def _refuse_all_zero(datasets: Sequence[BoundDataset], schedules: Sequence[Schedule], first: int) -> None:
    positions = np.maximum(knots(schedules), first)
    is_empty = ~weights_at(schedules, positions).any(axis=1)
    if is_empty.any():
        names = listing(dataset.name for dataset in datasets)
        where = f" at position {positions[is_empty][0]}" if len(positions) > 1 else ""
        raise CotrainError(f"The weights of {names} are all zero{where}.", "Give one a `weight` above 0.")
