"""One dataset of the mixture, opened and matched to its embodiment."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from cotrain.datasets.files import LfsPointer
from cotrain.datasets.opening import open_dataset
from cotrain.datasets.protocol import Dataset, Reader
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.loading.selection import Member, chosen_episodes, held_out_episodes
from cotrain.recipe.embodiment import Normalization
from cotrain.recipe.loading import load_embodiment
from cotrain.recipe.mixture import Mixture
from cotrain.recipe.robot import Robot
from cotrain.robots.binding import bind
from cotrain.robots.inference import infer_embodiment
from cotrain.sampling.windows import Starts, WindowShape
from cotrain.spacing import evenly
from cotrain.statistics.measuring import Tables
from cotrain.steps.chain import Chain
from cotrain.steps.normalizer import dimension_modes
from cotrain.steps.space import KINDS
from cotrain.text.instructions import Instruction, usable_instructions
from cotrain.transforms.assembly import markers_of
from cotrain.transforms.vectors import LATENT_COLUMNS, check_width

_CAMERA_PROBES = 8


@dataclass(frozen=True)
class FrameSize:
    height: int
    width: int
    nbytes: int  # as it is kept in memory


@dataclass(frozen=True)
class Source:
    member: Member
    dataset: Dataset
    reader: Reader
    robot: Robot
    chain: Chain
    held_out: np.ndarray  # bool [E]
    training: Starts
    validation: Starts
    notes: tuple[str, ...]

    @classmethod
    def open(cls, member: Member, recipe: Mixture) -> Self:
        """Reads metadata and, unless they are cached, the tables. Opens no video."""
        dataset = open_dataset(member.path, member.entry.revision, partial(chosen_episodes, member))
        robot, chain, notes = _bound(member, dataset, recipe)
        cameras = list(dict.fromkeys(filter(None, robot.cameras)))
        reader = dataset.reader(cameras=cameras, columns=list(robot.column_widths), texts=robot.instructions)
        index = reader.index
        if index.faults and len(index.faults) == np.count_nonzero(index.lengths):
            raise CotrainError(
                f"{member.path}: no episode's table can be read. The first: {next(iter(index.faults.values()))}"
            )
        held_out = held_out_episodes(member, recipe.validation.fraction, index.ids)
        shape = WindowShape.of(recipe.window, dataset.schema.fps / robot.steps_per_second)
        training, validation = Starts.of(index, ~held_out, shape), Starts.of(index, held_out, shape)

        if recipe.validation.fraction and member.entry.validation_episodes is None and not held_out.any():
            notes.append("validation.fraction holds out none of its episodes. Raise it, or list `validation_episodes`.")
        source = cls(member, dataset, reader, robot, chain, held_out, training, validation, (*dataset.notes, *notes))
        if source.ordinary_spans.any():
            return source
        # Every state and action will be replaced, so there is nothing to measure and nothing to normalise.
        embodiment = robot.embodiment.with_changes(normalize=Normalization(default="none"))
        return replace(source, robot=robot.with_changes(embodiment=embodiment))

    @property
    def name(self) -> str:
        return self.member.name

    @property
    def shape(self) -> WindowShape:
        return self.training.shape

    @cached_property
    def latent_columns(self) -> list[str]:
        return [column for column in LATENT_COLUMNS.values() if column in self.dataset.schema.columns]

    @cached_property
    def frame_sizes(self) -> dict[str, FrameSize]:
        """By camera, from the first of a few episodes that can be read. A required camera with none is an error."""
        filled = np.flatnonzero(self.reader.index.lengths)
        probes = filled[evenly(len(filled), _CAMERA_PROBES)].tolist()
        sizes = {}
        for view, camera in zip(self.robot.embodiment.listed_views, self.robot.cameras, strict=True):
            faults: list[DataFault] = []
            for episode in probes if camera else []:
                try:
                    clip = self.reader.frames(episode, str(camera), np.zeros(1, np.int64)).clip
                except LfsPointer:
                    raise
                except DataFault as fault:
                    faults.append(fault)
                else:
                    sizes[str(camera)] = FrameSize(clip.height, clip.width, clip.pixels.nbytes)
                    break
            if len(faults) == len(probes) and not view.optional:
                raise CotrainError(
                    f"{self.name}: {camera} cannot be read in any of the {len(probes)} episode(s) tried. "
                    f"The first: {faults[0]}"
                )
        return sizes

    def episode_numbered(self, number: int) -> int:
        """The place in the index of the dataset's own episode number."""
        ids = self.reader.index.ids
        episode = int(np.searchsorted(ids, number))
        if episode == len(ids) or ids[episode] != number:
            raise CotrainError(f"{self.name}: has no episode {number} in use. Choose from: {listing(ids, 12)}.")
        return episode

    def spans_where(self, test: Callable[[list[Instruction]], bool]) -> np.ndarray:
        """bool [S]: `test` of each span's usable instructions, tried once for each distinct text."""
        index = self.reader.index
        distinct = range(len(index.text_offsets) - 1)
        return np.array([test(usable_instructions(index.texts(text))) for text in distinct], bool)[index.span_texts]

    @cached_property
    def ordinary_spans(self) -> np.ndarray:
        """bool [S]: whether a span's own state and action can reach the model, unlike those of LAPA and DREAM."""
        index, embodiment = self.reader.index, self.robot.embodiment
        if not self.latent_columns:
            return np.ones(len(index.span_episodes), bool)
        return self.spans_where(
            lambda usable: any(
                not markers_of(embodiment, one) & LATENT_COLUMNS.keys() for one in usable or [Instruction()]
            )
        )

    def marked_spans(self, *markers: str) -> np.ndarray:
        """bool [S]: whether a span can give a sample with all these markers, such as "lapa"."""
        embodiment = self.robot.embodiment
        return self.spans_where(
            lambda usable: any(markers_of(embodiment, one) >= set(markers) for one in usable or [Instruction()])
        )

    def tables(self) -> Tables:
        """What enters the statistics."""
        spans = self.reader.index.span_episodes
        episodes = np.unique(spans[self.ordinary_spans & ~self.held_out[spans]])
        return Tables(
            self.name,
            self.reader,
            self.robot,
            self.chain,
            episodes,
            self.shape.offsets[: self.shape.window.block_steps],
        )

    def require_windows(self) -> None:
        if self.training.count:
            return
        index, needed = self.reader.index, int(self.shape.offsets[-1]) + 1
        if self.held_out[index.lengths > 0].all() and self.held_out.any():
            cause = "every episode is held out. Lower validation.fraction, or shorten `validation_episodes`"
        elif self.training.short_spans and self.shape.window.short == "drop":
            cause = (
                f"a window needs {needed} rows under one instruction, and the longest episode has "
                f"{index.lengths.max()}. Set window.short to pad, or lower window.blocks"
            )
        else:
            cause = (
                "its episodes are empty, or meta/step_filter.jsonl bars every start. Mend that, or set its weight to 0"
            )
        raise CotrainError(f"{self.member.path}: no usable window: {cause}.")


