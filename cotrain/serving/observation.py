"""Raw observations to samples, by the code that makes training's."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cotrain.arrays import as_finite, as_numpy, as_pictures, flattened
from cotrain.artifacts.state import SavedProcessor
from cotrain.errors import CotrainError, listing
from cotrain.recipe.embodiment import Part, Robot
from cotrain.render.canvas import paint_canvas
from cotrain.samples.assembly import Inputs, Sample, assemble, context_keys, history_keys, picture_keys
from cotrain.samples.canvas_spec import CanvasSpec
from cotrain.samples.transforms import Transforms
from cotrain.steps.columns import masked, part_of
from cotrain.steps.normalize import MotionCodec, measured_parts
from cotrain.steps.space import KINDS, Kind, Masked, Motion, Parts
from cotrain.text.instructions import Instruction, choose_instruction, is_label
from cotrain.video.frames import Clip

_INDICES = ("index", "task_index", "episode_index", "frame_index")

log = logging.getLogger(__name__)

_OTHER_UNITS = 10  # times as large; degrees are 57 times radians


@dataclass(frozen=True)
class Observations:
    clips: list[np.ndarray | None]  # for each view: uint8 [B, T, H, W, 3]
    state: dict[str, np.ndarray]  # float64 [B, K, width]
    tasks: list[list[Any]]  # for each sample: the candidates for its instruction
    indices: dict[str, np.ndarray]  # int64 [B, ...]
    action: dict[str, np.ndarray]  # float64 [B, steps, width]; empty if none was given
    unused_texts: list[str]  # the keys of text that was not read as an instruction


@dataclass(frozen=True)
class Moment:
    """One step of the history, or the goal, which has only pictures."""

    clips: list[np.ndarray | None]  # for each view: uint8 [B, 1, H, W, 3]
    state: dict[str, np.ndarray]  # float64 [B, width]
    action: dict[str, np.ndarray]


def read_observations(given: dict[str, Any], robot: Robot, frames_per_block: int, batched: bool | None) -> Observations:
    pictures = _pictures(given, robot)
    state = read_parts(given, robot, "state")
    texts = _texts(given, robot)
    first = next(array for array in pictures if array is not None)
    if batched is None:
        lengths = [len(part) for part in state.values() if part.ndim > 1]
        lengths += [len(text) for text in texts.values() if isinstance(text, list | tuple)]
        batched = first.ndim == 5 or (first.ndim == 4 and len(first) in lengths)

    clips = [None if array is None else _with_axes(array, 5, batched) for array in pictures]
    size, frames = _with_axes(first, 5, batched).shape[:2]
    if any(clip is not None and clip.shape[:2] != (size, frames) for clip in clips):
        given_shapes = listing(list(array.shape) for array in pictures if array is not None)
        raise CotrainError(
            f"The cameras have the shapes {given_shapes}.", "Pass the same samples and frames from each."
        )
    state = {name: _with_axes(part, 3, batched) for name, part in state.items()}
    shapes = {part.shape[:2] for part in state.values()}
    # Several states for one clip are its blocks. If the frames do not bear that out, the batch sizes disagree.
    fits = all(
        count == size and (batched or blocks == 1 or frames == blocks * frames_per_block + 1)
        for count, blocks in shapes
    )
    if len(shapes) > 1 or not fits:
        raise CotrainError(
            f"The pictures are {size} sample(s) of {frames} frame(s), but the state has the leading axes "
            f"{listing(sorted(shapes))}.",
            "Pass one state for each sample, or say which is meant with `batched`.",
        )
    columns = [_for_each_sample(text, key, size, batched) for key, text in texts.items()]
    tasks = [[column[sample] for column in columns] for sample in range(size)]
    unused = [key for key, value in given.items() if key not in texts and _holds_text(value)]
    return Observations(clips, state, tasks, _indices(given, size), _action(given, robot, size, batched), unused)


def read_moment(given: dict[str, Any], robot: Robot, size: int, *, has_motion: bool) -> Moment:
    def for_each_sample(array: np.ndarray, axes: int) -> np.ndarray:
        if (count := math.prod(array.shape[:-axes])) not in (1, size):
            raise CotrainError(f"holds {count} steps, for {size} sample(s).", "Pass one for each sample.")
        return np.broadcast_to(array.reshape(count, *array.shape[-axes:]), (size, *array.shape[-axes:]))

    clips = [None if array is None else for_each_sample(array, 3)[:, None] for array in _pictures(given, robot)]
    state, action = (
        {
            name: for_each_sample(part, 1)
            for name, part in (read_parts(given, robot, kind) if has_motion else {}).items()
        }
        for kind in KINDS
    )
    return Moment(clips, state, action)


def read_parts(given: dict[str, Any], robot: Robot, kind: Kind) -> dict[str, np.ndarray]:
    """Parts [..., width], from the dataset's own columns, or from keys such as `state.PART`."""
    parts: dict[str, np.ndarray] = {}
    for part in getattr(robot.embodiment, kind):
        name, key, pieces = part.name, f"{kind}.{part.name}", getattr(robot, kind)[part.name]
        columns = [key] if _is_later(part, kind) else list(dict.fromkeys(piece.column for piece in pieces))
        if all(column in given for column in columns) and not _is_later(part, kind):
            read = dict.fromkeys([*columns, *filter(given.__contains__, part.valid)])
            values = {column: _vectors(given[column], column, robot.column_widths[column]) for column in read}
            parts[name] = part_of(part, pieces, _aligned(values))
        elif key in given:
            parts[name] = masked(part, _vectors(given[key], key, sum(piece.width for piece in pieces)), {})
        else:
            raise CotrainError(
                f"The observation has no {listing(columns)}; it has: {listing(given)}.", f"Add the {kind}."
            )
        if not part.sparse:
            as_finite(parts[name], f"{kind} part {name!r}")
    return parts


