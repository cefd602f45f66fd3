"""One dataset of the mixture: opened, matched to its embodiment, and given an id."""

import math
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from cotrain.arrays import evenly
from cotrain.cache import digest
from cotrain.cached_property import cached_property
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.formats.base import Columns, Schema
from cotrain.formats.episode_index import EpisodeIndex
from cotrain.formats.reader import Dataset, Reader
from cotrain.mixture.bind import bind, has_own_units
from cotrain.mixture.curation import balance_groups, curated
from cotrain.mixture.entries import ResolvedEntry, check_shared_cache
from cotrain.mixture.extras import extra_columns
from cotrain.mixture.inference import infer_embodiment, refuse_unused_numbers
from cotrain.mixture.select import Removal, picked_by_number, select
from cotrain.mixture.splits import evaluation_splits, frame_groups, whole_held_out
from cotrain.recipe.embodiment import PSEUDO_ACTION_COLUMNS, Embodiment, Normalization, Robot, stable_id
from cotrain.recipe.loading import load_embodiment
from cotrain.recipe.mixture import Mixture
from cotrain.recipe.section import plain
from cotrain.sampling.windows import WindowIndex, WindowRows, WindowShape
from cotrain.set_up_cache import once
from cotrain.statistics.compute import StatisticsInput
from cotrain.steps.base import Chain
from cotrain.steps.normalize import dimension_modes, places_in
from cotrain.steps.space import KINDS
from cotrain.storage.base import LfsPointer
from cotrain.text.instructions import (
    Instruction,
    Paraphrases,
    markers_of,
    read_paraphrases,
    usable_instructions,
    wording_key,
)
from cotrain.video.frames import Frames, Orientation, YuvMatrix

_MUCH = 0.2  # of a dataset's rows

_CAMERA_PROBES = 8


def window_notes(training: WindowIndex, robot: Robot, fps: float) -> Iterator[str]:
    shape, window = training.shape, training.shape.window
    if training.short_share > _MUCH and window.short == "drop" and (window.min_blocks or window.blocks) > 1:
        yield (
            f"{training.short_share:.0%} of its rows are in episodes or instruction spans that are too short for a "
            "window, and are left out. With `window.min_blocks: 1`, a window may start wherever one block remains."
        )
    if shape.falls_between_rows and not window.interpolate and any(part.absolute for part in robot.embodiment.action):
        yield (
            f"{robot.steps_per_second:g} steps a second do not divide its {fps:g} fps. Each step takes the nearest "
            "row, so smooth motion advances unevenly. Set `window.interpolate: true`, or a rate that divides the fps."
        )


def paraphrase_notes(paraphrases: Paraphrases, index: EpisodeIndex) -> Iterator[str]:
    if not paraphrases:
        return
    usable = (one for text in range(len(index.text_offsets) - 1) for one in usable_instructions(index.texts(text)))
    texts = dict.fromkeys(one.text for one in usable if one.text)
    if not any(wording_key(text) in paraphrases for text in texts):
        yield f"`paraphrases` has none for any of its instructions, such as: {listing(map(repr, texts), 3)}."


@dataclass(frozen=True)
class FrameFormat:
    """How a camera's decoded frames lie in memory."""

    height: int
    width: int
    nbytes: int  # of one
    yuv: YuvMatrix | None
    upright: Orientation

    @classmethod
    def of(cls, frames: Frames) -> Self:
        clip = frames.clip
        return cls(clip.height, clip.width, clip.pixels.shape[1], clip.yuv, frames.upright)


