"""Which datasets pool their statistics, and where each pool's numbers come from."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from cotrain.artifacts.processor import StoredStatistics
from cotrain.cache import digest
from cotrain.errors import CotrainError
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.ids import embodiment_identity
from cotrain.mixture.pinning import needs_statistics, pinned_file, pinned_set, pinned_statistics
from cotrain.recipe.mixture import Mixture
from cotrain.statistics.measuring import StatisticsInput, measure
from cotrain.statistics.rare_values import decodes_to_a_constant, with_rare_ranges, with_reach
from cotrain.steps.codec import MotionCodec
from cotrain.steps.normalizer import Statistics
from cotrain.steps.space import KINDS, ByPart


def pool_of(dataset: BoundDataset) -> Hashable:
    """Equal where the same embodiment gives the normaliser the same parts."""
    steps = [step.model_dump() for step in dataset.robot.embodiment.steps]
    shapes = [[(name, part.dimensions) for name, part in dataset.chain.output[kind].items()] for kind in KINDS]
    return embodiment_identity(dataset), digest(steps, shapes)


def statistics_groups(datasets: Sequence[BoundDataset], recipe: Mixture) -> list[list[BoundDataset]]:
    """The datasets that share one set of statistics."""
    groups: dict[Hashable, list[BoundDataset]] = defaultdict(list)
    for dataset in datasets:
        alone = recipe.statistics.share == "dataset" or pinned_file(dataset, recipe)
        groups[dataset.name if alone else pool_of(dataset)].append(dataset)
    return list(groups.values())


def pinned_pools(datasets: Sequence[BoundDataset], recipe: Mixture) -> list[list[BoundDataset]]:
    """The datasets of one embodiment that pin the same numbers, and so must mean the same by them."""
    pools: dict[Hashable, list[BoundDataset]] = defaultdict(list)
    for dataset in datasets:
        file = pinned_file(dataset, recipe)
        if file and dataset.ordinary_spans.any() and needs_statistics(dataset):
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
        if is_constant.any() and (inputs := measurable(datasets)):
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
        return MotionCodec.bind(dataset.robot.embodiment, statistics, recipe.window.block_steps)
    except CotrainError as error:
        origin = pinned_file(dataset, recipe) or dataset.entry.path
        raise error.within(f"{origin}, for {dataset.name}", dataset=dataset.name) from None
