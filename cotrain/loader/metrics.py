"""What a rank has met and delivered so far: bad data is reported once and counted, and too much of it ends the run."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from cotrain.errors import CotrainError, DataFault
from cotrain.loader.sample import Loaded
from cotrain.mixture.mixture import BoundMixture
from cotrain.samples.assembly import Sample
from cotrain.samples.canvas_spec import Adjustment

log = logging.getLogger(__name__)

INSTANCE_FLAGS = {
    "cotrain": "is_cotrain_instance",
    "lapa": "is_lapa_instance",
    "dream": "is_dream_instance",
    "real_action": "has_real_action",
}


@dataclass
class LoaderMetrics:
    """What has been handed to training. Kept on the host, so that reading it never waits for a GPU."""

    datasets: Counter[int] = field(default_factory=Counter)
    instances: Counter[str] = field(default_factory=Counter)
    skips: int = 0
    waiting_s: float = 0.0

    def count(self, samples: Sequence[Sample]) -> None:
        """A transform may have removed any key."""
        self.datasets.update(int(sample["dataset_index"]) for sample in samples if "dataset_index" in sample)
        self.instances.update(kind for sample in samples for kind, key in INSTANCE_FLAGS.items() if sample.get(key))


class FaultLog:
    """It is not saved, so counts start again on resume."""

    def __init__(self, mixture: BoundMixture) -> None:
        self._fraction = mixture.recipe.on_error.max_skip_fraction
        self._episodes = {dataset.name: np.count_nonzero(dataset.index.lengths) for dataset in mixture.datasets}
        self._bad: dict[str, dict[int | None, str]] = defaultdict(dict)
        self._tolerated: set[tuple[str, str]] = set()
        for dataset in mixture.datasets:
            faults, episodes = dataset.index.faults, self._episodes[dataset.name]
            if len(faults) > max(0.5, self._fraction) * episodes:  # as after a download that was cut short
                raise CotrainError(
                    f"{len(faults)} of its {episodes} episodes cannot be read. The first: {faults[min(faults)]}",
                    "Mend them all, name them in `exclude_episodes`, or raise on_error.max_skip_fraction.",
                    file=dataset.entry.path,
                    dataset=dataset.name,
                )

    def checked(self, loaded: Loaded) -> Sample:
        """The sample, once what was met on its way has been reported and counted."""
        for fault in loaded.faults:
            self.lose(fault)
        if loaded.sample is None:
            last = loaded.faults[-1]
            raise CotrainError(
                f"{last.dataset}: {len(loaded.faults)} windows in a row were bad. "
                f"The last, in episode {last.episode}: {last}",
                "`cotrain check --deep` lists them all.",
                dataset=last.dataset,
            )
        self.tolerate(loaded.adjustments)
        return loaded.sample

    def tolerate(self, adjustments: Iterable[Adjustment]) -> None:
        for dataset, episode, kind, message, is_damage in adjustments:
            if is_damage:
                self._count(DataFault(message, dataset=dataset, episode=episode))
            if (dataset, kind) not in self._tolerated:
                self._tolerated.add((dataset, kind))
                log.warning("%s, episode %d: %s `cotrain check` lists every such case.", dataset, episode, message)

    def lose(self, fault: DataFault) -> None:
        """Count a sample that was lost."""
        if self._count(fault):
            log.warning("%s, episode %d: skipping bad samples. %s", fault.dataset, fault.episode, fault)

    def _count(self, fault: DataFault) -> bool:
        """Whether its episode is new among the bad ones. Past the allowance, this ends the run."""
        name = str(fault.dataset)
        bad = self._bad[name]
        is_new = fault.episode not in bad
        bad.setdefault(fault.episode, str(fault))
        allowed = max(1, int(self._fraction * self._episodes[name] + 1e-9)) if self._fraction else 0
        if len(bad) > allowed:
            lines = "".join(f"\n  episode {episode}: {message}" for episode, message in list(bad.items())[-5:])
            raise CotrainError(
                f"{name}: {len(bad)} episode(s) have proved bad, and on_error.max_skip_fraction "
                f"({self._fraction:g}) allows {allowed}.{lines}\n",
                "Run `cotrain check --deep --bad-episodes FILE` and name the file in `exclude_episodes`, "
                "or raise the fraction.",
            ).about(dataset=name, episode=fault.episode, file=fault.file) from None
        return is_new
