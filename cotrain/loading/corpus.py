"""The whole mixture, ready to sample: its datasets, their shares, ids and statistics."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from cotrain.cache import digest
from cotrain.errors import CotrainError, listing
from cotrain.loading.selection import members_of
from cotrain.loading.source import Source
from cotrain.recipe.embodiment import Embodiment
from cotrain.recipe.mixture import Mixture
from cotrain.recipe.robot import stable_id
from cotrain.recipe.section import plain
from cotrain.sampling.plan import Plan
from cotrain.sampling.shares import Shares
from cotrain.serving.saved import SavedProcessor, StoredStatistics
from cotrain.statistics.measuring import measure
from cotrain.statistics.pinned import read_statistics
from cotrain.steps.normalizer import Statistics, needs_statistics
from cotrain.steps.space import KINDS, ByPart
from cotrain.transforms.motion import MotionCodec

log = logging.getLogger(__name__)

Measure = Callable[[], list[Statistics]]


@dataclass(frozen=True)
class Corpus:
    recipe: Mixture
    sources: Sequence[Source]
    shares: Shares
    statistics: Sequence[Statistics]  # for each source
    codecs: Sequence[MotionCodec]

    @classmethod
    def open(cls, recipe: Mixture, once: Callable[[Measure], list[Statistics]] = lambda run: run()) -> Self:
        """Opens no video. `once` may run the statistics on one rank and hand them to the others."""
        sources = with_ids([Source.open(member, recipe) for member in members_of(recipe)])
        for source in sources:
            for note in source.notes:
                log.warning("%s: %s", source.name, note)
            if source.training.short_spans:
                log.warning(
                    "%s: %d episode(s) or instruction span(s) are too short for a window and are %s.",
                    *(source.name, source.training.short_spans, source.shape.fate_of_short),
                )
            if source.reader.index.faults:
                first = next(iter(source.reader.index.faults.values()))
                log.warning(
                    "%s: %d table(s) cannot be read. The first: %s", source.name, len(source.reader.index.faults), first
                )
        shares = shares_of(sources, recipe)

        def measure_all() -> list[Statistics]:
            found: dict[str, Statistics] = {}
            for group in statistics_groups(sources, recipe):
                statistics, notes = statistics_of(group, recipe)
                found |= {source.name: statistics for source in group}
                for note in notes:
                    log.warning("%s", note)
            return [found[source.name] for source in sources]

        statistics = once(measure_all)
        codecs = [codec_of(source, numbers, recipe) for source, numbers in zip(sources, statistics, strict=True)]
        return cls(recipe, sources, shares, statistics, codecs)

    @property
    def view_count(self) -> int:
        return max(len(source.robot.cameras) for source in self.sources)

    def probe_cameras(self) -> None:
        """Decode one frame of each camera, so that what no run could survive is refused now."""
        for source in self.sources:
            _ = source.frame_sizes

    def plan(self, lanes: int) -> Plan:
        starts = [source.training for source in self.sources]
        return Plan(starts, self.shares, self.recipe.sampling, seed=self.recipe.seed, lanes=lanes)

    def place_of(self, dataset: int | str) -> int:
        names = [source.name for source in self.sources]
        if dataset in names:
            return names.index(str(dataset))
        if isinstance(dataset, str) or not 0 <= dataset < len(names):
            raise CotrainError(
                f"There is no dataset {dataset!r}. Choose by place, from 0, or by name: {listing(names)}."
            )
        return int(dataset)

    def saved_processor(self, dataset: int) -> SavedProcessor:
        return SavedProcessor(
            robot=self.sources[dataset].robot,
            sample_format=self.recipe.sample_format,
            statistics=StoredStatistics.of(self.statistics[dataset]),
            view_count=self.view_count,
        )


def embodiment_identity(source: Source) -> str:
    """Equal for datasets of one embodiment. Inferred ones are the same if all that can be seen of them is."""
    embodiment, columns = source.robot.embodiment, source.dataset.schema.columns
    if (written := source.member.entry.embodiment) is not None:
        # Recipes written in place with no name may be different robots, however alike their widths.
        is_nameless = isinstance(written, Embodiment) and "name" not in written.model_fields_set
        return digest(plain(written)) if is_nameless else embodiment.name
    parts = [(part.name, part.width) for part in (*embodiment.state, *embodiment.action)]
    names = [columns[column].dimension_names for column in source.robot.column_widths]
    return digest(embodiment.name, parts, names, sorted(view.name for view in embodiment.listed_views))


def with_ids(sources: Sequence[Source]) -> list[Source]:
    """Give an id to each embodiment that has none."""
    taken = {source.robot.embodiment.id for source in sources if source.robot.embodiment.id is not None}
    ids: dict[str, int] = {}
    for identity in sorted({embodiment_identity(source) for source in sources if source.robot.embodiment.id is None}):
        ids[identity] = stable_id(identity, {*taken, *ids.values()})
    numbered = []
    for source in sources:
        if (embodiment := source.robot.embodiment).id is None:
            embodiment = embodiment.with_changes(id=ids[embodiment_identity(source)])
        numbered.append(replace(source, robot=source.robot.with_changes(embodiment=embodiment)))
    return numbered


def shares_of(sources: Sequence[Source], recipe: Mixture) -> Shares:
    """The members of a glob split their entry's weight by size."""
    steps = np.array([source.training.steps for source in sources], np.float64)
    groups = np.array([source.member.group for source in sources])
    schedules = []
    for source, size in zip(sources, steps, strict=True):
        entry = source.member.entry
        schedule = entry.schedule or {0: 1.0 if entry.weight is None else entry.weight}
        if any(schedule.values()):
            source.require_windows()
        if recipe.size_temperature:
            schedules.append({0: float(size / steps.max()) ** (1 / recipe.size_temperature)})
        else:
            part = size / max(steps[groups == source.member.group].sum(), 1)
            schedules.append({position: weight * part for position, weight in schedule.items()})
    return Shares.of(schedules, [source.name for source in sources])


