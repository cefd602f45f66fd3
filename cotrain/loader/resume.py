"""Go on from a saved state: its statistics, ids and each dataset's progress, worked out before anything is changed."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Self

from cotrain.artifacts.state import check_state
from cotrain.artifacts.statistics import StatisticsSets, sets_in_state
from cotrain.cache import digest
from cotrain.errors import CotrainError, listing
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.fingerprint import (
    SHARES_FACT,
    choice_facts,
    differences,
    fingerprint,
    parts_fact,
    shares_fact,
    shares_facts,
)
from cotrain.mixture.kept_statistics import with_kept_statistics
from cotrain.mixture.mixture import BoundMixture
from cotrain.mixture.statistics import owner_of
from cotrain.sampling.sampler import Phase, Sampler, Schedule
from cotrain.text.tokenizer import Tokenizer

_ORIGIN = "The saved state"
_NOT_IN_VERSION_1 = (
    *("has_real_action_as_column", ".parts", ".pseudo-action values", ".results of the steps"),
    *(".rows in a step", ".token ids"),
)

# By a fact of the fingerprint: what may have changed it for a run with version 1 or 2 of the state.
_FIXES = {
    "columns": "Bridge's gripper is now read past its padding, and AgiBot's in the units of its command. Masks and "
    "depth are no longer views. More names of states and actions are known, and more HDF5 families.",
    "episodes": "Failed episodes are now left out unless `where` names their field, and so are masks or depth beside "
    "their videos.",
    "steps": "Clips of mixed rates are now sampled by time. LIBERO's observations are paired with the action that "
    "follows them, unless `options.family` is libero_replayed.",
    "parts": "Actions are now poses or deltas as their HDF5 file declares.",
    "instructions": "Sidecars now go by letter case and by a tar's keys, and robomimic's instruction "
    "attributes are read.",
}


@dataclass(frozen=True)
class ResumedState:
    mixture: BoundMixture  # with the state's statistics and ids
    fingerprint: dict[str, str]
    changes: str  # a line for each difference from the state's fingerprint
    position: int
    sampler: Sampler
    notes: list[str]
    origin: str  # a digest of the state's processors, which ranks compare

    @classmethod
    def of(cls, state: Mapping[str, Any], opened: BoundMixture, current: BoundMixture, tokenizer: Tokenizer) -> Self:
        """A state with no processors, as a loader's of version 1, leaves the `current` statistics."""
        check_state(state, _ORIGIN)
        position = state.get("position")
        if type(position) is not int or position < 0 or not isinstance(state.get("fingerprint"), dict):
            raise CotrainError(f"{_ORIGIN} lacks its position or fingerprint.", "Use another checkpoint.")
        _refuse_shifted_numbers(state, opened)
        if state["version"] < 3 or state.get("holds_out_by_number"):
            opened, current = opened.split_by_number(), current.split_by_number()
        sets = sets_in_state(state, _ORIGIN)
        may_have_changed = opened.recipe.allow_changed_resume
        mixture, notes = (
            with_kept_statistics(opened, sets, may_have_changed=may_have_changed) if sets.all else (current, [])
        )
        now = fingerprint(mixture, tokenizer)
        fixes = _FIXES if state["version"] < 3 else {}
        try:
            if state["version"] < 3:
                notes = [_notice(state, mixture), *notes]
                state = _migrated(state, sets, mixture, now)
            phases = [Phase.read(phase) for phase in state["phases"]]
            saved_count = len(phases[0].weights)
        except (KeyError, IndexError, TypeError, ValueError):
            raise CotrainError(f"{_ORIGIN} lacks its weights.", "Use another checkpoint.") from None
        then = state["fingerprint"]
        changes = differences(then, now)
        # The first is the likeliest, as other episodes also have other steps and instructions.
        changes += next((f"\n  {fix}" for fact, fix in fixes.items() if re.search(rf"\d\.{fact}:", changes)), "")
        # Without a change, or the processors that tell datasets apart, each is the one that was in its place.
        in_place = [number if number < saved_count else None for number in range(len(mixture.datasets))]
        numbers = _saved_numbers(opened, sets) if changes and sets.all else in_place
        if numbers != list(range(saved_count)):
            saved = Sampler(mixture.training_starts, phases, mixture.recipe.seed).reweighted(
                position, phases[-1].weights
            )
            sampler = _for_other_datasets(
                Phase.read(state["progress"]) if "progress" in state else saved.phases[-1], numbers, mixture
            )
        elif any(then.get(key) != value for key, value in now.items() if key.endswith(SHARES_FACT)):
            sampler = mixture.sampler(phases).reweighted(position, mixture.weights)
        else:  # the recipe's weights may have another scale, which `set_weights` follows
            is_recipes = len(phases) == 1 and shares_facts(phases[0].weights) == shares_facts(mixture.weights)
            sampler = mixture.sampler([replace(phases[0], weights=mixture.weights)] if is_recipes else phases)
        return cls(mixture, now, changes, position, sampler, notes, digest(state.get("processors")))


