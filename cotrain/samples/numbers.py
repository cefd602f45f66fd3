"""A window's rows of numbers, as the parts of its sample."""

import numpy as np

from cotrain.errors import DataFault
from cotrain.formats.protocol import Columns
from cotrain.mixture.extras import RAW_STATE
from cotrain.mixture.mixture import BoundMixture
from cotrain.recipe.embodiment import PSEUDO_ACTION_COLUMNS
from cotrain.recipe.pieces import gather
from cotrain.samples.assembly import Inputs, Sample
from cotrain.samples.extras import extra_keys, raw_state
from cotrain.samples.history import history_keys
from cotrain.samples.instances import pseudo_action_kind
from cotrain.samples.interpolation import interpolated
from cotrain.samples.reading import WindowReader
from cotrain.sampling.windows import WindowRows
from cotrain.steps.masked import Masked
from cotrain.steps.space import Motion, Parts
from cotrain.text.instructions import Instruction, markers_of


def window_numbers(
    mixture: BoundMixture, dataset: int, reader: WindowReader, rows: WindowRows, instruction: Instruction
) -> tuple[Inputs, Sample]:
    """What `assemble` takes, and the keys of the history and the extras. NaN or infinity is a `DataFault`."""
    recipe, bound, codec = mixture.recipe, reader.dataset, mixture.codecs[dataset]
    window, real = recipe.window, rows.real_steps[:-1]
    steps = window.steps
    columns, states, actions = _read(reader, rows)
    motion = Motion(
        {name: part[: steps : window.block_steps] for name, part in states.items()},
        {name: part[:steps].reshape(window.blocks, window.block_steps, -1) for name, part in actions.items()},
    )
    with np.errstate(all="ignore"):  # what is not finite is refused below
        state, action = codec.encode(motion, real.reshape(window.blocks, -1))
        checked = [*states.values(), *actions.values()]
        checked += [state.values.astype(np.float32), action.values.astype(np.float32)]
    pseudo_actions = {}
    if kind := pseudo_action_kind(markers_of(bound.robot.embodiment, instruction)):
        if (name := PSEUDO_ACTION_COLUMNS[kind]) in columns:
            is_flat = columns[name].shape[1] > recipe.max_action_dim
            pseudo_actions[name] = columns[name][0] if is_flat else columns[name][:steps]
        checked = list(pseudo_actions.values())

    keys = extra_keys(mixture.extras, {name: columns[at][:steps] for name, at in bound.extra_columns.items()}, real)
    if RAW_STATE in recipe.extras:
        keys[RAW_STATE] = raw_state({} if kind else motion.state, window.blocks, recipe.max_state_dim)
    if window.history:
        past_state, past_action = ({name: part[steps:] for name, part in one.items()} for one in (states, actions))
        keys |= history_keys(codec, recipe, past_state, past_action, rows.real_history, has_motion=not kind)
        checked += [keys["history_state"], keys["history_action"]]
    if checked and not np.isfinite(np.concatenate(checked, axis=None)).all():
        raise DataFault(
            f"NaN or infinity in rows {rows.history.min(initial=rows.steps[0])} to {rows.steps[-2]}.",
            "Fix them, or leave the episode out with `exclude_episodes`.",
            file=bound.reader.table_file(reader.episode),
        )
    return Inputs(instruction, state, action, real, pseudo_actions), keys


def filler_numbers(mixture: BoundMixture, dataset: int) -> tuple[Inputs, Sample]:
    """The same, all masked."""
    recipe, window = mixture.recipe, mixture.recipe.window
    keys = extra_keys(mixture.extras, {}, np.zeros(window.steps, bool))
    if RAW_STATE in recipe.extras:
        keys[RAW_STATE] = raw_state({}, window.blocks, recipe.max_state_dim)
    if window.history:
        keys |= history_keys(
            mixture.codecs[dataset], recipe, {}, {}, np.zeros(len(window.history), bool), has_motion=False
        )
    return Inputs(Instruction(), Masked.absent(window.blocks), Masked.absent(window.steps)), keys


def _read(reader: WindowReader, rows: WindowRows) -> tuple[Columns, Parts, Parts]:
    """The columns, the state's parts and the action's, each [A + N, width]: the steps, then the history."""
    robot, shape = reader.dataset.robot, reader.dataset.shape
    # Masked history takes the start's row, so that no row is read which the sample does not show.
    nearest = np.concatenate([rows.steps[:-1], np.where(rows.real_history, rows.history, rows.steps[0])])
    if not reader.dataset.interpolates:
        columns = reader.numbers(nearest)
        return columns, gather(robot.state, columns), gather(robot.action, columns)

    exact = rows.steps[0] + np.append(np.arange(shape.window.steps), shape.window.history) * shape.rows_per_step
    offsets = np.where(np.append(rows.real_steps[:-1], rows.real_history), (exact - nearest).round(9), 0)
    other = np.clip(nearest + np.sign(offsets).astype(np.int64), 0, reader.length - 1)
    both = reader.numbers(np.append(nearest, other))
    columns, others = ({name: np.split(values, 2)[half] for name, values in both.items()} for half in (0, 1))
    states, actions = (
        interpolated(parts, gather(pieces, columns), gather(pieces, others), abs(offsets))
        for parts, pieces in ((robot.embodiment.state, robot.state), (robot.embodiment.action, robot.action))
    )
    return columns, states, actions
