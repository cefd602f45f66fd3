"""Where each dataset's statistics come from: a pinned file, or a pool of datasets."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from cotrain.artifacts.state import StoredStatistics
from cotrain.artifacts.statistics import Owner, StatisticsSet, by_part_name
from cotrain.cache import digest
from cotrain.errors import CotrainError, listing
from cotrain.mixture.dataset import BoundDataset, embodiment_identity
from cotrain.mixture.diagnostics import (
    ALLOW_MISMATCH,
    absolute_looking_parts,
    dwarfed_kinds,
    parts_outside,
    shares_missed,
)
from cotrain.recipe.embodiment import Embodiment
from cotrain.recipe.mixture import Mixture
from cotrain.statistics.compute import (
    StatisticsInput,
    decodes_to_a_constant,
    measure,
    with_rare_ranges,
    with_reach,
    without_rare_ranges,
)
from cotrain.steps.normalize import MotionCodec, Statistics, measured_parts
from cotrain.steps.space import KINDS, ByPart, PartKey, PartSpec

_ADVICE = (
    "Use the steps and units that they were taken with, or give the dataset `statistics: false` to compute its own."
)


def pinned_file(dataset: BoundDataset, recipe: Mixture) -> str | None:
    return None if dataset.entry.statistics is False else dataset.entry.statistics or recipe.statistics.file


def pinned_digest(statistics: Statistics) -> str:
    """Of the numbers as the file has them: a rare range comes from the data."""
    return digest(StoredStatistics.of(without_rare_ranges(statistics)).model_dump())


def owner_of(dataset: BoundDataset) -> Owner:
    embodiment = dataset.robot.embodiment
    return Owner(dataset.name, embodiment.name, embodiment, digest(dataset.index.checksums), dataset.entry.location)


def needs_statistics(dataset: BoundDataset) -> bool:
    return bool(measured_parts(dataset.chain.output, dataset.robot.embodiment.normalize))


def pinned_set(dataset: BoundDataset, file: str) -> tuple[StatisticsSet, list[str]]:
    """With notes on what was assumed to find it."""
    entry = dataset.entry
    return entry.files.statistics(file).set_for(
        owner_of(dataset), dataset.robot, name_is_chosen=entry.name_is_chosen, has_namesakes=entry.has_namesakes
    )


def pinned_statistics(dataset: BoundDataset, file: str, *, allow_mismatch: bool) -> tuple[Statistics, list[str]]:
    """With notes on what is doubtful about them."""
    embodiment = dataset.robot.embodiment
    if not (needed := measured_parts(dataset.chain.output, embodiment.normalize)):
        return ByPart({}, {}), []
    found, notes = pinned_set(dataset, file)
    statistics = by_part_name(found.numbers, embodiment)
    changed = _changed_parts(found, dataset, needed, file)
    outside = parts_outside(dataset, statistics)
    if changed:
        steps = f"were taken with {_steps(found.owner.embodiment)}, and {dataset.name} has {_steps(embodiment)}"
        if wrong := {key: outside[key] for key in changed if key in outside}:
            raise CotrainError(f"the statistics {steps}. They miss {shares_missed(wrong)}.", _ADVICE, file=file)
        names = listing(f"{kind} {name!r}" for kind, name in changed)
        notes.append(f"{file}: the statistics {steps}. Make sure that both give the same units for: {names}.")
    if cause := _mismatch(dataset, found, statistics, outside):
        if not allow_mismatch:
            raise CotrainError(cause, f"{_ADVICE} {ALLOW_MISMATCH}", file=file)
        notes.append(f"{file}: {cause} {_ADVICE}")
    return statistics, notes


def _mismatch(
    dataset: BoundDataset, found: StatisticsSet, statistics: Statistics, outside: dict[PartKey, float]
) -> str | None:
    if outside:
        cause = "of other motion" if found.chain else "of relative actions where it has absolute ones, or the reverse"
        missed = shares_missed(outside)
        return f"the statistics miss {missed} in {dataset.name}. They may be {cause}, or in other units."
    if found.chain is None and (absolute := absolute_looking_parts(dataset, statistics)):
        return (
            f"the statistics of the action part(s) {listing(map(repr, absolute))} have the state's range, as "
            f"those of absolute actions do, but the steps of {dataset.name} make them relative."
        )
    if dwarfed := dwarfed_kinds(dataset, statistics):
        return (
            f"the statistics are over ten times as large as the {' and the '.join(dwarfed)} in {dataset.name}, "
            "as degrees are beside radians."
        )
    return None


def _changed_parts(found: StatisticsSet, dataset: BoundDataset, needed: list[PartKey], file: str) -> list[PartKey]:
    """Those that other steps gave. One that is another quantity altogether is an error."""
    if found.chain is None:
        return []
    if found.owner.embodiment and (taken := found.owner.embodiment.aheads) != dataset.robot.embodiment.aheads:
        cause = f"the statistics are of actions that are {taken or 'not'} `ahead`, unlike those of {dataset.name}."
        raise CotrainError(cause, _ADVICE, file=file)
    both = [(kind, name) for kind, name in needed if name in found.chain.output[kind]]
    for kind, name in both:
        then, now = found.chain.output[kind][name], dataset.chain.output[kind][name]
        respelt = then.rotation and now.rotation and then.rotation != now.rotation
        if respelt or (then.width == now.width and _frames(then) != _frames(now)):
            raise CotrainError(
                f"the statistics of the {kind} part {name!r} are of {_quantity(then)}, "
                f"but the steps of {dataset.name} give {_quantity(now)}.",
                _ADVICE,
                file=file,
            )
    alike = dataset.chain.parts_alike(found.chain)
    return [
        key for key in both if key not in alike and _steps(found.owner.embodiment) != _steps(dataset.robot.embodiment)
    ]


def _frames(part: PartSpec) -> list[tuple[bool, bool, str]]:
    return [(dimension.relative, dimension.in_tool_frame, dimension.anchor or "block") for dimension in part.dimensions]


def _quantity(part: PartSpec) -> str:
    relative = [at for at, dimension in enumerate(part.dimensions) if dimension.relative]
    words = "relative values" if relative else "absolute values"
    words += f" in dimension(s) {listing(relative)}" if 0 < len(relative) < part.width else ""
    anchors = {dimension.anchor for dimension in part.dimensions} & {"window", "previous"}
    words += f" (`to: {anchors.pop()}`)" if anchors else ""
    words += " in the tool frame" if any(dimension.in_tool_frame for dimension in part.dimensions) else ""
    return words + (f" as {part.rotation}" if part.rotation else "")


def _steps(embodiment: Embodiment | None) -> str:
    steps = [step.model_dump() for step in embodiment.steps] if embodiment else []
    return f"the steps {steps}" if steps else "no steps"


def pool_of(dataset: BoundDataset) -> Hashable:
    """Equal where the same embodiment gives the normaliser the same parts."""
    steps = [step.model_dump() for step in dataset.robot.embodiment.steps]
    shapes = [[(name, part.dimensions) for name, part in dataset.chain.output[kind].items()] for kind in KINDS]
    return embodiment_identity(dataset), digest(steps, shapes, dataset.robot.embodiment.aheads)


def statistics_groups(datasets: Sequence[BoundDataset], recipe: Mixture) -> list[list[BoundDataset]]:
    """The datasets that share one set of statistics."""
    groups: dict[Hashable, list[BoundDataset]] = defaultdict(list)
    borrowers = {borrower.name for borrower, _ in lenders(datasets, recipe)}
    for dataset in (dataset for dataset in datasets if dataset.name not in borrowers):
        alone = recipe.statistics.share == "dataset" or pinned_file(dataset, recipe)
        groups[dataset.name if alone else pool_of(dataset)].append(dataset)
    return list(groups.values())


def lenders(datasets: Sequence[BoundDataset], recipe: Mixture) -> Iterator[tuple[BoundDataset, BoundDataset]]:
    """Each DREAM dataset in a robot's own units, with a real one whose statistics it takes, unless it has a file's."""
    for dataset in (dataset for dataset in datasets if dataset.borrows_statistics and not dataset.entry.statistics):
        actions, identity = {("action", name) for name in dataset.chain.output.action}, embodiment_identity(dataset)
        real = [one for one in datasets if embodiment_identity(one) == identity and not one.borrows_statistics]
        fitting = [one for one in real if one.ordinary_spans.any() and actions <= dataset.chain.parts_alike(one.chain)]
        sets = {
            pinned_file(one, recipe) or (one.name if recipe.statistics.share == "dataset" else pool_of(one))
            for one in fitting
        }
        if len(sets) == 1:
            yield dataset, fitting[0]
        elif sets or not (recipe.statistics.file or recipe.fine_tune_from):
            raise CotrainError(
                f"its DREAM actions take the statistics of the real {dataset.robot.embodiment.name!r}, of which the "
                f"mixture has {len(sets)} sets with the same actions.",
                "Add one real dataset of that embodiment, if only with weight 0, or pin them with its `statistics`.",
                file=dataset.entry.path,
                dataset=dataset.name,
            )


def borrowed(dataset: BoundDataset, statistics: Statistics, recipe: Mixture) -> Statistics:
    """The real robot's, once they are seen to describe the dataset's actions."""
    outside = {key: share for key, share in parts_outside(dataset, statistics).items() if key[0] == "action"}
    if (outside or "action" in dwarfed_kinds(dataset, statistics)) and not recipe.statistics.allow_mismatch:
        how = f"miss {shares_missed(outside)}" if outside else "are over ten times as large as its actions"
        advice = f"Give its actions in the robot's own units, or normalised ones as `dream_actions`. {ALLOW_MISMATCH}"
        raise CotrainError(f"the real robot's statistics {how}.", advice, file=dataset.entry.path, dataset=dataset.name)
    return statistics


def pinned_pools(datasets: Sequence[BoundDataset], recipe: Mixture) -> list[list[BoundDataset]]:
    """The datasets of one embodiment that pin the same numbers, and so must mean the same by them."""
    pools: dict[Hashable, list[BoundDataset]] = defaultdict(list)
    for dataset in datasets:
        file = pinned_file(dataset, recipe)
        if file and dataset.ordinary_spans.any() and not dataset.borrows_statistics and needs_statistics(dataset):
            pools[pool_of(dataset), pinned_set(dataset, file)[0].digest].append(dataset)
    return list(pools.values())


def statistics_of(group: Sequence[BoundDataset], recipe: Mixture) -> tuple[Statistics, list[str]]:
    """With notes on what was left out of them, or is doubtful. Pinned ones still need `covering_rare_values`."""
    first, space = group[0], group[0].chain.output
    if not (space.state or space.action) or not any(dataset.ordinary_spans.any() for dataset in group):
        return ByPart({}, {}), []
    if file := pinned_file(first, recipe):
        return pinned_statistics(first, file, allow_mismatch=recipe.statistics.allow_mismatch)
    inputs = [one for one in (dataset.statistics_input() for dataset in group) if len(one.episodes)]
    if not inputs:
        raise CotrainError(
            f"{first.entry.path}: every episode is held out, so there is nothing to take statistics from.",
            "Add a training dataset of its embodiment, pin them with `statistics`, or set `train_on_splits`.",
        )
    measured, notes = measure(inputs, recipe.statistics)
    has_full_reach = any(dataset.robot.embodiment.normalize.full_reach for dataset in group)
    statistics = with_reach(measured, space) if has_full_reach else measured
    for dataset in {repr(dataset.robot.embodiment.normalize): dataset for dataset in group}.values():
        statistics = with_rare_ranges(statistics, codec_of(dataset, statistics, recipe), measured)
    return statistics, notes


def covering_rare_values(given: Sequence[tuple[BoundDataset, Statistics]], recipe: Mixture) -> dict[str, Statistics]:
    """By dataset: statistics that came from elsewhere, with a range for what is constant in them and moves here.

    Datasets of one embodiment that had the same numbers still have.
    """
    sharers: dict[Hashable, list[tuple[BoundDataset, Statistics]]] = defaultdict(list)
    for dataset, statistics in given:
        numbers = digest(StoredStatistics.of(statistics).model_dump())
        sharers[pool_of(dataset), repr(dataset.robot.embodiment.normalize), numbers].append((dataset, statistics))
    covering: dict[str, Statistics] = {}
    for members in sharers.values():
        (first, statistics), datasets = members[0], [dataset for dataset, _ in members]
        is_constant = decodes_to_a_constant(codec := codec_of(first, statistics, recipe))
        if is_constant.any() and (inputs := measurable([one for one in datasets if not one.borrows_statistics])):
            measured, _ = measure(inputs, recipe.statistics.with_changes(per_horizon=len(is_constant) > 1))
            statistics = with_rare_ranges(statistics, codec, measured)
        covering |= {dataset.name: statistics for dataset in datasets}
    return covering


def measurable(datasets: Sequence[BoundDataset]) -> list[StatisticsInput]:
    """Those with a training episode that is long enough to give statistics."""
    inputs = []
    for dataset in datasets:
        data, index = dataset.statistics_input(), dataset.index
        is_relative = any(dimension.relative for dimension in dataset.chain.output.dimensions("action"))
        lengths = index.lengths[[episode for episode in data.episodes.tolist() if episode not in index.faults]]
        if (lengths > is_relative * data.block_offsets[-1]).any():
            inputs.append(data)
    return inputs


def codec_of(dataset: BoundDataset, statistics: Statistics, recipe: Mixture) -> MotionCodec:
    try:
        return MotionCodec.bind(dataset.robot.embodiment, statistics, recipe)
    except CotrainError as error:
        origin = pinned_file(dataset, recipe) or dataset.entry.path
        raise error.within(f"{origin}, for {dataset.name}", dataset=dataset.name) from None