@dataclass(frozen=True)
class BoundDataset:
    entry: ResolvedEntry
    reader: Reader
    robot: Robot
    chain: Chain
    held_out: np.ndarray  # bool [E]
    training: WindowIndex
    validation: WindowIndex
    notes: tuple[str, ...]
    removals: tuple[Removal, ...]
    extra_columns: Mapping[str, str]  # by name in the recipe's `extras`
    paraphrases: Paraphrases
    asked_out: np.ndarray  # bool [E]: those that the recipe's own list names, or its fraction by their numbers
    picked_by_number: Mapping[str, list[str]]  # for the state, which notices numbers that have shifted
    tasks: np.ndarray | None  # int64 [S]: the groups that `balance` evens out

    @classmethod
    def open(cls, entry: ResolvedEntry, recipe: Mixture, *, videos: bool = True) -> Self:
        """Reads metadata and, unless they are cached, the tables. Opens no video."""
        try:
            return cls._opened(entry, recipe, videos=videos)
        except CotrainError as error:
            raise error.about(dataset=entry.name) from error.__cause__

    @classmethod
    def _opened(cls, entry: ResolvedEntry, recipe: Mixture, *, videos: bool) -> Self:
        recipe = recipe.for_entry(entry)
        check_shared_cache(recipe, entry)
        selection = select(entry, recipe, lambda dataset: _bound(entry, dataset, recipe)[0].instructions)
        dataset, removals = selection.dataset, selection.removals
        robot, chain, notes = _bound(entry, dataset, recipe)
        rows_per_step = dataset.schema.fps / robot.steps_per_second
        ahead = max(robot.embodiment.aheads.values(), default=0)
        actionless = max(math.ceil(ahead * rows_per_step), bool(robot.action) and -1 in dataset.schema.filler_actions)
        shape = WindowShape.of(recipe.window, rows_per_step, actionless)
        with _about(entry):
            _check_per_horizon(shape, robot, chain, recipe)
            extras = extra_columns(recipe.extras, entry.extra_columns, dataset.schema)
        cameras = list(dict.fromkeys(filter(None, robot.cameras))) if videos else []
        known = dataset.schema.columns
        labels = [name for name in PSEUDO_ACTION_COLUMNS.values() if name in known and known[name].is_sparse]
        columns = list(dict.fromkeys([*robot.column_widths, *extras.values(), *labels]))
        reader = dataset.reader(cameras=cameras, columns=columns, texts=robot.instructions)
        reader = replace(reader, trusts_video_times=entry.trust_video_times)
        index, held_out = reader.index, whole_held_out(entry, reader, selection.held_out)
        if index.faults and len(index.faults) == np.count_nonzero(index.lengths):
            first = next(iter(index.faults.values()))
            raise CotrainError(
                f"no episode's table can be read. The first: {first.cause}", first.advice, file=entry.path
            )
        with _about(entry):
            reader, by_row = curated(reader, entry, robot, shape)
            tasks = balance_groups(reader, entry.balance) if entry.balance else None
        index, removals = reader.index, (*removals, *by_row)
        training, validation = _starts(entry, index, held_out, shape, tasks, late_starts=True)
        paraphrases = read_paraphrases(entry.paraphrases, entry.files.retry_seconds)

        notes += [*window_notes(training, robot, dataset.schema.fps), *paraphrase_notes(paraphrases, index)]
        is_split = recipe.validation.fraction and entry.validation_episodes is None and not recipe.validation.spread
        if is_split and not held_out.any():
            notes.append(
                "validation.fraction holds out none of its episodes. Raise it, list `validation_episodes`, or for "
                "many small datasets set validation.spread."
            )
        said = (*selection.notes, *reader.notes, *notes)
        bound = cls(
            entry,
            reader,
            robot,
            chain,
            held_out,
            training,
            validation,
            said,
            removals,
            extras,
            paraphrases,
            selection.held_out_by_number,
            picked_by_number(entry, reader.format),
            tasks,
        )
        if bound.ordinary_spans.any():
            return bound
        # Every state and action will be replaced, so there is nothing to measure and nothing to normalise.
        embodiment = robot.embodiment.with_changes(normalize=Normalization(default="none"))
        return replace(bound, robot=robot.with_changes(embodiment=embodiment))

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def is_remote(self) -> bool:
        """Whether it is read by requests, which give every machine the same."""
        return self.reader.format.storage.is_remote

    @property
    def index(self) -> EpisodeIndex:
        return self.reader.index

    @property
    def schema(self) -> Schema:
        return self.reader.schema

    @property
    def shape(self) -> WindowShape:
        return self.training.shape

    @property
    def interpolates(self) -> bool:
        return self.shape.window.interpolate and self.shape.falls_between_rows

    @property
    def borrows_statistics(self) -> bool:
        """Whether its actions are a model's, and are normalised as the real robot's are."""
        return has_own_units(self.robot.embodiment, self.schema)

    @property
    def curation(self) -> list[str]:
        """What each key of its entry did."""
        said = list(map(str, self.removals))
        if self.entry.balance and self.training.count:
            count, before, after = self.training.balance
            said.append(
                f"`balance` takes the largest of {count:,} groups from {before:.0%} to {after:.0%} of the samples"
            )
        return said

    @cached_property
    def pseudo_action_columns(self) -> list[str]:
        return [column for column in PSEUDO_ACTION_COLUMNS.values() if column in self.schema.columns]

    @cached_property
    def frame_formats(self) -> dict[str, FrameFormat]:
        """By camera, from the first of a few episodes that can be read. A required camera with none is an error."""
        if not self.is_remote:
            return self._probed_frame_formats()
        return once("frame formats", digest(self.index.files_digest, self.robot.cameras), self._probed_frame_formats)

    def _probed_frame_formats(self) -> dict[str, FrameFormat]:
        filled = np.flatnonzero(self.index.lengths * self.index.is_readable)
        probes = filled[evenly(len(filled), _CAMERA_PROBES)].tolist()
        formats = {}
        for view, camera in zip(self.robot.embodiment.listed_views, self.robot.cameras, strict=True):
            faults: list[DataFault] = []
            for episode in probes if camera else []:
                try:
                    frames = self.reader.track(episode, str(camera)).read(np.zeros(1, np.int64))
                except LfsPointer:
                    raise
                except DataFault as fault:
                    faults.append(fault)
                else:
                    formats[str(camera)] = FrameFormat.of(frames)
                    break
            if len(faults) == len(probes) and not view.optional:
                raise CotrainError(
                    f"{self.name}: {camera} cannot be read in any of the {len(probes)} episode(s) tried. "
                    f"The first: {faults[0].cause}",
                    faults[0].advice,
                    dataset=self.name,
                )
        return formats

    def holding_out(self, held_out: np.ndarray) -> Self:
        """`held_out` is bool [E]."""
        if np.array_equal(held_out, self.held_out):
            return self
        training, validation = _starts(self.entry, self.index, held_out, self.shape, self.tasks, late_starts=True)
        return replace(self, held_out=held_out, training=training, validation=validation)

    def without_late_starts(self) -> Self:
        training, validation = _starts(self.entry, self.index, self.held_out, self.shape, self.tasks, late_starts=False)
        return replace(self, training=training, validation=validation)

    def held_out_windows(self, most: int) -> list[tuple[int, int]]:
        """(episode, start). Unreadable episodes go only after the thinning, so that they move no other window."""
        return [(episode, start) for episode, start in self.validation.evenly(most) if episode not in self.index.faults]

    def window_rows(self, episode: int, start: int, goal_draw: float = 1.0) -> WindowRows:
        span_stop = self.index.span_at(episode, start)[1]
        return self.shape.rows(start, span_stop, int(self.index.lengths[episode]), goal_draw)

    def real_blocks(self, episode: int, start: int) -> int:
        """Of a window: those that start under its instruction."""
        return int(self.shape.block_starts.searchsorted(self.index.span_at(episode, start)[1] - start))

    def numbers(self, episode: int, rows: np.ndarray) -> Columns:
        """Every column in use. `rows` is int64, in any order, and may repeat."""
        names = dict.fromkeys([*self.robot.column_widths, *self.pseudo_action_columns, *self.extra_columns.values()])
        first = int(rows.min())
        columns = self.reader.numbers(episode, list(names), first, int(rows.max()) + 1)
        return {name: values.take(rows - first, axis=0) for name, values in columns.items()}

    def episode_numbered(self, number: int | str) -> int:
        """Where the index has the episode with this number, or this name."""
        ids = self.index.ids
        known = self.episode_labels(ids) if isinstance(number, str) else ids.tolist()
        if number not in known:
            raise CotrainError(f"{self.name}: has no episode {number} in use.", f"Choose from: {listing(known, 12)}.")
        return known.index(number)

    def episode_labels(self, numbers: Sequence[int] | np.ndarray) -> list[int | str]:
        """What lists and messages call these episodes: their names where they have any, and else their numbers."""
        ids = np.asarray(numbers, np.int64)
        return list(self.reader.format.episode_names(ids) or ids.tolist())

    def spans_where(self, test: Callable[[list[Instruction]], bool]) -> np.ndarray:
        """bool [S]: `test` of each span's usable instructions, tried once for each distinct text."""
        index = self.index
        distinct = range(len(index.text_offsets) - 1)
        return index.spans_with(np.array([test(usable_instructions(index.texts(text))) for text in distinct], bool))

    @cached_property
    def ordinary_spans(self) -> np.ndarray:
        """bool [S]: whether a span's own state and action can reach the model, unlike those of LAPA and DREAM."""
        index, embodiment = self.index, self.robot.embodiment
        if not self.pseudo_action_columns:
            return np.ones(len(index.span_episodes), bool)
        return self.spans_where(
            lambda usable: any(
                not markers_of(embodiment, one) & PSEUDO_ACTION_COLUMNS.keys() for one in usable or [Instruction()]
            )
        )

    def marked_spans(self, *markers: str) -> np.ndarray:
        """bool [S]: whether a span can give a sample with all these markers, such as "lapa"."""
        embodiment = self.robot.embodiment
        return self.spans_where(
            lambda usable: any(markers_of(embodiment, one) >= set(markers) for one in usable or [Instruction()])
        )

    def statistics_input(self) -> StatisticsInput:
        """What enters the statistics."""
        spans = self.index.span_episodes
        episodes = np.unique(spans[self.ordinary_spans & ~self.held_out[spans]])
        return StatisticsInput(
            self.name,
            self.reader,
            self.robot,
            self.chain,
            episodes,
            self.shape.offsets[: self.shape.window.block_steps],
            self.shape.rows_per_step,
            self.shape.block_starts if self.chain.refers_to_window else None,
        )

    def require_windows(self) -> None:
        if self.training.count:
            return
        index, needed = self.index, int(self.shape.offsets[-1]) + 1
        if self.held_out[index.lengths > 0].all() and self.held_out.any():
            cause = "every episode is held out."
            advice = "Lower validation.fraction, or shorten `validation_episodes`."
            if splits := evaluation_splits(self.entry, self.reader):
                advice += f" To train on what it declares for evaluation, set `train_on_splits: [{listing(splits)}]`."
        elif self.training.short_spans and self.shape.window.short == "drop":
            cause = (
                f"a window needs {needed} rows under one instruction, and the longest episode has "
                f"{index.lengths.max()}."
            )
            advice = "Set window.short to pad, or lower window.blocks."
        else:
            cause = f"its episodes are empty, unreadable or too short, or {self.reader.barred_by} bars every start."
            advice = "Fix that, or set its weight to 0."
        raise CotrainError(f"no usable window: {cause}", advice, file=self.entry.path, dataset=self.name)