def _is_later(part: Part, kind: Kind) -> bool:
    """Whether it is an action that an observation's own columns do not hold, as it comes from later rows."""
    return kind == "action" and part.ahead > 0


def action_keys(robot: Robot) -> set[str]:
    """Those under which an observation may hold an action. A column that the state also uses is none."""
    own = [part.name for part in robot.embodiment.action if not _is_later(part, "action")]
    action = {piece.column for name in own for piece in robot.action[name]}
    state = {piece.column for pieces in robot.state.values() for piece in pieces}
    return (action | {f"action.{name}" for name in robot.action}) - state


def camera_keys(robot: Robot) -> list[str]:
    return [*filter(None, robot.cameras), *(f"video.{view.name}" for view in robot.embodiment.listed_views)]


def _action(given: dict[str, Any], robot: Robot, size: int, batched: bool) -> dict[str, np.ndarray]:
    later = [f"action.{part.name}" for part in robot.embodiment.action if _is_later(part, "action")]
    if all(given.get(key) is None for key in later or action_keys(robot)):
        return {}
    parts = {name: _with_axes(part, 3, batched) for name, part in read_parts(given, robot, "action").items()}
    shapes = {part.shape[:2] for part in parts.values()}
    if len(shapes) > 1 or min(shapes)[0] != size:
        raise CotrainError(
            f"There are {size} sample(s), but the action has the leading axes {listing(sorted(shapes))}.",
            "Pass [B, steps, width], or for one sample [steps, width].",
        )
    return parts


def _texts(given: dict[str, Any], robot: Robot) -> dict[str, Any]:
    """`task` or `prompt` alone if given, as a dataset's row holds task indices in its other instruction columns."""
    keys = [
        key for key in ("task", "prompt") if given.get(key) is not None and (key == "task" or _holds_text(given[key]))
    ]
    if not keys:
        keys = [key for key in robot.instructions if key in given and key not in _INDICES]
        keys += [key for key in given if key.split(".")[0] in ("task", "annotation") and not is_label(key)]
    return {key: given[key].tolist() if isinstance(given[key], np.ndarray) else given[key] for key in keys}


def _holds_text(value: Any) -> bool:
    while isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.kind in "OSU"):
        value = value.tolist() if isinstance(value, np.ndarray) else next(iter(value), None)
    return isinstance(value, str | bytes) and bool(value.strip())


def _for_each_sample(text: Any, key: str, size: int, batched: bool) -> list[Any]:
    texts = list(text) if isinstance(text, list | tuple) and (batched or len(text) > 1) else [text] * size
    if len(texts) != size:
        raise CotrainError(
            f"`{key}` lists {len(texts)} instructions for {size} sample(s).", "Pass one, or one for each."
        )
    return texts


