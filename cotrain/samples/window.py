"""Build all of a window's sample but the pixels, from its rows of numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from cotrain.errors import DataFault
from cotrain.formats.base import Columns
from cotrain.mixture.bind import lacks_state
from cotrain.mixture.dataset import BoundDataset
from cotrain.mixture.extras import FPS, RAW_STATE, Extra
from cotrain.mixture.mixture import BoundMixture
from cotrain.recipe.embodiment import PSEUDO_ACTION_COLUMNS, Part, Piece, gather
from cotrain.recipe.sample_format import Offsets
from cotrain.samples.assembly import (
    Inputs,
    Sample,
    assemble,
    first_blocks,
    history_keys,
    pseudo_action_kind,
    sample_values,
)
from cotrain.samples.canvas_spec import CanvasSpec
from cotrain.sampling.sampler import SampleIndex
from cotrain.sampling.windows import WindowRows
from cotrain.steps.columns import RowParts, part_of
from cotrain.steps.normalize import MotionCodec
from cotrain.steps.space import KINDS, ByPart, Masked, Motion, Parts, window_origin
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
    whole = _filler(mixture, index) if index.episode < 0 else _whole_window(mixture, index, is_stored=is_stored)
    window, kept = mixture.recipes[index.dataset].window, mixture.blocks_of(index)
    if kept == window.blocks:
        return whole
    values = {key: first_blocks(key, value, kept, window.blocks) for key, value in whole.values.items()}
    frames = window.frames_in(kept)
    rows = np.delete(whole.rows, slice(frames, window.frames))
    return replace(whole, values=values, rows=rows, real_frames=whole.real_frames[:frames])


def _whole_window(mixture: BoundMixture, index: SampleIndex, *, is_stored: bool) -> UnpaintedSample:
    dataset, recipe = mixture.datasets[index.dataset], mixture.recipes[index.dataset]
    embodiment = dataset.robot.embodiment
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
    if offsets := recipe.window.offsets:
        values |= _masked_outside(values, offsets, rows)
    indices = _indices(mixture, index, int(dataset.index.ids[index.episode]), rows.pictures[: len(rows.real_frames)])
    seed = int(rng.integers(2**63)) if rng and recipe.transforms else None
    return UnpaintedSample(values | more | indices, scene, rows.pictures, rows.real_frames, seed)


def _filler(mixture: BoundMixture, index: SampleIndex) -> UnpaintedSample:
    """Stands in an evaluation batch that would be empty: black, every mask false, and `position` -1."""
    embodiment, recipe = mixture.datasets[index.dataset].robot.embodiment, mixture.recipes[index.dataset]
    window = recipe.window
    inputs, more = filler_numbers(mixture, index.dataset)
    values, scene = assemble(embodiment.with_changes(instance="ordinary"), recipe, inputs, None)
    rows = np.full(window.frames + window.context_frames, -1)
    return UnpaintedSample(
        values | more | _indices(mixture, index, -1, rows[: window.frames]), scene, rows, np.zeros(window.frames, bool)
    )


def _indices(mixture: BoundMixture, index: SampleIndex, episode_number: int, frame_rows: np.ndarray) -> Sample:
    indices = {
        "position": index.position,
        "dataset_index": index.dataset,
        "episode_index": episode_number,
        "frame_index": frame_rows,
        **({"start": index.start} if mixture.recipe.window.offsets else {}),
    }
    rate = np.array(mixture.datasets[index.dataset].robot.steps_per_second, np.float32)
    return {key: np.array(value, np.int64) for key, value in indices.items()} | (
        {FPS: rate} if FPS in mixture.recipe.extras else {}
    )


def _action_rows(offsets: Offsets, steps: int) -> list[int]:
    """Where each action is among the rows that are read: the block's, and then the earlier actions'."""
    return [step if step >= 0 else steps + offsets.earlier_actions.index(step) for step in offsets.actions]


def _at_offsets(codec: MotionCodec, offsets: Offsets, raw: RowParts, block: Masked) -> tuple[Masked, Masked]:
    """The state and the action, given the action from the start on."""
    steps, count = len(block.values), len(offsets.earlier_actions)
    state = codec.encode_state({name: part[steps + count :] for name, part in raw.state.items()}, len(offsets.states))
    actions = [block]
    if count:
        own = slice(steps, steps + count)
        motion = Motion(
            {name: one[own] for name, one in raw.state.items()},
            {name: one[own, None] for name, one in raw.action.items()},
        )
        actions.append(codec.encode(motion, np.ones((count, 1), bool))[1])
    values = np.vstack([one.values for one in actions])
    mask = np.vstack([np.broadcast_to(one.mask, one.values.shape) for one in actions])
    chosen = _action_rows(offsets, steps)
    return state, Masked(values[chosen], mask[chosen])


def _masked_outside(values: Sample, offsets: Offsets, rows: WindowRows) -> Sample:
    """Steps outside the episode keep the values that they repeat, as models which do not mask them expect."""
    has_action = rows.numbers[_action_rows(offsets, len(rows.steps) - 1)] == offsets.actions
    has_state = rows.numbers[-len(offsets.states) :] == offsets.states
    return {
        "action_mask": values["action_mask"] & has_action[:, None],
        "state_mask": values["state_mask"] & has_state[:, None],
    }


def window_numbers(
    mixture: BoundMixture, index: SampleIndex, rows: WindowRows, instruction: Instruction
) -> tuple[Inputs, Sample]:
    """What `assemble` takes, and the keys of the history and the extras. NaN or infinity is a `DataFault`."""
    recipe, bound, codec = (
        mixture.recipes[index.dataset],
        mixture.datasets[index.dataset],
        mixture.codecs[index.dataset],
    )
    window, real = recipe.window, rows.real_steps[:-1]
    steps = window.steps
    columns, states, actions = read_window(bound, index.episode, rows)
    anchors = {name: part[: steps : window.block_steps] for name, part in states.items()}
    blocks = {name: part[:steps].reshape(window.blocks, window.block_steps, -1) for name, part in actions.items()}
    motion = Motion(anchors, blocks, window_origin(anchors) if codec.chain.refers_to_window else None)
    embodiment, raw = bound.robot.embodiment, ByPart(states, actions)
    with np.errstate(all="ignore"):  # what is not finite is refused below
        state, action = codec.encode(motion, real.reshape(window.blocks, -1))
        shown: slice | list[int] = slice(steps)
        if window.offsets:
            state, action = _at_offsets(codec, window.offsets, raw, action)
            shown, real = _action_rows(window.offsets, steps), np.ones(window.actions, bool)
        checked = [raw[kind][part.name] for kind in KINDS for part in getattr(embodiment, kind) if not part.sparse]
        checked += [state.values.astype(np.float32), action.values.astype(np.float32)]
    has_action = bound.reader.has_action(index.episode, np.append(rows.steps[:-1], rows.history)[shown])
    action = Masked(action.values, action.mask & has_action[:, None])
    state = Masked.absent(window.states) if lacks_state(embodiment) else state
    pseudo_actions, labelled = {}, real
    kind = None if bound.borrows_statistics else pseudo_action_kind(markers_of(embodiment, instruction))
    if kind:
        checked = []
        if (name := PSEUDO_ACTION_COLUMNS[kind]) in columns:
            is_flat = columns[name].shape[1] > recipe.max_action_dim
            labels = columns[name][:1] if is_flat else columns[name][shown]
            if bound.schema.columns[name].is_sparse:
                labelled, labels = real & ~np.isnan(labels).any(axis=1), np.where(np.isnan(labels), 0, labels)
            pseudo_actions[name] = labels[0] if is_flat else labels
            checked = [labels]

    keys = _extra_keys(mixture.extras, {name: columns[at][shown] for name, at in bound.extra_columns.items()}, real)
    if RAW_STATE in recipe.extras:
        keys[RAW_STATE] = _raw_state({} if kind else motion.state, window.blocks, mixture.raw_state_width)
    if window.history:
        past_state, past_action = ({name: part[steps:] for name, part in one.items()} for one in (states, actions))
        keys |= history_keys(
            codec,
            recipe,
            past_state,
            past_action,
            rows.real_history,
            has_motion=not (kind or bound.borrows_statistics),
            with_masks=mixture.has_gaps,
        )
        checked += [keys["history_state"], keys["history_action"]]
    if checked and not np.isfinite(np.concatenate(checked, axis=None)).all():
        raise DataFault(
            f"NaN or infinity in rows {rows.history.min(initial=rows.steps[0])} to {rows.steps[-2]}.",
            "Fix them, or leave the episode out with `exclude_episodes`.",
            file=bound.reader.table_file(index.episode),
        )
    return Inputs(instruction, state, action, labelled, pseudo_actions), keys


def filler_numbers(mixture: BoundMixture, dataset: int) -> tuple[Inputs, Sample]:
    """The same, all masked."""
    recipe, window = mixture.recipes[dataset], mixture.recipes[dataset].window
    keys = _extra_keys(mixture.extras, {}, np.zeros(window.actions, bool))
    if RAW_STATE in recipe.extras:
        keys[RAW_STATE] = _raw_state({}, window.blocks, mixture.raw_state_width)
    if window.history:
        keys |= history_keys(
            mixture.codecs[dataset],
            recipe,
            {},
            {},
            np.zeros(len(window.history), bool),
            has_motion=False,
            with_masks=mixture.has_gaps,
        )
    return Inputs(Instruction(), Masked.absent(window.states), Masked.absent(window.actions)), keys


def read_window(dataset: BoundDataset, episode: int, rows: WindowRows) -> tuple[Columns, Parts, Parts]:
    """The columns, the state's parts and the action's, each [A + N, width]: the steps, then the history."""
    robot, shape, last = dataset.robot, dataset.shape, dataset.index.lengths[episode] - 1
    # Masked history takes the start's row, so that no row is read which the sample does not show.
    nearest = np.concatenate([rows.steps[:-1], np.where(rows.real_history, rows.history, rows.steps[0])])
    aheads = sorted({0, *(part.ahead for kind in KINDS for part in getattr(robot.embodiment, kind))})
    if not (dataset.interpolates or robot.embodiment.has_gaps or len(aheads) > 1):
        columns = dataset.numbers(episode, nearest)
        return columns, gather(robot.state, columns), gather(robot.action, columns)

    steps = rows.numbers + np.array(aheads)[:, None]
    is_real = np.append(rows.real_steps[:-1], rows.real_history)
    exact = np.where(is_real, np.maximum(rows.steps[0] + steps * shape.rows_per_step, 0), nearest)  # [aheads, A + N]
    near = np.where(np.equal(aheads, 0)[:, None], nearest, np.floor(exact + 0.5).astype(np.int64))
    offsets = (exact - near).round(9) * dataset.interpolates
    read = dataset.numbers(episode, np.clip([near, near + np.sign(offsets).astype(np.int64)], 0, last))

    def values(part: Part, pieces: tuple[Piece, ...]) -> np.ndarray:
        at = aheads.index(part.ahead)
        own, other = part_of(part, pieces, {name: column[:, at] for name, column in read.items()})
        own = interpolated(part, own, other, abs(offsets[at])) if dataset.interpolates else own
        return np.where(near[at, :, None] > last, np.nan, own) if part.ahead > 0 else own

    states, actions = (
        {part.name: values(part, getattr(robot, kind)[part.name]) for part in getattr(robot.embodiment, kind)}
        for kind in KINDS
    )
    return {name: column[0, aheads.index(0)] for name, column in read.items()}, states, actions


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


def interpolated(part: Part, near: np.ndarray, far: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """[N, width], moved from each step's nearest row towards the other by `distance`, float64 [N] in rows.

    Deltas keep the nearest row. So does an angle where it wraps, and a rotation where its spelling jumps.
    """
    if not part.absolute:
        return near
    jumps = (abs(far - near) > _RESPELT).any(axis=1, keepdims=True) if part.rotation else _wraps(near, far)
    stays = jumps | (distance[:, None] == 0) | (part.sparse & np.isnan(far))
    return np.where(stays, near, near + distance[:, None] * (far - near))


def _wraps(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Where two numbers are about a full turn apart, in radians or degrees: around 0, or at 0 and the turn."""
    gap, size = abs(other - one), np.maximum(abs(one), abs(other))
    return np.logical_or.reduce([(gap > 0.75 * turn) & (np.maximum(gap, size) < 1.01 * turn) for turn in _TURNS])
