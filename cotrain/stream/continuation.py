"""The mixture with which a saved state goes on, worked out before anything is changed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from cotrain.artifacts.state import migrated
from cotrain.artifacts.statistics import sets_in_state
from cotrain.mixture.fingerprint import fingerprint, parts_fact
from cotrain.mixture.mixture import BoundMixture
from cotrain.mixture.resuming import resumed
from cotrain.text.tokenizer import Tokenizer

SAVED_STATE = "The saved state"


@dataclass(frozen=True)
class Continuation:
    mixture: BoundMixture
    fingerprint: dict[str, str]
    saved_fingerprint: dict[str, str]
    notes: list[str]

    @classmethod
    def of(cls, state: Mapping[str, Any], opened: BoundMixture, current: BoundMixture, tokenizer: Tokenizer) -> Self:
        """A state with no processors, as a loader saved it in the first release, leaves the `current` statistics."""
        state = migrated(state, SAVED_STATE)
        saved = sets_in_state(state, SAVED_STATE)
        mixture, notes = resumed(opened, saved) if saved.all else (current, [])
        mixture = replace(mixture, upright=state.get("upright", current.upright))
        # The first release's fingerprint left out the parts, but its processors have them.
        parts = {
            f"datasets.{number}.parts": parts_fact(one.owner.embodiment)
            for number, one in enumerate(saved.all)
            if one.owner.embodiment
        }
        return cls(mixture, fingerprint(mixture, tokenizer), parts | state.get("fingerprint", {}), notes)