def statistics_groups(sources: Sequence[Source], recipe: Mixture) -> list[list[Source]]:
    """Datasets share statistics where the same embodiment gives the normaliser the same parts."""
    groups: dict[object, list[Source]] = defaultdict(list)
    for source in sources:
        alone = recipe.statistics.share == "dataset" or pinned_file(source, recipe)
        steps = [step.model_dump() for step in source.robot.embodiment.steps]
        shapes = [[(name, part.dimensions) for name, part in source.chain.output[kind].items()] for kind in KINDS]
        groups[source.name if alone else (embodiment_identity(source), digest(steps, shapes))].append(source)
    return list(groups.values())


def pinned_file(source: Source, recipe: Mixture) -> str | None:
    return source.member.entry.statistics or recipe.statistics.file


def statistics_of(group: Sequence[Source], recipe: Mixture) -> tuple[Statistics, list[str]]:
    """With notes on what was left out of them."""
    first, space = group[0], group[0].chain.output
    if not (space.state or space.action) or not any(source.ordinary_spans.any() for source in group):
        return ByPart({}, {}), []
    if file := pinned_file(first, recipe):
        is_needed = needs_statistics(space, first.robot.embodiment.normalize)
        return read_statistics(file, first.name, first.robot.embodiment) if is_needed else ByPart({}, {}), []
    tables = [one for one in (source.tables() for source in group) if len(one.episodes)]
    if not tables:
        raise CotrainError(
            f"{first.member.path}: every episode is held out, so there is nothing to take statistics from. "
            "Add a training dataset of its embodiment, or pin them with `statistics`."
        )
    return measure(tables, recipe.statistics)


def codec_of(source: Source, statistics: Statistics, recipe: Mixture) -> MotionCodec:
    try:
        return MotionCodec.bind(source.robot.embodiment, statistics, recipe.window.block_steps)
    except CotrainError as error:
        raise CotrainError(f"{pinned_file(source, recipe) or source.member.path}, for {source.name}: {error}") from None
