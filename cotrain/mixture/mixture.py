"""The whole mixture, ready to sample: its datasets, their shares, ids and statistics."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from cotrain.artifacts.processor import SavedProcessor, StoredStatistics
from cotrain.errors import CotrainError, listing
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.entries import resolve_entries
from cotrain.mixture.extras import Extra, batch_extras
from cotrain.mixture.ids import with_ids
from cotrain.mixture.likeness import mismatches
from cotrain.mixture.pinning import pinned_file
from cotrain.mixture.pooling import codec_of, covering_rare_values, pinned_pools, statistics_groups, statistics_of
from cotrain.mixture.weights import shares_of
from cotrain.recipe.mixture import Mixture, Order
from cotrain.sampling.passes import Passes
from cotrain.sampling.plan import Plan
from cotrain.sampling.shares import Shares
from cotrain.sampling.stored import StoredSet, StoredStarts
from cotrain.sampling.visits import Visits
from cotrain.sampling.windows import Starts
from cotrain.steps.codec import MotionCodec
from cotrain.steps.normalizer import Statistics

log = logging.getLogger(__name__)

Measure = Callable[[], list[Statistics]]


@dataclass
class BoundMixture:
    """Loading a state changes it in place, so that loaders which were made earlier follow."""

    recipe: Mixture
    datasets: Sequence[BoundDataset]
    shares: Shares
    statistics: Sequence[Statistics]  # for each dataset
    codecs: Sequence[MotionCodec]
    extras: Mapping[str, Extra]
    upright: bool = True  # whether videos are turned as their metadata says; not in a run begun before that was done
    stored_set: StoredSet | None = None  # the windows that it draws from, in a run from stored latents
    store_facts: dict[str, object] = field(default_factory=dict)  # for the fingerprint

    @classmethod
    def open(cls, recipe: Mixture, once: Callable[[Measure], list[Statistics]] = lambda run: run()) -> Self:
        """Opens no video. `once` may run the statistics on one rank and hand them to the others."""
        datasets = with_ids([BoundDataset.open(entry, recipe) for entry in resolve_entries(recipe)])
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
                    "%s: %d table(s) cannot be read. The first: %s", dataset.name, len(dataset.index.faults), first
                )
        extras = batch_extras(recipe.extras, {one.name: (one.schema, one.extra_columns) for one in datasets})
        shares = shares_of(datasets, recipe)

        def measure_all() -> list[Statistics]:
            found: dict[str, Statistics] = {}
            for group in (groups := statistics_groups(datasets, recipe)):
                statistics, notes = statistics_of(group, recipe)
                found |= {dataset.name: statistics for dataset in group}
                for note in notes:
                    log.warning("%s", note)
            for group in (*groups, *pinned_pools(datasets, recipe)):
                for mismatch in mismatches(group):
                    log.warning("%s %s", mismatch.message, mismatch.fix)
            pinned = [(dataset, found[dataset.name]) for dataset in datasets if pinned_file(dataset, recipe)]
            found |= covering_rare_values(pinned, recipe)
            return [found[dataset.name] for dataset in datasets]

        statistics = once(measure_all)
        if len(statistics) != len(datasets):  # the ranks differ, which all learn as they compare fingerprints
            statistics = measure_all()
        codecs = [codec_of(dataset, numbers, recipe) for dataset, numbers in zip(datasets, statistics, strict=True)]
        return cls(recipe, datasets, shares, statistics, codecs, extras)

    @cached_property
    def view_count(self) -> int:
        return max(len(dataset.robot.cameras) for dataset in self.datasets)

    @cached_property
    def training_starts(self) -> list[Starts]:
        """For each dataset."""
        stored = self.stored_set
        return [StoredStarts.thinned(one.training, stored) if stored else one.training for one in self.datasets]

    def become(self, other: "BoundMixture") -> None:
        """Take the ids and statistics of another mixture of the same recipe."""
        self.datasets, self.statistics, self.codecs = other.datasets, other.statistics, other.codecs
        self.upright = other.upright

    def probe_cameras(self) -> None:
        """Decode one frame of each camera, so that what no run could survive is refused now."""
        for dataset in self.datasets:
            _ = dataset.frame_sizes

    def plan(self, order: Order, lanes: int) -> Plan:
        kind = Passes if order == "passes" else Visits
        return kind(self.training_starts, self.shares, self.recipe.sampling, seed=self.recipe.seed, lanes=lanes)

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
        return SavedProcessor(
            robot=self.datasets[dataset].robot,
            sample_format=self.recipe.sample_format,
            statistics=StoredStatistics.of(self.statistics[dataset]),
            view_count=self.view_count,
        )
