"""The whole mixture, ready to sample: its datasets, their shares, ids and statistics."""

import io
import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Self, SupportsFloat

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from cotrain.artifacts.state import SavedProcessor, StoredStatistics
from cotrain.cache import digest
from cotrain.cached_property import cached_property
from cotrain.errors import CotrainError, listing
from cotrain.mixture.dataset import BoundDataset, held_out_by_number, held_out_together, with_ids
from cotrain.mixture.diagnostics import ALLOW_MISMATCH, mismatches, own_mismatches
from cotrain.mixture.entries import ResolvedEntry, for_each_dataset, resolve_entries, setting_up
from cotrain.mixture.extras import FPS, Extra, batch_extras
from cotrain.mixture.fine_tuning import EarlierRun
from cotrain.mixture.kept_statistics import with_kept_statistics
from cotrain.mixture.statistics import (
    borrowed,
    codec_of,
    covering_rare_values,
    lenders,
    pinned_file,
    pinned_pools,
    statistics_groups,
    statistics_of,
)
from cotrain.recipe.mixture import Mixture
from cotrain.sampling.sampler import Phase, SampleIndex, Sampler, Schedule, knots, shares_at, weights_at
from cotrain.sampling.shapes import Group, Shape, ShapeSampler
from cotrain.sampling.windows import StoredSet, WindowIndex
from cotrain.set_up_cache import once
from cotrain.steps.normalize import MotionCodec, Statistics
from cotrain.steps.space import KINDS
from cotrain.text.prompts import Prompt, template_of
from cotrain.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def recipe_weights(datasets: Sequence[BoundDataset], recipe: Mixture) -> list[Schedule]:
    """The datasets of a glob split their entry's weight by size."""
    steps = np.array([dataset.training.rows for dataset in datasets], np.float64)
    groups = np.array([dataset.entry.group for dataset in datasets])
    schedules: list[Schedule] = []
    for dataset, size in zip(datasets, steps, strict=True):
        entry = dataset.entry
        schedule = entry.schedule or {0: 1.0 if entry.weight is None else entry.weight}
        only_validates = dataset.held_out.all() and steps[groups == entry.group].any()  # as a glob's test set does
        if any(schedule.values()) and not only_validates:
            dataset.require_windows()
        if recipe.size_temperature:
            schedules.append({0: float(size / steps.max()) ** (1 / recipe.size_temperature)})
        else:
            part = float(size / max(steps[groups == dataset.entry.group].sum(), 1))
            schedules.append({position: weight * part for position, weight in schedule.items()})
    _refuse_all_zero(datasets, schedules, first=0)
    return schedules


def changed_weights(
    datasets: Sequence[BoundDataset], schedules: Sequence[Schedule], changes: Mapping[int, SupportsFloat], first: int
) -> list[Schedule]:
    """For the positions from `first` on, with a level weight for each dataset whose index is among `changes`."""
    changed = list(schedules)
    for index, given in changes.items():
        weight = float(given) if isinstance(given, SupportsFloat) else math.nan
        if not 0 <= weight < math.inf:
            raise CotrainError(f"The weight of {datasets[index].name} is {given!r}.", "Give a number from 0.")
        if weight:
            datasets[index].require_windows()
        changed[index] = {0: weight}
    _refuse_all_zero(datasets, changed, first)
    return changed


def _refuse_all_zero(datasets: Sequence[BoundDataset], schedules: Sequence[Schedule], first: int) -> None:
    positions = np.maximum(knots(schedules), first)
    is_empty = ~weights_at(schedules, positions).any(axis=1)
    if is_empty.any():
        names = listing(dataset.name for dataset in datasets)
        where = f" at position {positions[is_empty][0]}" if len(positions) > 1 else ""
        raise CotrainError(f"The weights of {names} are all zero{where}.", "Give one a `weight` above 0.")


def _refuse_other_spellings(datasets: Sequence[BoundDataset], recipe: Mixture) -> None:
    """A place that robots share must mean one thing."""
    for kind in KINDS:
        for name in getattr(recipe, f"{kind}_space"):
            parts = {one.name: one.chain.output[kind][name] for one in datasets if name in one.chain.output[kind]}
            if len(holders := {part.rotation: dataset for dataset, part in parts.items() if part.rotation}) > 1:
                spellings = listing(f"{spelling} in {dataset}" for spelling, dataset in holders.items())
                raise CotrainError(f"In `{kind}_space`, {name!r} is {spellings}.", "Give them one `rotation` step.")


