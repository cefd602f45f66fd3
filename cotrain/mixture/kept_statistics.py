"""The statistics and ids that a resumed or fine-tuned run keeps, so that a number keeps its meaning."""

import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from cotrain.artifacts.statistics import StatisticsSet, StatisticsSets
from cotrain.errors import CotrainError, listing
from cotrain.mixture.dataset import BoundDataset, embodiment_identity, has_own_id, with_id
from cotrain.mixture.diagnostics import ALLOW_MISMATCH, dimension_labels, dwarfed_kinds, parts_outside, shares_missed
from cotrain.mixture.statistics import codec_of, covering_rare_values, owner_of, pinned_digest, pinned_file, pool_of
from cotrain.recipe.embodiment import stable_id
from cotrain.recipe.mixture import Mixture
from cotrain.statistics.compute import decodes_to_a_constant
from cotrain.steps.normalize import Statistics, measured_parts
from cotrain.steps.space import KINDS

if TYPE_CHECKING:
    from cotrain.mixture.mixture import BoundMixture


def with_kept_statistics(
    fresh: "BoundMixture", saved: StatisticsSets, *, may_have_changed: bool
) -> tuple["BoundMixture", list[str]]:
    """The mixture with the checkpoint's ids and statistics, and notes on where those do not serve."""
    recipe, owners = fresh.recipe, [owner_of(dataset) for dataset in fresh.datasets]
    has_same_data = [owner.values for owner in owners] == [one.owner.values for one in saved.all]
    own = [
        saved.all[number]
        if has_same_data
        else saved.of_dataset(owner, name_is_chosen=False, has_namesakes=dataset.entry.has_namesakes)
        for number, (dataset, owner) in enumerate(zip(fresh.datasets, owners, strict=True))
    ]
    related = _sets_by_embodiment(fresh.datasets, own, saved)
    datasets = _with_saved_ids(fresh.datasets, own, related, saved)

    notes: list[str] = []
    statistics = {dataset.name: numbers for dataset, numbers in zip(datasets, fresh.statistics, strict=True)}
    shared: dict[Hashable, StatisticsSet | None] = {}
    kept = []
    for dataset, found in zip(datasets, own, strict=True):
        pinned = pinned_digest(statistics[dataset.name]) if pinned_file(dataset, recipe) else None
        if not (found and _may_keep(dataset, pinned, found)):
            if (key := (pool_of(dataset), pinned, dataset.entry.statistics is False)) not in shared:
                shared[key] = _shared_set(dataset, pinned, related[embodiment_identity(dataset)], recipe, notes)
            found = shared[key]
        if found:
            statistics[dataset.name] = _kept(dataset, found, statistics[dataset.name], recipe, notes)
            kept.append(dataset)
    if not has_same_data:
        statistics |= covering_rare_values([(dataset, statistics[dataset.name]) for dataset in kept], recipe)
    numbers = [statistics[dataset.name] for dataset in datasets]
    codecs = [codec_of(dataset, one, recipe) for dataset, one in zip(datasets, numbers, strict=True)]
    mixture = replace(fresh, datasets=datasets, statistics=numbers, codecs=codecs)
    advice = "To change them, pin a file from `cotrain stats -o` with `statistics`."
    for number, dataset in enumerate(datasets):
        for loss in _losses(mixture, fresh, number):
            cause = f"{dataset.name}: the checkpoint's statistics are kept, and {loss}."
            if may_have_changed and not (has_same_data or recipe.statistics.allow_mismatch):
                raise CotrainError(cause, f"{advice} {ALLOW_MISMATCH}", dataset=dataset.name)
            notes.append(f"{cause} {advice}")
    return mixture, notes


def _losses(kept: "BoundMixture", fresh: "BoundMixture", number: int) -> Iterator[str]:
    """What the kept statistics lose of one dataset's values, and fresh ones would not."""
    dataset, old, new = kept.datasets[number], kept.statistics[number], fresh.statistics[number]
    was_constant, is_constant = (decodes_to_a_constant(one.codecs[number]).any(axis=0) for one in (kept, fresh))
    if len(frozen := np.array(dimension_labels(dataset, "action"))[was_constant & ~is_constant]):
        yield f"decode these actions to a constant although they move: {listing(frozen, 8)}"
    if pinned_digest(old) == pinned_digest(new):
        return
    anyway = parts_outside(dataset, new)
    if outside := {key: share for key, share in parts_outside(dataset, old).items() if key not in anyway}:
        yield f"miss {shares_missed(outside)}"
    elif dwarfed := [kind for kind in dwarfed_kinds(dataset, old) if kind not in dwarfed_kinds(dataset, new)]:
        yield f"are over ten times as large as its {' and '.join(dwarfed)}, as degrees are beside radians"