def held_out_together(datasets: Sequence[BoundDataset]) -> list[BoundDataset]:
    """Whatever shares frames with a held-out episode, in any of the datasets, is held out too."""
    if not any(dataset.held_out.any() for dataset in datasets):
        return list(datasets)
    groups = frame_groups(np.concatenate([one.reader.format.extents(one.index.ids) for one in datasets]))
    held_out = np.isin(groups, groups[np.concatenate([dataset.held_out for dataset in datasets])])
    by_dataset = np.split(held_out, np.cumsum([len(dataset.held_out) for dataset in datasets[:-1]], dtype=np.int64))
    return [dataset.holding_out(own) for dataset, own in zip(datasets, by_dataset, strict=True)]


def held_out_by_number(datasets: Sequence[BoundDataset]) -> list[BoundDataset]:
    return held_out_together(
        [one.holding_out(whole_held_out(one.entry, one.reader, one.asked_out)) for one in datasets]
    )


def _starts(
    entry: ResolvedEntry,
    index: EpisodeIndex,
    held_out: np.ndarray,
    shape: WindowShape,
    tasks: np.ndarray | None,
    *,
    late_starts: bool,
) -> tuple[WindowIndex, WindowIndex]:
    """For training, and for validation."""
    splits = ~held_out & index.is_readable, held_out
    training, validation = (WindowIndex.of(index, chosen, shape, late_starts=late_starts) for chosen in splits)
    if entry.balance and tasks is not None and training.count:
        training = training.balanced(tasks[training.spans], entry.balance.power)
    return training, validation


