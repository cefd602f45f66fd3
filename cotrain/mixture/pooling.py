"""Which datasets pool their statistics, and where each pool's numbers come from."""

from collections import defaultdict
from collections.abc import Sequence

from cotrain.artifacts.statistics import read_statistics
from cotrain.cache import digest
from cotrain.errors import CotrainError
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.ids import embodiment_identity
from cotrain.recipe.mixture import Mixture
from cotrain.statistics.measuring import measure
from cotrain.steps.codec import MotionCodec
from cotrain.steps.normalizer import Statistics, needs_statistics
from cotrain.steps.space import KINDS, ByPart


def statistics_groups(datasets: Sequence[BoundDataset], recipe: Mixture) -> list[list[BoundDataset]]:
    """Datasets share statistics where the same embodiment gives the normaliser the same parts."""
    groups: dict[object, list[BoundDataset]] = defaultdict(list)
    for dataset in datasets:
        alone = recipe.statistics.share == "dataset" or pinned_file(dataset, recipe)
        steps = [step.model_dump() for step in dataset.robot.embodiment.steps]
        shapes = [[(name, part.dimensions) for name, part in dataset.chain.output[kind].items()] for kind in KINDS]
        groups[dataset.name if alone else (embodiment_identity(dataset), digest(steps, shapes))].append(dataset)
    return list(groups.values())


def pinned_file(dataset: BoundDataset, recipe: Mixture) -> str | None:
    return dataset.entry.statistics or recipe.statistics.file


def statistics_of(group: Sequence[BoundDataset], recipe: Mixture) -> tuple[Statistics, list[str]]:
    """With notes on what was left out of them."""
    first, space = group[0], group[0].chain.output
    if not (space.state or space.action) or not any(dataset.ordinary_spans.any() for dataset in group):
        return ByPart({}, {}), []
    if file := pinned_file(first, recipe):
        is_needed = needs_statistics(space, first.robot.embodiment.normalize)
        return read_statistics(file, first.name, first.robot.embodiment) if is_needed else ByPart({}, {}), []
    inputs = [one for one in (dataset.statistics_input() for dataset in group) if len(one.episodes)]
    if not inputs:
        raise CotrainError(
            f"{first.entry.path}: every episode is held out, so there is nothing to take statistics from.",
            "Add a training dataset of its embodiment, or pin them with `statistics`.",
        )
    return measure(inputs, recipe.statistics)


def codec_of(dataset: BoundDataset, statistics: Statistics, recipe: Mixture) -> MotionCodec:
    try:
        return MotionCodec.bind(dataset.robot.embodiment, statistics, recipe.window.block_steps)
    except CotrainError as error:
        origin = pinned_file(dataset, recipe) or dataset.entry.path
        raise error.within(f"{origin}, for {dataset.name}", dataset=dataset.name) from None
