"""Open a dataset with only the episodes and starts that its entry in the recipe keeps, and say what was removed."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cotrain.errors import CotrainError, listing
from cotrain.formats.dataset import Dataset
from cotrain.formats.opening import open_dataset
from cotrain.formats.reader import Reader
from cotrain.mixture.conditions import failing_episodes, needs_only_fields
from cotrain.mixture.entries import ResolvedEntry, chosen_episodes, held_out_episodes
from cotrain.mixture.idle import idle_starts
from cotrain.recipe.curation import SkipIdle
from cotrain.recipe.mixture import Mixture
from cotrain.recipe.robot import Robot
from cotrain.sampling.shuffling import golden_fraction
from cotrain.sampling.windows import Starts, WindowShape


@dataclass(frozen=True)
class Removal:
    key: str  # of the recipe
    count: int
    total: int
    unit: str

    def __str__(self) -> str:
        return f"{self.key} removes {self.count:,} of {self.total:,} {self.unit}"


@dataclass(frozen=True)
class Selection:
    dataset: Dataset
    held_out: np.ndarray  # bool [E]
    removals: tuple[Removal, ...]


def select(entry: ResolvedEntry, recipe: Mixture, instructions_of: Callable[[Dataset], Sequence[str]]) -> Selection:
    """`instructions_of` gives the sources of text that `where.task` looks at."""
    only_lists = needs_only_fields(entry.where or {})
    dataset, listed, chosen = _opened(entry, recipe, without=np.empty(0, np.int64), only_lists=only_lists)
    ids = dataset.ids
    held_out = _held_out(entry, recipe, ids)
    keys = [f"`{key}`" for key in ("episodes", "exclude_episodes") if getattr(entry, key)]
    removals = [Removal(" with ".join(keys), listed - chosen, listed, "episodes")] if keys else []
    if entry.excluded_paths:
        removals.insert(
            0, Removal("`exclude_paths`", *entry.excluded_paths, f"matches of {recipe.datasets[entry.group].path}")
        )
    if not entry.where:
        return Selection(dataset, held_out, tuple(removals))

    try:
        failing = failing_episodes(dataset, ids, entry.where, () if only_lists else instructions_of(dataset))
    except CotrainError as error:
        raise error if error.file else error.within(entry.path) from None
    by_field = [Removal(f"`where.{name}`", int(fails.sum()), len(ids), "episodes") for name, fails in failing.items()]
    if (removed := np.logical_or.reduce(list(failing.values()))).all():
        raise CotrainError(f"no episode is left: {listing(by_field)}.", "Loosen `where`.", file=entry.path)
    if removed.any() or only_lists:  # afresh, so that no table or video of the others is read
        dataset = _opened(entry, recipe, without=ids[removed])[0]
    return Selection(dataset, held_out[~removed], (*removals, *by_field))


def without_idle_starts(reader: Reader, robot: Robot, rule: SkipIdle, shape: WindowShape) -> tuple[Reader, Removal]:
    index = reader.index
    rows = max(1, round((rule.steps or shape.window.block_steps) * shape.rows_per_step))
    barred = dict(index.barred_starts)
    for episode, starts in idle_starts(reader, robot, rule, rows).items():
        barred[episode] = np.union1d(barred.get(episode, starts), starts)
    thinned = replace(index, barred_starts=barred)
    before, after = (Starts.of(one, np.ones(len(index.ids), bool), shape).count for one in (index, thinned))
    barred_by = f"{reader.barred_by} with `skip_idle`" if index.barred_starts else "`skip_idle`"
    return replace(reader, index=thinned, barred_by=barred_by), Removal(
        "`skip_idle`", before - after, before, "windows"
    )


def _opened(
    entry: ResolvedEntry, recipe: Mixture, without: np.ndarray, *, only_lists: bool = False
) -> tuple[Dataset, int, int]:
    """With how many episodes it lists, and how many of them the entry's lists choose."""
    counts: list[int] = []

    def choose(ids: np.ndarray) -> np.ndarray:
        chosen = chosen_episodes(entry, ids)
        counts[:] = len(ids), int(chosen.sum())
        return chosen & ~np.isin(ids, without)

    patience, rate = recipe.on_error.retry_seconds, entry.rate or recipe.window.rate
    dataset = open_dataset(
        entry.path,
        entry.revision,
        choose,
        patience,
        stream=entry.stream,
        format=entry.format,
        fps=entry.fps,
        options=entry.options,
        rate=None if rate == "native" else rate,
        needs_footage=not recipe.precomputed.latents,
        only_lists=only_lists,
    )
    return dataset, counts[0], counts[1]


def _held_out(entry: ResolvedEntry, recipe: Mixture, ids: np.ndarray) -> np.ndarray:
    validation = recipe.validation
    if not validation.spread or entry.validation_episodes is not None:
        return held_out_episodes(entry, validation.fraction, ids)
    salt = zlib.crc32(entry.name.encode(errors="replace"))
    held_out = golden_fraction(ids + salt) < validation.fraction
    return held_out & ~held_out.all()  # a dataset keeps something to train on
