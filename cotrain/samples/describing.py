"""Describe one window: everything about its sample but the pixels."""

from dataclasses import dataclass

import numpy as np

from cotrain.errors import CotrainError, DataFault
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.mixture import BoundMixture
from cotrain.recipe.embodiment import PSEUDO_ACTION_COLUMNS
from cotrain.recipe.pieces import gather
from cotrain.samples.assembly import Inputs, Sample, assemble, picture_keys
from cotrain.samples.instances import pseudo_action_kind
from cotrain.samples.reading import WindowReader
from cotrain.samples.shot import Shot, Shown
from cotrain.steps.masked import Masked
from cotrain.steps.space import Motion
from cotrain.text.instructions import Instruction, choose_instruction, markers_of

NO_POSITION = -1


@dataclass(frozen=True)
class Provenance:
    dataset_index: int
    dataset: str  # its name
    path: str
    episode: int  # the dataset's own number
    start: int

    def blame(self, error: CotrainError) -> CotrainError:
        """The error with its dataset and episode. One that ends the run also names them in its message."""
        error = error.about(dataset=self.dataset, episode=self.episode)
        if isinstance(error, DataFault):
            return error
        return error.within(f"{self.path}, episode {self.episode}, start {self.start}")


@dataclass(frozen=True)
class Description:
    """A sample as plain, picklable data."""

    provenance: Provenance
    values: Sample  # vectors, prompts and flags
    real_frames: np.ndarray  # bool [T]: false where the window is padded
    view_count: int
    shot: Shot

    def sample(self, images: np.ndarray, shown: Shown) -> Sample:
        """With the images that were rendered from `shot`."""
        indices = {
            "position": self.shot.position,
            "dataset_index": self.provenance.dataset_index,
            "episode_index": self.provenance.episode,
            "frame_index": self.shot.rows,
        }
        pictures = picture_keys(images, self.real_frames & shown.frames, shown.views, self.view_count)
        return self.values | pictures | {key: np.array(value, np.int64) for key, value in indices.items()}


def describe(
    mixture: BoundMixture,
    dataset: int,
    reader: WindowReader,
    start: int,
    *,
    position: int = NO_POSITION,
    rng: np.random.Generator | None = None,
) -> Description:
    """With a generator it is a training sample, and else an evaluation one. A bad table is a `DataFault`."""
    bound, index, stride = reader.dataset, reader.dataset.index, mixture.recipe.window.frame_stride
    provenance = _provenance(bound, dataset, int(index.ids[reader.episode]), start)
    rows, real = reader.window(start)
    try:
        instruction = choose_instruction(index.texts_at(reader.episode, start), rng)
        inputs = _inputs(mixture, dataset, reader, rows[:-1], real[:-1], instruction)
        values, scene = assemble(bound.robot.embodiment, mixture.recipe, inputs, rng)
        shot = Shot(scene, reader.tracks, rows[::stride], position, reader.stretch)
    except CotrainError as error:
        raise provenance.blame(error) from None
    return Description(provenance, values, real[::stride], mixture.view_count, shot)


def describe_filler(mixture: BoundMixture, dataset: int) -> Description:
    """Stands in an evaluation batch that would be empty: black, every mask false, and `position` -1."""
    bound, window = mixture.datasets[dataset], mixture.recipe.window
    inputs = Inputs(Instruction(), Masked.absent(window.blocks), Masked.absent(window.steps))
    values, scene = assemble(bound.robot.embodiment.with_changes(instance="ordinary"), mixture.recipe, inputs, None)
    shot = Shot(scene, (), np.full(window.frames, -1), NO_POSITION)
    return Description(
        _provenance(bound, dataset, -1, -1), values, np.zeros(window.frames, bool), mixture.view_count, shot
    )


def _provenance(bound: BoundDataset, dataset: int, episode: int, start: int) -> Provenance:
    return Provenance(dataset, bound.name, bound.entry.path, episode, start)


def _inputs(
    mixture: BoundMixture,
    dataset: int,
    reader: WindowReader,
    rows: np.ndarray,
    real: np.ndarray,
    instruction: Instruction,
) -> Inputs:
    robot, window = reader.dataset.robot, mixture.recipe.window
    columns = reader.numbers(rows)
    blocks = {name: values.reshape(window.blocks, window.block_steps, -1) for name, values in columns.items()}
    motion = Motion(
        gather(robot.state, {name: values[:, 0] for name, values in blocks.items()}), gather(robot.action, blocks)
    )
    with np.errstate(all="ignore"):  # what is not finite is refused below
        state, action = mixture.codecs[dataset].encode(motion, real.reshape(window.blocks, -1))
        checked = [*gather(robot.state, columns).values(), *motion.action.values()]
        checked += [state.values.astype(np.float32), action.values.astype(np.float32)]
    pseudo_actions = {}
    if kind := pseudo_action_kind(markers_of(robot.embodiment, instruction)):
        if (name := PSEUDO_ACTION_COLUMNS[kind]) in columns:
            is_flat = columns[name].shape[1] > mixture.recipe.max_action_dim
            pseudo_actions[name] = columns[name][0] if is_flat else columns[name]
        checked = list(pseudo_actions.values())
    if not all(np.isfinite(values).all() for values in checked):
        raise DataFault(
            f"NaN or infinity in rows {rows[0]} to {rows[-1]}.",
            "Fix them, or leave the episode out with `exclude_episodes`.",
            file=reader.dataset.reader.table_file(reader.episode),
        )
    return Inputs(instruction, state, action, real, pseudo_actions)
