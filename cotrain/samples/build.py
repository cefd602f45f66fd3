"""Build all of a window's sample but the pixels."""

from dataclasses import dataclass

import numpy as np

from cotrain.mixture.mixture import BoundMixture
from cotrain.samples.assembly import Sample, assemble, sample_values
from cotrain.samples.numbers import filler_numbers, window_numbers
from cotrain.samples.scene import Scene
from cotrain.sampling.sampler import SampleIndex
from cotrain.text.instructions import choose_instruction
from cotrain.text.paraphrases import paraphrased


@dataclass(frozen=True)
class Draft:
    """A sample that still lacks its pictures."""

    values: Sample  # vectors, prompts, flags and indices
    scene: Scene | None  # None where stored latents stand for the pictures
    rows: np.ndarray  # int64 [T + C]: in the episode, of each frame, and then of the history and the goal
    real_frames: np.ndarray  # bool [T]: false where the window is padded
    transform_seed: int | None = None  # for the user's transforms; None outside training


def draft_sample(mixture: BoundMixture, index: SampleIndex, *, is_stored: bool) -> Draft:
    """Bad numbers are a `DataFault`."""
    if index.episode < 0:
        return _filler(mixture, index)
    dataset, recipe = mixture.datasets[index.dataset], mixture.recipe
    embodiment, stride = dataset.robot.embodiment, recipe.window.frame_stride
    rng = index.generator(recipe.seed)
    rows = dataset.window_rows(index.episode, index.start, index.goal_draw(recipe.seed))
    instruction = choose_instruction(dataset.index.texts_at(index.episode, index.start), rng)
    if rng and dataset.paraphrases:
        instruction = paraphrased(instruction, dataset.paraphrases, rng.spawn(1)[0])  # which moves no other draw
    inputs, more = window_numbers(mixture, index, rows, instruction)
    scene: Scene | None = None
    if is_stored:
        values = sample_values(embodiment, recipe, inputs, rng.random() if rng else None)
    else:
        values, scene = assemble(embodiment, recipe, inputs, rng)
    indices = _indices(index, int(dataset.index.ids[index.episode]), rows.steps[::stride])
    seed = int(rng.integers(2**63)) if rng and recipe.transforms else None
    return Draft(values | more | indices, scene, rows.frames(stride), rows.real_steps[::stride], seed)


def _filler(mixture: BoundMixture, index: SampleIndex) -> Draft:
    """Stands in an evaluation batch that would be empty: black, every mask false, and `position` -1."""
    embodiment, window = mixture.datasets[index.dataset].robot.embodiment, mixture.recipe.window
    inputs, more = filler_numbers(mixture, index.dataset)
    values, scene = assemble(embodiment.with_changes(instance="ordinary"), mixture.recipe, inputs, None)
    rows = np.full(window.frames + window.context_frames, -1)
    return Draft(values | more | _indices(index, -1, rows[: window.frames]), scene, rows, np.zeros(window.frames, bool))


def _indices(index: SampleIndex, episode_number: int, frame_rows: np.ndarray) -> Sample:
    indices = {
        "position": index.position,
        "dataset_index": index.dataset,
        "episode_index": episode_number,
        "frame_index": frame_rows,
    }
    return {key: np.array(value, np.int64) for key, value in indices.items()}