def _refuse_shifted_numbers(state: Mapping[str, Any], mixture: BoundMixture) -> None:
    for dataset in mixture.datasets:
        then = state.get("picked_by_number", {}).get(dataset.name, {})
        for key, (numbers, names) in dataset.picked_by_number.items():
            if key in then and then[key][0] == numbers and then[key][1] != names:
                raise CotrainError(
                    f"files were added or removed, so the numbers in `{key}` stand for other episodes than in the "
                    "checkpoint.",
                    f"List them by name, such as {dataset.episode_labels(dataset.index.ids[:1])[0]}.",
                    file=dataset.entry.path,
                    dataset=dataset.name,
                )


def _saved_numbers(mixture: BoundMixture, sets: StatisticsSets) -> list[int | None]:
    """Each dataset's index in the saved mixture, or None for a new one. The surest marks are matched first."""
    numbers: list[int | None] = [None] * len(mixture.datasets)
    owners, free = list(map(owner_of, mixture.datasets)), {number: saved.owner for number, saved in enumerate(sets.all)}
    for marks in (("name", "values"), ("location", "values"), ("name", "location"), ("values",), ("name",)):
        mark = attrgetter(*marks)
        by_mark = {mark(saved): number for number, saved in reversed(free.items())}
        for index, owner in enumerate(owners):
            if numbers[index] is None and mark(owner) in by_mark:
                numbers[index] = number = by_mark.pop(mark(owner))
                del free[number]
    return numbers


def _for_other_datasets(progress: Phase, numbers: Sequence[int | None], mixture: BoundMixture) -> Sampler:
    """`numbers` are each dataset's index in the saved mixture, or None for a new one."""
    taken = [0 if number is None else progress.taken[number] for number in numbers]
    by_blocks = [() if number is None else progress.taken_by_blocks[number] for number in numbers if progress.run]
    phase = replace(progress, weights=mixture.weights, taken=taken, taken_by_blocks=by_blocks)
    return mixture.sampler([Phase.first(mixture.weights), phase])


def _migrated(
    state: Mapping[str, Any], sets: StatisticsSets, mixture: BoundMixture, now: Mapping[str, str]
) -> dict[str, Any]:
    """A state of version 1 or 2, in version 3. Those had one phase, and kept its shares in the fingerprint."""
    facts = {key: value for key, value in state["fingerprint"].items() if not key.startswith("sampling.")}
    keys = [f"datasets.{number}.{SHARES_FACT}" for number in range(int(facts["number of datasets"]))]
    weights: Sequence[Schedule] = [
        {int(position): share for position, share in json.loads(facts[key]).items()} for key in keys
    ]
    facts |= {key: shares_fact(facts[key]) for key in keys}
    if state["version"] == 1:
        facts |= {key: value for key, value in now.items() if key.endswith(_NOT_IN_VERSION_1)}
        embodiments = enumerate(saved.owner.embodiment for saved in sets.all)
        facts |= {f"datasets.{number}.parts": parts_fact(robot) for number, robot in embodiments if robot}
    # They held out just what the recipe named, so a run that did so goes on with its leaks closed.
    for number, dataset in enumerate(mixture.datasets):
        asked = {f"datasets.{number}.{key}": one for key, one in choice_facts(dataset, dataset.asked_out).items()}
        if asked.items() <= facts.items():
            facts |= {key: now[key] for key in asked}
    # Sizes then counted those leaks and unreadable episodes, and not the short ones whose first row is barred.
    follows_sizes = mixture.recipe.size_temperature or len(mixture.datasets) > len(mixture.recipe.datasets)
    if follows_sizes and any(one.index.faults or one.index.barred_starts or _leaked(one) for one in mixture.datasets):
        facts |= {key: now[key] for key in keys if key in now}
    if [facts[key] for key in keys] == shares_facts(mixture.weights):
        weights = mixture.weights
    return {**state, "fingerprint": facts, "phases": [Phase.first(weights).stored()]}


def _leaked(dataset: BoundDataset) -> bool:
    return bool((dataset.held_out != dataset.asked_out).any())


def _notice(state: Mapping[str, Any], mixture: BoundMixture) -> str:
    changes = "" if state.get("upright") else " Videos are now turned as their rotation metadata says."
    if not all(dataset.robot.action for dataset in mixture.datasets):
        changes += " A caption that is a whole sentence no longer gets a second subject in its prompt."
    if leaked := [dataset.name for dataset in mixture.datasets if _leaked(dataset)]:
        changes += (
            f" Other episodes are now held out of {listing(leaked, 8)}: whatever shares frames stays together, and "
            "declared test splits stay out unless `train_on_splits` names them. The model may have seen some already."
        )
    return (
        f"This checkpoint has version {state['version']} of the state. The run keeps its position, statistics and ids, "
        f"and goes on in a new order, with every window shuffled on its own.{changes}"
    )
