"""The policy for bad data met during a run: report each fault once, count it, and stop when there are too many."""

import logging
from collections import defaultdict

import numpy as np

from cotrain.errors import CotrainError, DataFault
from cotrain.mixture.mixture import BoundMixture
from cotrain.samples.describing import Provenance
from cotrain.samples.shot import Shown

log = logging.getLogger(__name__)


class FaultLog:
    """One rank's record. It is not saved, so counts start again on resume."""

    def __init__(self, mixture: BoundMixture) -> None:
        self._fraction = mixture.recipe.on_error.max_skip_fraction
        self._episodes = {dataset.name: np.count_nonzero(dataset.index.lengths) for dataset in mixture.datasets}
        self._bad: dict[str, dict[int | None, str]] = defaultdict(dict)
        self._tolerated: set[tuple[str, str]] = set()

    def tolerate(self, provenance: Provenance, shown: Shown) -> None:
        for kind, message in shown.adjustments:
            if (provenance.dataset, kind) not in self._tolerated:
                self._tolerated.add((provenance.dataset, kind))
                name, episode = provenance.dataset, provenance.episode
                log.warning("%s, episode %d: %s `cotrain check` lists every such case.", name, episode, message)

    def lose(self, fault: DataFault) -> None:
        """Count a sample that was lost. Past the allowance, this ends the run."""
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
        if is_new:
            log.warning("%s, episode %d: skipping bad samples. %s", name, fault.episode, fault)