def _bound(member: Member, dataset: Dataset, recipe: Mixture) -> tuple[Robot, Chain, list[str]]:
    entry, schema = member.entry, dataset.schema
    widths = dict(zip(KINDS, (recipe.max_state_dim, recipe.max_action_dim), strict=True))
    embodiment, notes = (
        (load_embodiment(entry.embodiment), []) if entry.embodiment else infer_embodiment(dataset, widths)
    )
    if entry.embodiment_id is not None:
        embodiment = embodiment.with_changes(id=entry.embodiment_id)
    if entry.instance is not None:
        embodiment = embodiment.with_changes(instance=entry.instance)
    rate = entry.rate or recipe.window.rate
    rate = schema.fps if rate is None or rate == "native" or abs(rate / schema.fps - 1) < 0.002 else rate  # 29.97 is 30
    try:
        robot, more_notes = bind(embodiment, schema, rate)
        chain = Chain.bind(robot.embodiment)
        dimension_modes(chain.output, embodiment.normalize)
        for kind in KINDS:
            check_width(kind, len(chain.output.dimensions(kind)), widths[kind])
        _check_rate(robot, dataset, may_pick_deltas=entry.resample_deltas)
        if (column := LATENT_COLUMNS.get(embodiment.instance)) and column not in schema.columns:
            raise CotrainError(
                f"`instance: {embodiment.instance}` needs a column {column!r}; "
                f"there are: {listing(schema.columns)}. Add it."
            )
    except CotrainError as error:
        kind_of = (
            f"embodiment {embodiment.name!r}"
            if entry.embodiment
            else "inferred embodiment (`cotrain init` writes one to edit)"
        )
        raise CotrainError(f"{member.path}, {kind_of}: {str(error).removeprefix(kind_of + ', ')}") from None
    return robot, chain, notes + more_notes


def _check_rate(robot: Robot, dataset: Dataset, *, may_pick_deltas: bool) -> None:
    fps, rate = dataset.schema.fps, robot.steps_per_second
    if not 1e-3 < rate / fps < 1e3:
        raise CotrainError(f"a rate of {rate:g} is too far from the dataset's {fps:g} fps. Give it in steps a second.")
    changes = [part.name for part in robot.embodiment.action if not part.absolute]
    changes += [column for column in LATENT_COLUMNS.values() if column in dataset.schema.columns]
    if rate != fps and changes and not may_pick_deltas:
        raise CotrainError(
            f"{listing(changes)} hold deltas, velocities or latent steps, which mean something else at "
            f"{rate:g} steps a second than at {fps:g}. Give the dataset `rate: native`, "
            "or accept picked rows with `resample_deltas: true`."
        )
