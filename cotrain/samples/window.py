"""Build all of a window's sample but the pixels, from its rows of numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cotrain.errors import DataFault
from cotrain.formats.base import Columns
from cotrain.mixture.bind import RAW_STATE, Extra
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.mixture import BoundMixture
from cotrain.recipe.embodiment import PSEUDO_ACTION_COLUMNS, Part, gather
from cotrain.samples.assembly import Inputs, Sample, assemble, history_keys, pseudo_action_kind, sample_values
from cotrain.samples.canvas_spec import CanvasSpec
from cotrain.sampling.sampler import SampleIndex
from cotrain.sampling.windows import WindowRows
from cotrain.steps.space import Masked, Motion, Parts
from cotrain.text.instructions import Instruction, choose_instruction, markers_of, paraphrased

_TURNS = (2 * np.pi, 360.0)
_RESPELT = 0.5  # no hand turns so far between two rows


@dataclass(frozen=True)
class UnpaintedSample:
    """A sample that still lacks its pictures."""

    values: Sample  # vectors, prompts, flags and indices
    scene: CanvasSpec | None  # None where stored latents stand for the pictures
    rows: np.ndarray  # int64 [T + C]: in the episode, of each frame, and then of the history and the goal
    real_frames: np.ndarray  # bool [T]: false where the window is padded
    transform_seed: int | None = None  # for the user's transforms; None outside training


def draft_sample(mixture: BoundMixture, index: SampleIndex, *, is_stored: bool) -> UnpaintedSample:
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
    scene: CanvasSpec | None = None
    if is_stored:
        values = sample_values(embodiment, recipe, inputs, rng.random() if rng else None)
    else:
        values, scene = assemble(embodiment, recipe, inputs, rng)
    indices = _indices(index, int(dataset.index.ids[index.episode]), rows.steps[::stride])
    seed = int(rng.integers(2**63)) if rng and recipe.transforms else None
    return UnpaintedSample(values | more | indices, scene, rows.frames(stride), rows.real_steps[::stride], seed)


def _filler(mixture: BoundMixture, index: SampleIndex) -> UnpaintedSample:
    """Stands in an evaluation batch that would be empty: black, every mask false, and `position` -1."""
    embodiment, window = mixture.datasets[index.dataset].robot.embodiment, mixture.recipe.window
    inputs, more = filler_numbers(mixture, index.dataset)
    values, scene = assemble(embodiment.with_changes(instance="ordinary"), mixture.recipe, inputs, None)
    rows = np.full(window.frames + window.context_frames, -1)
    return UnpaintedSample(
        values | more | _indices(index, -1, rows[: window.frames]), scene, rows, np.zeros(window.frames, bool)
    )


def _indices(index: SampleIndex, episode_number: int, frame_rows: np.ndarray) -> Sample:
    indices = {
        "position": index.position,
        "dataset_index": index.dataset,
        "episode_index": episode_number,
        "frame_index": frame_rows,
    }
    return {key: np.array(value, np.int64) for key, value in indices.items()}


def window_numbers(
    mixture: BoundMixture, index: SampleIndex, rows: WindowRows, instruction: Instruction
) -> tuple[Inputs, Sample]:
    """What `assemble` takes, and the keys of the history and the extras. NaN or infinity is a `DataFault`."""
    recipe, bound, codec = mixture.recipe, mixture.datasets[index.dataset], mixture.codecs[index.dataset]
    window, real = recipe.window, rows.real_steps[:-1]
    steps = window.steps
    columns, states, actions = read_window(bound, index.episode, rows)
    motion = Motion(
        {name: part[: steps : window.block_steps] for name, part in states.items()},
        {name: part[:steps].reshape(window.blocks, window.block_steps, -1) for name, part in actions.items()},
    )
    with np.errstate(all="ignore"):  # what is not finite is refused below
        state, action = codec.encode(motion, real.reshape(window.blocks, -1))
        checked = [*states.values(), *actions.values()]
        checked += [state.values.astype(np.float32), action.values.astype(np.float32)]
    action = Masked(action.values, action.mask & bound.reader.has_action(index.episode, rows.steps[:-1])[:, None])
    pseudo_actions = {}
    if kind := pseudo_action_kind(markers_of(bound.robot.embodiment, instruction)):
        if (name := PSEUDO_ACTION_COLUMNS[kind]) in columns:
            is_flat = columns[name].shape[1] > recipe.max_action_dim
            pseudo_actions[name] = columns[name][0] if is_flat else columns[name][:steps]
        checked = list(pseudo_actions.values())

    keys = _extra_keys(mixture.extras, {name: columns[at][:steps] for name, at in bound.extra_columns.items()}, real)
    if RAW_STATE in recipe.extras:
        keys[RAW_STATE] = _raw_state({} if kind else motion.state, window.blocks, recipe.max_state_dim)
    if window.history:
        past_state, past_action = ({name: part[steps:] for name, part in one.items()} for one in (states, actions))
        keys |= history_keys(codec, recipe, past_state, past_action, rows.real_history, has_motion=not kind)
        checked += [keys["history_state"], keys["history_action"]]
    if checked and not np.isfinite(np.concatenate(checked, axis=None)).all():
        raise DataFault(
            f"NaN or infinity in rows {rows.history.min(initial=rows.steps[0])} to {rows.steps[-2]}.",
            "Fix them, or leave the episode out with `exclude_episodes`.",
            file=bound.reader.table_file(index.episode),
        )
    return Inputs(instruction, state, action, real, pseudo_actions), keys


def filler_numbers(mixture: BoundMixture, dataset: int) -> tuple[Inputs, Sample]:
    """The same, all masked."""
    recipe, window = mixture.recipe, mixture.recipe.window
    keys = _extra_keys(mixture.extras, {}, np.zeros(window.steps, bool))
    if RAW_STATE in recipe.extras:
        keys[RAW_STATE] = _raw_state({}, window.blocks, recipe.max_state_dim)
    if window.history:
        keys |= history_keys(
            mixture.codecs[dataset], recipe, {}, {}, np.zeros(len(window.history), bool), has_motion=False
        )
    return Inputs(Instruction(), Masked.absent(window.blocks), Masked.absent(window.steps)), keys


def read_window(dataset: BoundDataset, episode: int, rows: WindowRows) -> tuple[Columns, Parts, Parts]:
    """The columns, the state's parts and the action's, each [A + N, width]: the steps, then the history."""
    robot, shape = dataset.robot, dataset.shape
    # Masked history takes the start's row, so that no row is read which the sample does not show.
    nearest = np.concatenate([rows.steps[:-1], np.where(rows.real_history, rows.history, rows.steps[0])])
    if not dataset.interpolates:
        columns = dataset.numbers(episode, nearest)
        return columns, gather(robot.state, columns), gather(robot.action, columns)

    exact = rows.steps[0] + np.append(np.arange(shape.window.steps), shape.window.history) * shape.rows_per_step
    offsets = np.where(np.append(rows.real_steps[:-1], rows.real_history), (exact - nearest).round(9), 0)
    other = np.clip(nearest + np.sign(offsets).astype(np.int64), 0, dataset.index.lengths[episode] - 1)
    both = dataset.numbers(episode, np.append(nearest, other))
    columns, others = ({name: np.split(values, 2)[half] for name, values in both.items()} for half in (0, 1))
    states, actions = (
        interpolated(parts, gather(pieces, columns), gather(pieces, others), abs(offsets))
        for parts, pieces in ((robot.embodiment.state, robot.state), (robot.embodiment.action, robot.action))
    )
    return columns, states, actions


def _extra_keys(extras: Mapping[str, Extra], columns: Columns, real_steps: np.ndarray) -> Sample:
    """`columns` are [A, width], by the extra's name. A step is masked where it is padding, absent or null."""
    keys: Sample = {}
    for name, (shape, dtype) in extras.items():
        values, mask = np.zeros((len(real_steps), *shape), dtype), np.zeros(len(real_steps), bool)
        if name in columns:
            mask = real_steps & ~np.isnan(columns[name]).any(axis=1)
            values[mask] = columns[name][mask].reshape(-1, *shape)
        keys |= {f"extras.{name}": values, f"extras_mask.{name}": mask}
    return keys


