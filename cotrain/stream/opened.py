"""All of a stream's set-up that reads a dataset or a store."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Self

from cotrain.answers import Answers, once
from cotrain.mixture.fingerprint import fingerprint
from cotrain.mixture.mixture import BoundMixture
from cotrain.mixture.setting_up import setting_up
from cotrain.recipe.mixture import Mixture
from cotrain.samples.collator import CotrainCollator
from cotrain.stores.opening import Stores
from cotrain.stream.together import set_up_together

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Opened:
    mixture: BoundMixture  # before any checkpoint's statistics
    stores: Stores
    collator: CotrainCollator
    fingerprint: dict[str, str]

    @classmethod
    def of(cls, recipe: Mixture, commits: Mapping[str, str], *, together: bool) -> Self:
        """A hub address among `commits` is opened at that commit. With `together`, every rank must call this."""
        if together:
            return set_up_together(recipe, _starting_from(commits), partial(cls._set_up, recipe))
        with setting_up(recipe, _starting_from(commits)):
            return cls._set_up(recipe)

    def at(self, commits: Mapping[str, str]) -> Self:
        """Itself; or opened again, if a revision of a hub dataset has moved on from a checkpoint's commit."""
        now = self.mixture.commits
        kept = {name: commits[name] for name in now if commits.get(name, now[name]) != now[name]}
        for name, commit in kept.items():
            log.warning(
                "%s is now commit %s. The run goes on with its checkpoint's, %s. To move on, set `revision`.",
                *(name, now[name], commit),
            )
        return self.of(self.mixture.recipe, {**now, **kept}, together=False) if kept else self

    def take_part(self) -> None:
        """In what other ranks do as they set up `together`."""
        answers = _starting_from(self.mixture.commits)
        answers.known["statistics", ""] = list(self.mixture.statistics)
        set_up_together(self.mixture.recipe, answers, lambda: None)

    @classmethod
    def _set_up(cls, recipe: Mixture) -> Self:
        stores = Stores.open(mixture := BoundMixture.open(recipe))
        collator = stores.collator(recipe)
        once("stores checked", recipe.precomputed.model_dump_json(), partial(stores.check, mixture, collator.tokenizer))
        stores.serve(mixture)
        return cls(mixture, stores, collator, fingerprint(mixture, collator.tokenizer))


def _starting_from(commits: Mapping[str, str]) -> Answers:
    return Answers({("commit", name): commit for name, commit in commits.items()})
