"""The samples to show."""

import logging
from collections.abc import Iterator
from functools import partial

import numpy as np

from cotrain.errors import CotrainError, DataFault
from cotrain.mixture.mixture import BoundMixture
from cotrain.samples.assembly import Sample
from cotrain.samples.describing import describe
from cotrain.samples.reading import WindowReader
from cotrain.sampling.plan import lane_count
from cotrain.stores.opening import Stores
from cotrain.stream.faults import FaultLog
from cotrain.stream.requests import exact_sample, lone_sample
from cotrain.stream.training import TrainingSamples

log = logging.getLogger(__name__)

_TRIES_PER_CLIP = 5


def examples(mixture: BoundMixture, clips: int) -> Iterator[Sample]:
    """Some augmented windows of each dataset, from different episodes where it has enough."""
    faults = FaultLog(mixture)
    for index, dataset in enumerate(mixture.datasets):
        rng = np.random.default_rng([mixture.recipe.seed, index])
        starts = dataset.training if dataset.training.count else dataset.validation
        draws = [starts.draw(rng, 1, 1) for _ in range(clips * _TRIES_PER_CLIP if starts.count else 0)]
        one_each = dict(draws)
        repeats = [(episode, drawn) for episode, drawn in draws if drawn is not one_each[episode]]
        shown = 0
        for episode, (start,) in [*one_each.items(), *repeats]:
            try:
                reader, goal_draw = WindowReader(dataset, episode), rng.spawn(1)[0].random()
                description = describe(mixture, index, reader, int(start), rng=rng, goal_draw=goal_draw)
                yield exact_sample(mixture.recipe, description, faults)
            except DataFault as fault:
                log.warning("%s, episode %d: %s", fault.dataset, fault.episode, fault)
                continue
            if (shown := shown + 1) == clips:
                break
        if draws and not shown:
            raise CotrainError(
                "none of the windows tried can be read.", "Run `cotrain check` on it.", file=dataset.entry.path
            )


def sample_at(mixture: BoundMixture, position: int) -> Sample:
    """With the recipe's lanes. `auto` is worked out as for one rank and no accumulation."""
    recipe, order, lanes = mixture.recipe, mixture.recipe.sampling.order, mixture.recipe.sampling.lanes
    if lanes == "auto":
        lanes = lane_count(order, recipe.samples_per_batch(world_size=1))
        if recipe.global_batch_size is None or order == "passes":
            log.warning("Assuming %d lanes, as on one rank. For another run, add its logged sampling.lanes=N.", lanes)
    samples = TrainingSamples(mixture, mixture.plan(order, lanes))
    return lone_sample(recipe, partial(samples.describe, position), FaultLog(mixture), Stores())