@dataclass
class BoundMixture:
    """Loading a state changes it in place, so that loaders which were made earlier follow."""

    recipe: Mixture
    datasets: Sequence[BoundDataset]
    weights: Sequence[Schedule]  # for each dataset, from the recipe
    statistics: Sequence[Statistics]  # for each dataset
    codecs: Sequence[MotionCodec]
    extras: Mapping[str, Extra]
    stored_set: StoredSet | None = None  # the windows that it draws from, in a run from stored latents
    store_facts: dict[str, object] = field(default_factory=dict)  # for the fingerprint
    commits: Mapping[str, str] = field(default_factory=dict)  # by hub address, with the revision that the recipe names
    holds_out_by_number: bool = False  # in a run or a store that was begun before episodes had names

    @classmethod
    def open(cls, recipe: Mixture, *, videos: bool = True) -> "BoundMixture":
        """Opens no video. Without `videos`, none is downloaded or indexed either."""
        with setting_up(recipe) as answers:
            mixture: BoundMixture = cls._opened(recipe, videos=videos)
            if recipe.fine_tune_from:
                earlier = EarlierRun.read(recipe.fine_tune_from)
                earlier.refuse_other_robots(mixture.datasets, mixture.recipes, mixture.statistics)
                mixture, notes = with_kept_statistics(mixture, earlier.statistics, may_have_changed=True)
                for note in notes:
                    log.warning("%s", note)
            return replace(mixture, commits={name: one for name, one in answers.of_kind("commit").items() if one})

    @classmethod
    def _opened(cls, recipe: Mixture, *, videos: bool) -> Self:
        settings = digest(recipe.model_dump(mode="json"), videos)

        def opened(entry: ResolvedEntry) -> BoundDataset:
            """Rank 0's serves all ranks if it is remote. A path on disk may mean other files on another machine."""
            own = partial(BoundDataset.open, entry, recipe, videos=videos)
            return once("dataset", f"{entry.name} {settings}", own, keep=lambda dataset: dataset.is_remote)

        datasets = with_ids(held_out_together(for_each_dataset(recipe, opened, resolve_entries(recipe))))
        by_fraction = [dataset for dataset in datasets if dataset.entry.validation_episodes is None]
        if recipe.validation.fraction and by_fraction and not any(one.held_out.any() for one in datasets):
            raise CotrainError(
                f"A validation.fraction of {recipe.validation.fraction:g} holds out no episode.",
                "Raise it, list `validation_episodes`, or for many small datasets set validation.spread.",
            )
        for dataset in datasets:
            for note in dataset.notes:
                log.warning("%s: %s", dataset.name, note)
            if dataset.training.short_spans:
                log.warning(
                    "%s: %d episode(s) or instruction span(s) are too short for a window and are %s.",
                    *(dataset.name, dataset.training.short_spans, dataset.shape.short_treatment),
                )
            if dataset.index.faults:
                first = next(iter(dataset.index.faults.values()))
                log.warning(
                    "%s: %d episode(s) cannot be read, and give no samples. The first: %s",
                    *(dataset.name, len(dataset.index.faults), first),
                )
        extras = batch_extras(recipe.extras, {one.name: (one.schema, one.extra_columns) for one in datasets})
        _refuse_other_spellings(datasets, recipe)
        weights = recipe_weights(datasets, recipe)

        def measure_all() -> list[Statistics]:
            found: dict[str, Statistics] = {}
            for group in (groups := statistics_groups(datasets, recipe)):
                statistics, notes = statistics_of(group, recipe)
                found |= {dataset.name: statistics for dataset in group}
                for note in notes:
                    log.warning("%s", note)
            pools = (*groups, *pinned_pools(datasets, recipe))
            for mismatch in chain(*map(own_mismatches, datasets), *map(mismatches, pools)):
                if mismatch.is_fault and not recipe.statistics.allow_mismatch:
                    raise CotrainError(mismatch.message, f"{mismatch.fix} {ALLOW_MISMATCH}")
                log.warning("%s %s", mismatch.message, mismatch.fix)
            pinned = [(one, found[one.name]) for one in datasets if one.name in found and pinned_file(one, recipe)]
            found |= covering_rare_values(pinned, recipe)
            found |= {
                borrower.name: borrowed(borrower, found[lender.name], recipe)
                for borrower, lender in lenders(datasets, recipe)
            }
            return [found[dataset.name] for dataset in datasets]

        statistics = once("statistics", "", measure_all)
        if len(statistics) != len(datasets):  # the ranks differ, which all learn as they compare fingerprints
            statistics = measure_all()
        codecs = [codec_of(dataset, numbers, recipe) for dataset, numbers in zip(datasets, statistics, strict=True)]
        return cls(recipe, datasets, weights, statistics, codecs, extras)

    @cached_property
    def recipes(self) -> list[Mixture]:
        """For each dataset, with its own canvas and blocks."""
        return [self.recipe.for_entry(dataset.entry) for dataset in self.datasets]

    @cached_property
    def groups(self) -> list[Group]:
        """Of the training windows, for batching by shape."""
        return [
            Group(number, Shape(recipe.video.height, recipe.video.width, blocks), part, part.steps / starts.steps)
            for number, (recipe, starts) in enumerate(zip(self.recipes, self.training_starts, strict=True))
            for blocks, part in enumerate(starts.by_real_blocks(self.datasets[number].index), start=1)
            if part.steps
        ]

    @property
    def shapes(self) -> str:
        """Those that batching by shape gives, each with its share of the batches."""
        shares: dict[Shape, float] = defaultdict(float)
        for group in (group for group in self.groups if self.mean_shares[group.dataset]):
            shares[group.shape] += self.mean_shares[group.dataset] * group.share
        listed = ", ".join(f"{shape} ({shares[shape]:.1%})" for shape in sorted(shares, reverse=True))
        return f"Batches come in {len(shares)} shape(s): {listed}."

    @cached_property
    def view_count(self) -> int:
        return max(len(dataset.robot.cameras) for dataset in self.datasets)

    @cached_property
    def has_gaps(self) -> bool:
        return any(dataset.robot.embodiment.has_gaps for dataset in self.datasets)

    @cached_property
    def raw_state_width(self) -> int:
        """A state may be wider before its steps than the model's is."""
        widths = [len(dataset.chain.spaces[0].dimensions("state")) for dataset in self.datasets]
        return max(self.recipe.max_state_dim, *widths)

    @cached_property
    def training_starts(self) -> list[WindowIndex]:
        """For each dataset."""
        stored = self.stored_set
        return [dataset.training.thinned(stored) if stored else dataset.training for dataset in self.datasets]

    @cached_property
    def mean_shares(self) -> list[float]:
        """For each dataset, over the corners of the recipe's schedules. It is 0 only for one that is never drawn."""
        return shares_at(self.weights, knots(self.weights)).mean(axis=0).tolist()

    @cached_property
    def reads_remotely(self) -> bool:
        return any(dataset.is_remote for dataset in self.datasets)

    def drawing_from(self, stored: StoredSet) -> Self:
        """With only the windows of a store."""
        if stored.late_starts:
            return replace(self, stored_set=stored)
        mixture = self.split_by_number()
        return replace(mixture, datasets=[one.without_late_starts() for one in mixture.datasets], stored_set=stored)

    def split_by_number(self) -> Self:
        """Holding out what the fraction picks by episodes' numbers, so that none which was trained on validates."""
        if self.holds_out_by_number:
            return self
        datasets = held_out_by_number(self.datasets)
        return replace(self, datasets=datasets, weights=recipe_weights(datasets, self.recipe), holds_out_by_number=True)

    def become(self, other: "BoundMixture") -> None:
        """Take the ids, statistics and commits of another mixture of the same recipe."""
        self.__dict__ = dict(vars(other))

    def probe_cameras(self) -> None:
        """Decode one frame of each camera, so that what no run could survive is refused now."""
        for_each_dataset(self.recipe, lambda dataset: dataset.frame_formats, self.datasets)

    def check_templates(self, tokenizer: Tokenizer) -> None:
        """Now, since a schedule may put a dataset's first sample weeks away."""
        for dataset in self.datasets:
            template = template_of(dataset.robot.embodiment)
            if fields := sorted(set(re.findall(r"\{\w+\}", template)) - {"{instruction}"}):
                cause = f"{dataset.name}: its template has {listing(fields)}, beside {{instruction}} and {{fps}}."
                raise CotrainError(cause, "Write the words out in the embodiment's `prompt`.", dataset=dataset.name)
            try:
                tokenizer.encode(Prompt(template, ""))
            except CotrainError as error:
                raise error.within(dataset.name, dataset=dataset.name) from None

    def sampler(self, phases: Sequence[Phase] = ()) -> Sampler:
        """By default with the recipe's weights."""
        phases = phases or [Phase.first(self.weights)]
        if self.recipe.batching == "mixed":
            return Sampler(self.training_starts, phases, self.recipe.seed)
        return ShapeSampler(self.training_starts, self.groups, phases, self.recipe.seed)

    def blocks_of(self, index: SampleIndex) -> int:
        """That a sample has in its batch."""
        dataset = self.datasets[index.dataset]
        if self.recipe.batching == "mixed":
            return dataset.shape.window.blocks
        return index.filler_blocks or dataset.real_blocks(index.episode, index.start)

    def shape_of(self, index: SampleIndex) -> Shape:
        video = self.recipes[index.dataset].video
        return Shape(video.height, video.width, self.blocks_of(index))

    def stand_in(self, index: SampleIndex, attempt: int) -> SampleIndex:
        """For a bad window: one of its dataset and its shape, or in evaluation a filler."""
        blocks, starts = self.blocks_of(index), self.training_starts[index.dataset]
        if not index.is_training:
            return SampleIndex.filler(index.dataset, blocks)
        if self.recipe.batching == "by_shape":
            starts = next(
                one.starts for one in self.groups if (one.dataset, one.shape.blocks) == (index.dataset, blocks)
            )
        return index.stand_in(starts, self.recipe.seed, attempt)

    def index_of(self, dataset: int | str) -> int:
        names = [dataset.name for dataset in self.datasets]
        if dataset in names:
            return names.index(str(dataset))
        if isinstance(dataset, str) or not 0 <= dataset < len(names):
            raise CotrainError(
                f"There is no dataset {dataset!r}.", f"Choose by index, from 0, or by name: {listing(names)}."
            )
        return int(dataset)

    def saved_processor(self, dataset: int) -> SavedProcessor:
        robot = self.datasets[dataset].robot
        normalize = robot.embodiment.normalize.with_changes(full_reach=False)
        return SavedProcessor(
            robot=robot.with_changes(embodiment=robot.embodiment.with_changes(normalize=normalize)),
            sample_format=self.recipes[dataset].sample_format,
            statistics=StoredStatistics.of(self.statistics[dataset]),
            view_count=self.view_count,
            masks_history=self.has_gaps,
            gives_fps=FPS in self.recipe.extras,
        )


