"""Take a dataset's statistics from a file, and make sure that they describe what its steps give."""

import numpy as np

from cotrain.artifacts.processor import StoredStatistics
from cotrain.artifacts.statistics import by_part_name
from cotrain.artifacts.statistics_sets import Owner, StatisticsSet
from cotrain.cache import digest
from cotrain.errors import CotrainError, listing
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.glimpse import glimpse
from cotrain.recipe.embodiment import Embodiment
from cotrain.recipe.mixture import Mixture
from cotrain.statistics.rare_values import without_rare_ranges
from cotrain.steps.normalizer import Statistics, measured_parts
from cotrain.steps.space import ByPart, PartKey, PartSpec

_MUCH_OUTSIDE = 0.25
_ADVICE = "Use the steps that they were taken with, or give the dataset `statistics: false` to compute its own."


def pinned_file(dataset: BoundDataset, recipe: Mixture) -> str | None:
    return None if dataset.entry.statistics is False else dataset.entry.statistics or recipe.statistics.file


def pinned_digest(statistics: Statistics) -> str:
    """Of the numbers as the file has them: a rare range comes from the data."""
    return digest(StoredStatistics.of(without_rare_ranges(statistics)).model_dump())


def owner_of(dataset: BoundDataset) -> Owner:
    embodiment = dataset.robot.embodiment
    return Owner(dataset.name, embodiment.name, embodiment, digest(dataset.index.checksums), dataset.entry.location)


def pinned_statistics(dataset: BoundDataset, file: str) -> tuple[Statistics, list[str]]:
    """With notes on what is doubtful about them."""
    entry, embodiment = dataset.entry, dataset.robot.embodiment
    if not (needed := measured_parts(dataset.chain.output, embodiment.normalize)):
        return ByPart({}, {}), []
    found, notes = entry.files.statistics(file).set_for(
        owner_of(dataset), name_is_chosen=entry.name_is_chosen, has_namesakes=entry.has_namesakes
    )
    statistics = by_part_name(found.numbers, embodiment)
    changed = _changed_parts(found, dataset, needed, file)
    if found.chain and not changed:
        return statistics, notes
    outside = parts_outside(dataset, statistics)
    if changed:
        steps = f"were taken with {_steps(found.owner.embodiment)}, and {dataset.name} has {_steps(embodiment)}"
        if wrong := {key: outside[key] for key in changed if key in outside}:
            raise CotrainError(f"the statistics {steps}. They miss {shares_missed(wrong)}.", _ADVICE, file=file)
        names = listing(f"{kind} {name!r}" for kind, name in changed)
        notes.append(f"{file}: the statistics {steps}. Make sure that both give the same units for: {names}.")
    if outside:
        notes.append(
            f"{file}: the statistics miss {shares_missed(outside)} in {dataset.name}. They may be of relative actions "
            f"where it has absolute ones, or the reverse, or in other units. {_ADVICE}"
        )
    return statistics, notes


def parts_outside(dataset: BoundDataset, statistics: Statistics) -> dict[PartKey, float]:
    """The parts of which much lies outside the statistics' range, with that share. Judged on a few episodes."""
    seen, shares = glimpse(dataset), {}
    for kind, name in measured_parts(dataset.chain.output, dataset.robot.embodiment.normalize):
        part, values = statistics[kind].get(name, {}), seen[kind].get(name)
        keys = next((keys for keys in (("q01", "q99"), ("min", "max")) if set(keys) <= part.keys()), ())
        if values is None or not keys or any(part[key].shape[-1:] != values.shape[1:] for key in keys):
            continue  # binding the normaliser says what is missing
        low, high = np.atleast_2d(part[keys[0]]).min(axis=0), np.atleast_2d(part[keys[1]]).max(axis=0)
        is_judged = low < high  # a constant has a rule of its own
        slack = 1e-3 * (high - low)
        missed = ((values < low - slack) | (values > high + slack))[:, is_judged]
        if missed.size and missed.mean() > _MUCH_OUTSIDE:
            shares[kind, name] = float(missed.mean())
    return shares


def shares_missed(shares: dict[PartKey, float]) -> str:
    return listing(f"{share:.0%} of the {kind} part {name!r}" for (kind, name), share in shares.items())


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