def _raw_state(state: Parts, blocks: int, width: int) -> np.ndarray:
    """float32 [K, width], from parts [K, any]. Padded blocks repeat the last real row, so that they too decode."""
    joined = np.concatenate([np.zeros((blocks, 0)), *state.values()], axis=1)
    return Masked.whole(joined).padded("state", width)[0]


def interpolated(parts: Sequence[Part], nearest: Parts, other: Parts, distance: np.ndarray) -> dict[str, np.ndarray]:
    """Parts [N, width], moved from each step's nearest row towards the other by `distance`, float64 [N] in rows.

    Deltas keep the nearest row. So does an angle where it wraps, and a rotation where its spelling jumps.
    """
    moved = dict(nearest)
    for part in (part for part in parts if part.absolute):
        near, far = nearest[part.name], other[part.name]
        jumps = (abs(far - near) > _RESPELT).any(axis=1, keepdims=True) if part.rotation else _wraps(near, far)
        moved[part.name] = np.where(jumps | (distance[:, None] == 0), near, near + distance[:, None] * (far - near))
    return moved


def _wraps(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Where two numbers are about a full turn apart, in radians or degrees: around 0, or at 0 and the turn."""
    gap, size = abs(other - one), np.maximum(abs(one), abs(other))
    return np.logical_or.reduce([(gap > 0.75 * turn) & (np.maximum(gap, size) < 1.01 * turn) for turn in _TURNS])