def _aligned(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """With the same leading axes. Those of length 1 may be missing, as [1] is one scalar or a batch of one."""
    leading = [values.shape[:-1] for values in columns.values()]
    if len({tuple(length for length in shape if length != 1) for shape in leading}) > 1:
        raise CotrainError(f"{listing(columns)} differ in their leading axes.", "Pass the same samples in each.")
    return {name: values.reshape(*max(leading, key=len), -1) for name, values in columns.items()}


def _vectors(value: Any, key: str, width: int) -> np.ndarray:
    array = as_numpy(value, key).astype(np.float64)
    if width == 1 and array.shape[-1:] != (1,):
        array = array[..., None]
    elif array.ndim > 1 and array.shape[-1] != width == array.shape[-2] * array.shape[-1] == array.shape[-1] ** 2:
        array = array.reshape(*array.shape[:-2], width)  # a matrix
    if array.shape[-1:] != (width,) or array.ndim > 3 or not array.size:
        raise CotrainError(
            f"{key}: shape {list(array.shape)}, but in training it was {width} wide.", "Pass the whole column."
        )
    return array


def _pictures(given: dict[str, Any], robot: Robot) -> list[np.ndarray | None]:
    pictures: list[np.ndarray | None] = []
    for view, camera in zip(robot.embodiment.listed_views, robot.cameras, strict=True):
        keys = (camera, f"video.{view.name}") if camera else ()
        key = next((key for key in keys if given.get(key) is not None), None)
        if key is None and not view.optional:
            raise CotrainError(f"The observation has no {camera!r}; it has: {listing(given)}.", "Add that camera.")
        array = as_pictures(given[key], key, (3, 4, 5)) if key else None
        pictures.append(array[..., ::-1] if array is not None and camera in robot.bgr_cameras else array)
    if all(array is None for array in pictures):
        raise CotrainError("The observation has no camera.", f"Add one of: {listing(filter(None, robot.cameras))}.")
    return pictures


def _with_axes(array: np.ndarray, rank: int, batched: bool) -> np.ndarray:
    """Add the batch and time axes that are missing."""
    if array.ndim == rank - 1:
        return array[:, None] if batched else array[None]
    return array if array.ndim == rank else array[None, None]


def _indices(given: dict[str, Any], size: int) -> dict[str, np.ndarray]:
    indices = {}
    for key in filter(given.__contains__, _INDICES):
        values = as_numpy(given[key], key).astype(np.int64)
        if values.size % size:
            raise CotrainError(f"{key}: {values.size} value(s) for {size} samples.", "Pass one for each.")
        values = values.reshape(size, -1)
        indices[key] = values if key == "frame_index" else values[:, 0]
    return indices


class ObservationEncoder:
    def __init__(self, saved: SavedProcessor, codec: MotionCodec) -> None:
        self._robot, self._format, self._view_count, self._codec = (
            saved.robot,
            saved.sample_format,
            saved.view_count,
            codec,
        )
        self._transforms = Transforms.of(self._format.transforms)
        self._trained_reach = {
            name: np.abs(np.vstack(list(part.values()))).max(axis=0)
            for name, part in saved.statistics.arrays().state.items()
            if part and ("state", name) in measured_parts(codec.chain.output, self._robot.embodiment.normalize)
        }
        self._masks_history = saved.masks_history
        self._rate = {"fps": np.array(saved.robot.steps_per_second, np.float32)} if saved.gives_fps else {}
        self._warned: set[str] = set()

    def samples(self, observation: Mapping[str, Any], batched: bool | None) -> list[Sample]:
        window = self._format.window
        context = ("history.",) * bool(window.history) + ("goal.",) * bool(window.goal)
        given = {key: value for key, value in flattened(observation).items() if not f"{key}.".startswith(context)}
        seen = read_observations(given, self._robot, window.block_steps // window.frame_stride, batched)
        size = len(seen.tasks)
        past = self._history(observation.get("history"), size) if window.history else []
        goal = [self._moment(observation.get("goal"), "goal", size)] if window.goal else []
        return [self._transforms(self._sample(seen, past, goal, index)) for index in range(size)]

    def _sample(self, seen: Observations, past: list[Moment | None], goal: list[Moment], index: int) -> Sample:
        window = self._format.window
        frames = next(clip for clip in seen.clips if clip is not None).shape[1]
        state, action = ({name: part[index] for name, part in parts.items()} for parts in (seen.state, seen.action))
        blocks = next(map(len, state.values()), max(1, (frames - 1) * window.frame_stride // window.block_steps))
        self._refuse_other_units(state, blocks)
        inputs = Inputs(
            self._instruction(seen, index),
            self._codec.encode_state(state, blocks),
            self._action(state, action) if action else None,
        )
        sample, scene = assemble(self._robot.embodiment, self._format, inputs, None)
        shown = _paint(scene, seen.clips, index, images := self._canvas(frames))
        sample |= picture_keys(images, np.ones(frames, bool), shown, self._view_count)

        context = self._canvas(len(past) + len(goal))
        for nth, moment in enumerate([*past, *goal]):
            if moment:
                _paint(scene, moment.clips, index, still := self._canvas(1))
                context[..., nth : nth + 1, :, :, :] = still
        if past:
            real = np.array([moment is not None for moment in past])
            known = [moment or next(filter(None, past), None) for moment in past]  # what stands in is masked
            states, actions = (
                {
                    name: np.stack([getattr(one, kind)[name][index] for one in known])
                    for name in getattr(self._robot, kind)
                }
                if real.any()
                else {}
                for kind in KINDS
            )
            sample |= history_keys(
                self._codec,
                self._format,
                states,
                actions,
                real,
                has_motion=bool(real.any()),
                with_masks=self._masks_history,
            )
        indices = {key: values[index] for key, values in seen.indices.items()}
        return sample | context_keys(context, sample.get("history_mask")) | indices | self._rate

    def _refuse_other_units(self, state: Parts, blocks: int) -> None:
        for name, values in self._codec.chain.final_state(state, blocks).items():
            if (trained := self._trained_reach.get(name)) is None:
                continue
            reach = np.fmax.reduce(np.abs(values), initial=0)
            # A joint that stood still near zero may well move as far as the others did.
            is_far = reach > np.maximum(_OTHER_UNITS * np.maximum(trained, np.median(trained)), 1)
            if is_far.any():
                at = is_far.argmax()
                raise CotrainError(
                    f"The state part {name!r} reaches {reach[at]:.4g}, and in training it reached {trained[at]:.4g}.",
                    "Pass it in the dataset's units, such as radians in place of degrees.",
                )

    def _instruction(self, seen: Observations, index: int) -> Instruction:
        instruction = choose_instruction(seen.tasks[index], None)
        unheard = set(seen.unused_texts) - self._warned
        if unheard and instruction.text is None and not self._format.always_use_default_instruction:
            self._warned |= unheard
            log.warning(
                "The observation has no instruction, so the default one is used, although there is text under %s. "
                "Pass the instruction as `task` or `prompt`.",
                listing(map(repr, sorted(unheard))),
            )
        return instruction

    def _action(self, state: Parts, action: Parts) -> Masked:
        """From parts [steps, width]. As in decoding, its blocks go with the latest states."""
        horizon, steps = self._format.window.block_steps, len(next(iter(action.values())))
        blocks, given = -(-steps // horizon), next(map(len, state.values()), 0)
        if given < blocks and self._codec.chain.needs_block_states:
            raise CotrainError(
                f"A relative action of {blocks} block(s) of {horizon} steps needs the state at the start of each.",
                "Pass the state as [blocks, width], or a shorter action.",
            )
        latest, rows = (
            np.maximum(np.arange(given - blocks, given), 0),
            np.minimum(np.arange(blocks * horizon), steps - 1),
        )
        motion = Motion(
            {name: part[latest] for name, part in state.items()},
            {name: part[rows].reshape(blocks, horizon, -1) for name, part in action.items()},
            {name: part[[0] * blocks] for name, part in state.items()},
        )
        encoded = self._codec.encode(motion, np.ones((blocks, horizon), bool))[1]
        return Masked(encoded.values[:steps], encoded.mask[:steps])

    def _history(self, given: Any, size: int) -> list[Moment | None]:
        offsets = list(self._format.window.history)
        if not isinstance(given, Sequence) or len(given) != len(offsets):
            raise CotrainError(
                f"This model was trained with the history {offsets}, so `history` must be a list of {len(offsets)}.",
                "Pass the observation and action of each of those steps, and None for one before the episode began.",
            )
        return [None if one is None else self._moment(one, f"history[{nth}]", size) for nth, one in enumerate(given)]

    def _moment(self, given: Any, name: str, size: int) -> Moment:
        if not isinstance(given, Mapping):
            raise CotrainError(f"This model needs `{name}`.", "Pass it as a dict, with the keys of an observation.")
        try:
            return read_moment(flattened(given), self._robot, size, has_motion=name != "goal")
        except CotrainError as error:
            raise error.within(name) from None

    def _canvas(self, frames: int) -> np.ndarray:
        return np.empty(self._format.video.shape(frames, self._view_count), np.uint8)


def _paint(scene: CanvasSpec, clips: list[np.ndarray | None], index: int, canvas: np.ndarray) -> tuple[bool, ...]:
    return paint_canvas(scene, [None if clip is None else Clip.from_rgb(clip[index]) for clip in clips], canvas)