def _bound(entry: ResolvedEntry, dataset: Dataset, recipe: Mixture) -> tuple[Robot, Chain, list[str]]:
    schema = dataset.schema
    widths = dict(zip(KINDS, (recipe.max_state_dim, recipe.max_action_dim), strict=True))
    embodiment, notes = (
        (load_embodiment(entry.embodiment), []) if entry.embodiment else infer_embodiment(dataset, widths)
    )
    if not entry.embodiment and entry.instance in (None, "ordinary"):
        refuse_unused_numbers(embodiment, dataset)
    if entry.embodiment_id is not None:
        embodiment = embodiment.with_changes(id=entry.embodiment_id)
    if entry.instance is not None:
        embodiment = embodiment.with_changes(instance=entry.instance)
    rate = _steps_per_second(entry, recipe, schema.fps)
    try:
        if entry.embodiment_id is not None and embodiment.instance in PSEUDO_ACTION_COLUMNS:
            raise CotrainError(
                f"its `embodiment_id` would be ignored, as all {embodiment.instance.upper()} samples have one id.",
                f"Remove it, or set `{embodiment.instance}_embodiment_id`.",
            )
        _check_whole_windows(schema, recipe)
        robot, more_notes = bind(embodiment, schema, rate, tiled=entry.tiled)
        chain = Chain.bind(robot.embodiment)
        dimension_modes(chain.output, embodiment.normalize)
        for kind in KINDS:
            places_in(recipe, chain.output, kind)
        _check_rate(robot, dataset, may_pick_deltas=entry.resample_deltas)
        column = PSEUDO_ACTION_COLUMNS.get(embodiment.instance)
        if column and column not in schema.columns and not has_own_units(embodiment, schema):
            raise CotrainError(
                f"`instance: {embodiment.instance}` needs a column {column!r}; there are: {listing(schema.columns)}.",
                "Attach one with `annotations`. `cotrain precompute actions` makes them with a model of yours.",
            )
    except CotrainError as error:
        kind_of = (
            f"embodiment {embodiment.name!r}"
            if entry.embodiment
            else "inferred embodiment (`cotrain init` writes one to edit)"
        )
        cause = error.cause.removeprefix(f"{kind_of}, ")
        raise error.about(cause=f"{entry.path}, {kind_of}: {cause}", dataset=entry.name) from None
    return robot, chain, notes + more_notes


