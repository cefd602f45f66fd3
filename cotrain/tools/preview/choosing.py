"""The samples to show."""

import logging
from collections.abc import Iterator

import numpy as np

from cotrain.errors import CotrainError, DataFault
from cotrain.loader.metrics import FaultLog
from cotrain.loader.sample import SampleLoader
from cotrain.mixture.mixture import BoundMixture
from cotrain.samples.assembly import Sample
from cotrain.sampling.sampler import NO_POSITION, Phase, Sampler

log = logging.getLogger(__name__)

_TRIES_PER_CLIP = 5


def examples(mixture: BoundMixture, clips: int) -> Iterator[Sample]:
    """Some augmented windows of each dataset, from different episodes where it has enough."""
    loader, faults, tries = SampleLoader(mixture), FaultLog(mixture), clips * _TRIES_PER_CLIP
    for number, dataset in enumerate(mixture.datasets):
        starts = dataset.training if dataset.training.count else dataset.validation
        if not starts.count:
            continue
        alone = Sampler([starts], [Phase.first([{0: 1}])], mixture.recipe.seed)
        draws = [alone[number * tries + nth]._replace(dataset=number) for nth in range(tries)]
        one_each = {index.episode: index for index in draws}
        shown = 0
        for index in dict.fromkeys([*one_each.values(), *draws]):
            try:
                yield _named(mixture, faults.checked(loader.load_exactly(index))) | {"position": np.array(NO_POSITION)}
            except DataFault as fault:
                log.warning("%s, episode %d: %s", fault.dataset, fault.episode, fault)
                continue
            shown += 1
            if shown == clips:
                break
        if not shown:
            raise CotrainError(
                "none of the windows tried can be read.", "Run `cotrain check` on it.", file=dataset.entry.path
            )


def sample_at(mixture: BoundMixture, position: int) -> Sample:
    return _named(mixture, FaultLog(mixture).checked(SampleLoader(mixture).load_sample(mixture.sampler()[position])))


def _named(mixture: BoundMixture, sample: Sample) -> Sample:
    [label] = mixture.datasets[int(sample["dataset_index"])].episode_labels([int(sample["episode_index"])])
    return sample | {"episode_name": label}
