"""The place in the stream, and the fingerprint that says which stream it is a place in."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from cotrain.cache import digest
from cotrain.errors import CotrainError
from cotrain.loading.corpus import Corpus, pinned_file
from cotrain.loading.ranks import from_every_rank, on_first_rank
from cotrain.sampling.plan import lane_count
from cotrain.serving.saved import STATE_KEY, StoredStatistics, check_version
from cotrain.text.prompts import NEGATIVE_PROMPT
from cotrain.text.tokenizer import Tokenizer
from cotrain.transforms.arrays import flattened

log = logging.getLogger(__name__)

_MOST_DIFFERENCES = 12


def fingerprint(corpus: Corpus, tokenizer: Tokenizer) -> dict[str, str]:
    """All that decides a sample, by name. No path is in it, so a dataset may move."""
    recipe = corpus.recipe
    facts: dict[str, Any] = {
        **recipe.sample_format.model_dump(),
        **recipe.model_dump(
            include={
                "seed": True,
                "sampling": {"windows_per_visit", "tile_steps"},
                "statistics": {"share", "per_horizon"},
            }
        ),
        "tokenizer": digest(tokenizer.encode(NEGATIVE_PROMPT)[0]),
        "number of datasets": len(corpus.sources),
    }
    for place, source in enumerate(corpus.sources):
        index, embodiment = source.reader.index, source.robot.embodiment
        # Without defaults, so that a key which a later release adds does not change the fingerprint.
        spelt = embodiment.model_dump(mode="json", exclude_defaults=True)
        shares = {f"{at:.0f}": round(float(corpus.shares.at(at)[place]), 9) for at in corpus.shares.positions}
        barred = [part for episode in sorted(index.barred_starts) for part in (episode, index.barred_starts[episode])]
        pinned = StoredStatistics.of(corpus.statistics[place]).model_dump() if pinned_file(source, recipe) else None
        facts[f"datasets.{place}"] = {
            "share by position": json.dumps(shares),
            "episodes": len(index.ids),
            "steps": int(index.lengths.sum()),
            "held-out episodes": int(source.held_out.sum()),
            "choice of episodes": digest(index.ids, index.lengths, source.held_out, *barred),
            "instructions": digest(index.span_episodes, index.span_starts, index.span_texts, index.text_bytes),
            "state and action values": digest(index.checksums),
            "rate": source.robot.steps_per_second,
            "pinned statistics": pinned and digest(pinned),
            "columns": json.dumps([source.robot.cameras, source.robot.state, source.robot.action]),
            "embodiment": {
                key: json.dumps(spelt.get(key))
                for key in ("id", "views", "layout", "prompt", "steps", "normalize", "instance")
            },
        }
    return {key: str(value) for key, value in flattened(facts).items()}


def differences(saved: Mapping[str, str], current: Mapping[str, str]) -> str:
    """A line for each; empty if there are none."""
    lines = [
        f"\n  {key}: {saved[key][:120]} -> {current[key][:120]}"
        for key in saved
        if current.get(key, saved[key]) != saved[key]
    ]
    rest = [f"\n  and {len(lines) - _MOST_DIFFERENCES} more"] if len(lines) > _MOST_DIFFERENCES else []
    return "".join([*lines[:_MOST_DIFFERENCES], *rest])


def check_ranks_agree(own: Mapping[str, str]) -> None:
    """Ranks with different streams would overlap, or hang in validation. Every rank must call this."""
    for rank, changes in enumerate(from_every_rank(differences(on_first_rank(lambda: own), own))):
        if changes:
            raise CotrainError(
                f"Rank {rank} has another stream than rank 0 (rank 0 -> rank {rank}):{changes}\n"
                "Give every rank the same recipe, seed and datasets."
            )


@dataclass(frozen=True)
class _Loan:
    """Batches that one iteration was handed from `position` on. They count once the trainer has taken a batch."""

    iteration: object
    position: int
    is_untaken: Callable[[], bool]


class Cursor:
    """The position of the next global batch. It moves as a batch is handed over, so prefetching cannot affect it."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer) -> None:
        self._recipe = corpus.recipe
        self.fingerprint = fingerprint(corpus, tokenizer)
        self.position = 0
        self.restored_position = 0
        self.global_batch_size = self._recipe.global_batch_size or 0  # else known once the ranks are
        self._restored_lanes: int | None = None
        self._loan: _Loan | None = None

    @property
    def lanes(self) -> int:
        return self._restored_lanes or lane_count(self._recipe.sampling.lanes, self.global_batch_size)

    def claim(self, iteration: object, watch_trainer: Callable[[], Callable[[], bool] | None]) -> None:
        """Before a batch is handed over: take back what a look at the loader took, as from a callback on one rank.

        `watch_trainer` gives a test of whether the trainer has taken no batch since, or None if none is running.
        """
        is_untaken, loan = watch_trainer(), self._loan
        if is_untaken and loan and loan.is_untaken():
            if loan.iteration is iteration:
                return
            self.position = loan.position
        self._loan = _Loan(iteration, self.position, is_untaken) if is_untaken else None

    def rewind(self) -> None:
        """To the start of the stream, or to the state last loaded."""
        self.position, self._loan = self.restored_position, None

    def state_dict(self, unfinished_batches: Callable[[], int]) -> dict[str, Any]:
        taken = self._loan.position if self._loan and self._loan.is_untaken() else self.position
        return {
            "format": STATE_KEY,
            "version": 1,
            # Just after a resume, the trainer's counters may still show the batch that was unfinished when it saved.
            "position": max(taken - unfinished_batches() * self.global_batch_size, self.restored_position),
            "lanes": self.lanes,
            "fingerprint": dict(self.fingerprint),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_version(dict(state), STATE_KEY, "The data module's state")
        position, lanes, saved = state.get("position"), state.get("lanes"), state.get("fingerprint")
        if not (
            isinstance(position, int)
            and position >= 0
            and isinstance(lanes, int)
            and lanes > 0
            and isinstance(saved, dict)
        ):
            raise CotrainError(
                "The data module's state lacks its position, lanes or fingerprint. Use another checkpoint."
            )
        chosen = self._recipe.sampling.lanes
        now = lanes if chosen == "auto" else chosen
        changes = differences({**saved, "sampling.lanes": str(lanes)}, {**self.fingerprint, "sampling.lanes": str(now)})
        if changes and not self._recipe.allow_changed_resume:
            raise CotrainError(
                f"The checkpoint was made with another stream (then -> now):{changes}\n"
                "Undo the change; or set `allow_changed_resume: true` to go on from the same position "
                "with the new stream."
            )
        if changes and (position, now) != (self.restored_position, self._restored_lanes):
            log.warning("Resuming with another stream (then -> now):%s", changes)
        self.restored_position, self._restored_lanes = position, now
        self.rewind()