def _check_whole_windows(schema: Schema, recipe: Mixture) -> None:
    """A pseudo-action that is wider than an action is a whole window's, and must have been made for this window."""
    wanted = (recipe.window.steps, recipe.max_action_dim)
    for name in filter(schema.columns.__contains__, PSEUDO_ACTION_COLUMNS.values()):
        column = schema.columns[name]
        shape = tuple(side for side in column.shape or (column.width,) if side > 1)
        if column.width > recipe.max_action_dim and shape not in (wanted, (math.prod(wanted),)):
            raise CotrainError(
                f"{name!r} has the shape {list(shape)}, and a window has {wanted[0]} steps of {wanted[1]} numbers.",
                "Set `window` and `max_action_dim` to what it was made for, or store one action in each row.",
            )


def _check_per_horizon(shape: WindowShape, robot: Robot, chain: Chain, recipe: Mixture) -> None:
    """Statistics come from whole rows, so between rows one step's change would get the size of another's."""
    is_stepwise = robot.embodiment.aheads or any(one.anchor == "previous" for one in chain.output.dimensions("action"))
    if recipe.statistics.per_horizon and is_stepwise and shape.falls_between_rows:
        raise CotrainError(
            "`statistics.per_horizon` with `ahead` or `to: previous` needs steps that fall on rows.",
            "Turn it off, or use a rate that divides the fps.",
        )


