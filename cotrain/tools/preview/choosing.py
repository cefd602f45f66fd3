"""The samples to show."""

import logging
from collections.abc import Iterator

import numpy as np

from cotrain.errors import CotrainError
from cotrain.loading.corpus import Corpus
from cotrain.loading.dataset import empty_canvas, lone_sample
from cotrain.loading.excerpts import Excerpt
from cotrain.loading.faults import FaultLog
from cotrain.loading.samples import window_sample
from cotrain.sampling.plan import lane_count
from cotrain.transforms.assembly import Sample

log = logging.getLogger(__name__)

_TRIES_PER_CLIP = 5


def examples(corpus: Corpus, clips: int) -> Iterator[Sample]:
    """Some augmented windows of each dataset, from different episodes where it has enough."""
    for dataset, source in enumerate(corpus.sources):
        rng = np.random.default_rng([corpus.recipe.seed, dataset])
        starts = source.training if source.training.count else source.validation
        draws = [starts.draw(rng, 1, 1) for _ in range(clips * _TRIES_PER_CLIP if starts.count else 0)]
        one_each = dict(draws)
        repeats = [(episode, drawn) for episode, drawn in draws if drawn is not one_each[episode]]
        shown = 0
        for episode, (start,) in [*one_each.items(), *repeats]:
            built = window_sample(
                corpus, dataset, Excerpt(source, episode), int(start), empty_canvas(corpus.recipe), rng=rng
            )
            for incident in built.incidents:
                log.warning("%s, episode %d: %s", source.name, incident.episode, incident.message)
            if built.sample:
                yield built.sample
                if (shown := shown + 1) == clips:
                    break
        if draws and not shown:
            raise CotrainError(
                f"{source.member.path}: none of the windows tried can be read. Run `cotrain check` on it."
            )


def sample_at(corpus: Corpus, position: int) -> Sample:
    """With the recipe's lanes; `auto` is worked out as for one rank, unless the recipe has a global batch size."""
    recipe = corpus.recipe
    lanes = lane_count(recipe.sampling.lanes, recipe.global_batch_size or recipe.batch_size or 1)
    if recipe.sampling.lanes == "auto" and recipe.global_batch_size is None:
        log.warning("Assuming %d lanes, as on one rank. For another run, add its logged sampling.lanes=N.", lanes)
    return lone_sample(corpus, corpus.plan(lanes), position, FaultLog(corpus))