def overview(recipe: Mixture, mixture: BoundMixture | None) -> str:
    window, video = recipe.window, recipe.video
    shape = f"{window.frames} frames of {video.height}x{video.width} and {window.actions} actions a sample"
    table = as_text(mixture_rows(mixture) if mixture else _recipe_rows(recipe))
    removals = [f"{one.name}: {removal}." for one in (mixture.datasets if mixture else ()) for removal in one.curation]
    commits = [f"{name} is commit {commit}." for name, commit in (mixture.commits if mixture else {}).items()]
    shape = mixture.shapes if mixture and recipe.batching == "by_shape" else shape
    return "\n".join([shape, table, *removals, *commits])


def mixture_rows(mixture: BoundMixture) -> list[list[str]]:
    """A heading, then a row for each dataset."""
    rows = [
        ["dataset", "embodiment", "id", "share", "episodes", "held out", "windows", "fps", "views", "state", "action"]
    ]
    first, last = shares_at(mixture.weights, [0, knots(mixture.weights)[-1]])
    for dataset, before, after in zip(mixture.datasets, first, last, strict=True):
        embodiment, space = dataset.robot.embodiment, dataset.chain.output
        share = f"{before:.1%}" if abs(before - after) < 5e-4 else f"{before:.1%} -> {after:.1%}"
        counts = [len(dataset.held_out), int(dataset.held_out.sum()), dataset.training.count]
        sizes = [len(dataset.robot.cameras), len(space.dimensions("state")), len(space.dimensions("action"))]
        numbers = [*(f"{count:,}" for count in counts), f"{dataset.robot.steps_per_second:g}", *map(str, sizes)]
        rows.append([dataset.name, embodiment.name, str(embodiment.id), share, *numbers])
    return rows


def _recipe_rows(recipe: Mixture) -> list[list[str]]:
    """What can be said before any dataset is opened."""
    rows = [["path", "embodiment", "weight"]]
    for entry in recipe.datasets:
        weight = (
            "by size"
            if recipe.size_temperature
            else entry.schedule or f"{1 if entry.weight is None else entry.weight:g}"
        )
        rows.append([entry.path, str(getattr(entry.embodiment, "name", entry.embodiment or "inferred")), str(weight)])
    return rows


def as_text(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns. Cells come from datasets, so they are never read as markup."""
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*map(Text, row))
    Console(file=(text := io.StringIO()), width=10**6, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