def _steps_per_second(entry: ResolvedEntry, recipe: Mixture, fps: float) -> float:
    if entry.frame_stride:
        return fps * (recipe.window.frame_stride / entry.frame_stride)
    rate = entry.rate or recipe.window.rate
    return fps if rate is None or rate == "native" or abs(rate / fps - 1) < 0.002 else rate  # 29.97 is 30


@contextmanager
def _about(entry: ResolvedEntry) -> Iterator[None]:
    try:
        yield
    except CotrainError as error:
        raise error if error.file else error.within(entry.path) from None


def _check_rate(robot: Robot, dataset: Dataset, *, may_pick_deltas: bool) -> None:
    fps, rate = dataset.schema.fps, robot.steps_per_second
    if not 1e-3 < rate / fps < 1e3:
        raise CotrainError(
            f"a rate of {rate:g} is too far from the dataset's {fps:g} fps.", "Give it in steps a second."
        )
    columns = dataset.schema.columns
    sources = {part.name: robot.action[part.name][0].column for part in robot.embodiment.action if not part.absolute}
    sources |= {column: column for column in PSEUDO_ACTION_COLUMNS.values() if column in columns}
    made_at = {name: columns[column].steps_per_second or fps for name, column in sources.items()}
    changes = [name for name in sources if made_at[name] != rate]
    if changes and not may_pick_deltas:
        raise CotrainError(
            f"{listing(changes)} hold deltas, velocities or pseudo-actions, which mean something else at "
            f"{rate:g} steps a second than at {made_at[changes[0]]:g}.",
            "Give the dataset `rate: native` and no `frame_stride`, or accept picked rows with "
            "`resample_deltas: true`.",
        )


def embodiment_identity(dataset: BoundDataset) -> str:
    """Equal for datasets of one embodiment. Inferred ones are the same if all that can be seen of them is."""
    embodiment, columns = dataset.robot.embodiment, dataset.schema.columns
    if (written := dataset.entry.embodiment) is not None:
        # Recipes written in place with no name may be different robots, however alike their widths.
        is_nameless = isinstance(written, Embodiment) and "name" not in written.model_fields_set
        return digest(plain(written)) if is_nameless else unicodedata.normalize("NFC", embodiment.name)
    parts = [(part.name, part.width) for part in (*embodiment.state, *embodiment.action)]
    names = [columns[column].dimension_names for column in dataset.robot.column_widths]
    return digest(embodiment.name, parts, names, sorted(view.name for view in embodiment.listed_views))


def with_ids(datasets: Sequence[BoundDataset]) -> list[BoundDataset]:
    """Give an id to each embodiment that has none."""
    taken = {dataset.robot.embodiment.id for dataset in datasets if dataset.robot.embodiment.id is not None}
    ids: dict[str, int] = {}
    for identity in sorted(
        {embodiment_identity(dataset) for dataset in datasets if dataset.robot.embodiment.id is None}
    ):
        ids[identity] = stable_id(identity, {*taken, *ids.values()})
    return [
        with_id(dataset, ids[embodiment_identity(dataset)]) if dataset.robot.embodiment.id is None else dataset
        for dataset in datasets
    ]


def with_id(dataset: BoundDataset, number: int) -> BoundDataset:
    if dataset.robot.embodiment.id == number:
        return dataset  # and with it what has been learnt of its cameras
    embodiment = dataset.robot.embodiment.with_changes(id=number)
    return replace(dataset, robot=dataset.robot.with_changes(embodiment=embodiment))


def has_own_id(dataset: BoundDataset) -> bool:
    """Whether the recipe gives it one."""
    entry = dataset.entry
    return entry.embodiment_id is not None or (
        entry.embodiment is not None and load_embodiment(entry.embodiment).id is not None
    )
