"""The policy for bad data met during a run: report each fault once, count it, and stop when there are too many."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from cotrain.errors import CotrainError
from cotrain.loading.corpus import Corpus

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Incident:
    dataset: int
    episode: int  # the dataset's own number
    message: str
    tolerated_as: str | None = None  # the kind of adjustment; None if the sample was lost


def allowed_bad_episodes(corpus: Corpus, dataset: int) -> int:
    fraction = corpus.recipe.on_error.max_skip_fraction
    episodes = np.count_nonzero(corpus.sources[dataset].reader.index.lengths)
    return max(1, int(fraction * episodes + 1e-9)) if fraction else 0


class FaultLog:
    """One rank's record. It is not saved, so counts start again on resume."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self._bad: dict[int, dict[int, str]] = defaultdict(dict)
        self._tolerated: set[tuple[int, str]] = set()

    def record(self, incidents: Iterable[Incident]) -> int:
        """Returns how many of them lost a sample."""
        lost = 0
        for incident in incidents:
            name = self._corpus.sources[incident.dataset].name
            if incident.tolerated_as is None:
                lost += 1
                self._record_bad(name, incident)
            elif (incident.dataset, incident.tolerated_as) not in self._tolerated:
                self._tolerated.add((incident.dataset, incident.tolerated_as))
                log.warning(
                    "%s, episode %d: %s `cotrain check` lists every such case.",
                    name,
                    incident.episode,
                    incident.message,
                )
        return lost

    def _record_bad(self, name: str, incident: Incident) -> None:
        bad = self._bad[incident.dataset]
        is_new = incident.episode not in bad
        bad.setdefault(incident.episode, incident.message)
        allowed = allowed_bad_episodes(self._corpus, incident.dataset)
        if len(bad) > allowed:
            lines = "".join(f"\n  episode {episode}: {message}" for episode, message in list(bad.items())[-5:])
            raise CotrainError(
                f"{name}: {len(bad)} episode(s) have proved bad, and on_error.max_skip_fraction "
                f"({self._corpus.recipe.on_error.max_skip_fraction:g}) allows {allowed}.{lines}\n"
                "Run `cotrain check --deep --bad-episodes FILE` and name the file in `exclude_episodes`, "
                "or raise the fraction."
            )
        if is_new:
            log.warning("%s, episode %d: skipping bad samples. %s", name, incident.episode, incident.message)
