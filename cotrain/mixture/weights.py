"""From the recipe's weights to each dataset's share."""

from collections.abc import Sequence

import numpy as np

from cotrain.mixture.dataset import BoundDataset
from cotrain.recipe.mixture import Mixture
from cotrain.sampling.shares import Shares


def shares_of(datasets: Sequence[BoundDataset], recipe: Mixture) -> Shares:
    """The datasets of a glob split their entry's weight by size."""
    steps = np.array([dataset.training.steps for dataset in datasets], np.float64)
    groups = np.array([dataset.entry.group for dataset in datasets])
    schedules = []
    for dataset, size in zip(datasets, steps, strict=True):
        entry = dataset.entry
        schedule = entry.schedule or {0: 1.0 if entry.weight is None else entry.weight}
        if any(schedule.values()):
            dataset.require_windows()
        if recipe.size_temperature:
            schedules.append({0: float(size / steps.max()) ** (1 / recipe.size_temperature)})
        else:
            part = size / max(steps[groups == dataset.entry.group].sum(), 1)
            schedules.append({position: weight * part for position, weight in schedule.items()})
    return Shares.of(schedules, [dataset.name for dataset in datasets])
