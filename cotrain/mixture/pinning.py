"""Take a dataset's statistics from a file, and make sure that they describe what its steps give."""

from cotrain.artifacts.processor import StoredStatistics
from cotrain.artifacts.statistics import by_part_name
from cotrain.artifacts.statistics_sets import Owner, StatisticsSet
from cotrain.cache import digest
from cotrain.errors import CotrainError, listing
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.diagnostics import (
    ALLOW_MISMATCH,
    absolute_looking_parts,
    dwarfed_kinds,
    parts_outside,
    shares_missed,
)
from cotrain.recipe.embodiment import Embodiment
from cotrain.recipe.mixture import Mixture
from cotrain.statistics.rare_values import without_rare_ranges
from cotrain.steps.normalizer import Statistics, measured_parts
from cotrain.steps.space import ByPart, PartKey, PartSpec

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
        owner_of(dataset), name_is_chosen=entry.name_is_chosen, has_namesakes=entry.has_namesakes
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


def _frames(part: PartSpec) -> list[tuple[bool, bool]]:
    return [(dimension.relative, dimension.in_tool_frame) for dimension in part.dimensions]


def _quantity(part: PartSpec) -> str:
    relative = [at for at, dimension in enumerate(part.dimensions) if dimension.relative]
    words = "relative values" if relative else "absolute values"
    words += f" in dimension(s) {listing(relative)}" if 0 < len(relative) < part.width else ""
    words += " in the tool frame" if any(dimension.in_tool_frame for dimension in part.dimensions) else ""
    return words + (f" as {part.rotation}" if part.rotation else "")


def _steps(embodiment: Embodiment | None) -> str:
    steps = [step.model_dump() for step in embodiment.steps] if embodiment else []
    return f"the steps {steps}" if steps else "no steps"
