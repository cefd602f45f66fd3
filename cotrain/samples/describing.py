"""Describe one window: everything about its sample but the pixels."""

from dataclasses import dataclass

import numpy as np

from cotrain.errors import CotrainError, DataFault
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.mixture import BoundMixture
from cotrain.samples.assembly import Sample, assemble, picture_keys, sample_values
from cotrain.samples.augmentation import Augmentation
from cotrain.samples.history import context_keys
from cotrain.samples.numbers import filler_numbers, window_numbers
from cotrain.samples.reading import WindowReader
from cotrain.samples.shot import Scene, Shot, Shown
from cotrain.text.instructions import choose_instruction
from cotrain.text.paraphrases import paraphrased

NO_POSITION = -1
_NO_SCENE = Scene((), 1.0, Augmentation(), None)  # for a window whose latents are stored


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
    transform_seed: int | None = None  # for the user's transforms; None outside training
    stored_augmentation: int = 0  # which of the window's, in a run from stored latents

    def sample(self, shown: Shown, memory: np.ndarray, row: int = 0) -> Sample:
        """With the pictures that were rendered from `shot` into a batch's memory."""
        indices = {
            "position": self.shot.position,
            "dataset_index": self.provenance.dataset_index,
            "episode_index": self.provenance.episode,
            "frame_index": self.shot.rows,
        }
        images, context = self.shot.canvases(memory, row)
        pictures = picture_keys(images, self.real_frames & shown.frames[: len(images)], shown.views, self.view_count)
        if shown.tensors is not None:
            pictures = shown.tensors | {key: value for key, value in pictures.items() if key != "images"}
        pictures |= context_keys(context, self.values.get("history_mask"))
        return self.values | pictures | {key: np.array(value, np.int64) for key, value in indices.items()}


def describe(
    mixture: BoundMixture,
    dataset: int,
    reader: WindowReader,
    start: int,
    *,
    position: int = NO_POSITION,
    rng: np.random.Generator | None = None,
    goal_draw: float = 1.0,
    stored_augmentation: int = 0,
) -> Description:
    """With a generator it is a training sample, and else an evaluation one. A bad table is a `DataFault`."""
    bound, recipe, stride = reader.dataset, mixture.recipe, mixture.recipe.window.frame_stride
    provenance = _provenance(bound, dataset, int(bound.index.ids[reader.episode]), start)
    rows = reader.window(start, goal_draw)
    try:
        instruction = choose_instruction(bound.index.texts_at(reader.episode, start), rng)
        if rng and bound.paraphrases:
            instruction = paraphrased(instruction, bound.paraphrases, rng.spawn(1)[0])  # which moves no other draw
        inputs, more = window_numbers(mixture, dataset, reader, rows, instruction)
        if mixture.stored_set:
            values = sample_values(bound.robot.embodiment, recipe, inputs, rng.random() if rng else None)
            shot = Shot(_NO_SCENE, (), rows.steps[::stride], rows.context, position)
        else:
            values, scene = assemble(bound.robot.embodiment, recipe, inputs, rng)
            frames = rows.steps[::stride]
            shot = Shot(scene, reader.tracks, frames, rows.context, position, reader.stretch, mixture.upright)
    except CotrainError as error:
        raise provenance.blame(error) from None
    seed = int(rng.integers(2**63)) if rng and recipe.transforms else None
    real_frames = rows.real_steps[::stride]
    return Description(provenance, values | more, real_frames, mixture.view_count, shot, seed, stored_augmentation)


def describe_filler(mixture: BoundMixture, dataset: int) -> Description:
    """Stands in an evaluation batch that would be empty: black, every mask false, and `position` -1."""
    bound, window = mixture.datasets[dataset], mixture.recipe.window
    inputs, more = filler_numbers(mixture, dataset)
    values, scene = assemble(bound.robot.embodiment.with_changes(instance="ordinary"), mixture.recipe, inputs, None)
    shot = Shot(scene, (), np.full(window.frames, -1), np.full(window.context_frames, -1), NO_POSITION)
    provenance = _provenance(bound, dataset, -1, -1)
    return Description(provenance, values | more, np.zeros(window.frames, bool), mixture.view_count, shot)


def _provenance(bound: BoundDataset, dataset: int, episode: int, start: int) -> Provenance:
    return Provenance(dataset, bound.name, bound.entry.path, episode, start)