def _sets_by_embodiment(
    datasets: Sequence[BoundDataset], own: Sequence[StatisticsSet | None], saved: StatisticsSets
) -> dict[str, list[StatisticsSet]]:
    """By identity: the saved sets of the embodiment, first those of datasets that are still in the mixture."""
    related: dict[str, list[StatisticsSet]] = defaultdict(list)
    for dataset, found in zip(datasets, own, strict=True):
        if found and found.owner.embodiment_name == dataset.robot.embodiment.name:
            related[embodiment_identity(dataset)].append(found)
    for identity, embodiment in {embodiment_identity(one): one.robot.embodiment for one in datasets}.items():
        # Inferred and nameless embodiments may share a name and be different robots. Their ids tell them apart.
        ids = {embodiment.id, stable_id(identity)}
        related[identity] += [
            one
            for one in saved.all
            if one.owner.embodiment_name == embodiment.name
            and (identity == unicodedata.normalize("NFC", embodiment.name) or _id(one) in ids)
        ]
    return related


def _id(saved: StatisticsSet) -> int:
    assert saved.owner.embodiment and saved.owner.embodiment.id is not None  # a checkpoint always has them
    return saved.owner.embodiment.id


def _with_saved_ids(
    datasets: Sequence[BoundDataset],
    own: Sequence[StatisticsSet | None],
    related: dict[str, list[StatisticsSet]],
    saved: StatisticsSets,
) -> list[BoundDataset]:
    """An id that the recipe gives stays. A new embodiment gets none that the model has seen."""
    free = [(dataset, found) for dataset, found in zip(datasets, own, strict=True) if not has_own_id(dataset)]
    by_name = {
        dataset.name: _id(found)
        for dataset, found in free
        if found and found.owner.embodiment_name == dataset.robot.embodiment.name
    }
    by_identity = {
        embodiment_identity(dataset): by_name[dataset.name] for dataset, _ in free if dataset.name in by_name
    }
    taken = {*map(_id, saved.all), *(one.robot.embodiment.id or 0 for one in datasets if has_own_id(one))}
    for identity in sorted({embodiment_identity(dataset) for dataset, _ in free} - by_identity.keys()):
        ids = [_id(one) for one in related[identity]]
        usual = stable_id(identity, () if ids else taken)
        by_identity[identity] = usual if usual in ids or not ids else ids[0]
        taken.add(by_identity[identity])
    return [
        one if has_own_id(one) else with_id(one, by_name.get(one.name, by_identity[embodiment_identity(one)]))
        for one in datasets
    ]


def _may_keep(dataset: BoundDataset, pinned: str | None, saved: StatisticsSet) -> bool:
    """Not if the recipe now pins others, or asks for computed ones in place of pinned."""
    return saved.pinned == pinned if pinned or dataset.entry.statistics is False else True


def _shared_set(
    dataset: BoundDataset, pinned: str | None, related: Sequence[StatisticsSet], recipe: Mixture, notes: list[str]
) -> StatisticsSet | None:
    """For a dataset that is new to the run: the set of its embodiment that suits it best, if one does."""
    if recipe.statistics.share == "dataset" and not pinned:
        return None
    usable = {one.digest: one for one in related if one.chain and any(one.numbers.model_dump().values())}
    fit = {
        key: (len(dataset.chain.parts_alike(one.chain)), one.pinned == pinned)
        for key, one in usable.items()
        if one.chain and _may_keep(dataset, pinned, one)
    }
    best = max(fit.values(), default=None)
    if len(found := [usable[key] for key in fit if fit[key] == best]) > 1:
        notes.append(
            f"{dataset.name}: the checkpoint has several sets of statistics for its embodiment "
            f"({listing(one.owner.name for one in found)}), so it gets new ones."
        )
    return found[0] if len(found) == 1 else None


def _kept(
    dataset: BoundDataset, saved: StatisticsSet, fresh: Statistics, recipe: Mixture, notes: list[str]
) -> Statistics:
    """The saved numbers of every part that the steps still make in the same way."""
    numbers, space = saved.numbers.arrays(), dataset.chain.output
    alike = dataset.chain.parts_alike(saved.chain) if saved.chain else set()
    renewed = []
    for kind in KINDS:
        for name in space[kind]:
            part = numbers[kind].get(name, {})
            rows = {len(values) for values in part.values() if values.ndim > 1}
            is_usable = (kind, name) in alike and part and rows <= {1, recipe.window.block_steps}
            if not is_usable and name in fresh[kind]:
                numbers = numbers.with_parts(kind, {name: fresh[kind][name]})
                renewed.append((kind, name))
    try:
        codec_of(dataset, numbers, recipe)
    except CotrainError as error:
        notes.append(f"{dataset.name}: the checkpoint's statistics do not serve, so it gets new ones. {error.cause}")
        return fresh
    needed = measured_parts(space, dataset.robot.embodiment.normalize)
    if names := [f"{kind} {name!r}" for kind, name in renewed if (kind, name) in needed]:
        notes.append(
            f"{dataset.name}: these parts are new or made by other steps, so get new statistics: {listing(names)}."
        )
    return numbers
