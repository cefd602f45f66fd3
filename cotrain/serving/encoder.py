"""Raw observations to samples, by the code that makes training's."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cotrain.arrays import flattened
from cotrain.artifacts.processor import SavedProcessor
from cotrain.errors import CotrainError, listing
from cotrain.media.clip import Clip
from cotrain.render.canvas import paint_canvas
from cotrain.samples.assembly import Inputs, Sample, assemble, context_keys, history_keys, picture_keys
from cotrain.samples.scene import Scene
from cotrain.samples.transforms import Transforms
from cotrain.serving.observation import Moment, Observations, read_moment, read_observations
from cotrain.steps.codec import MotionCodec
from cotrain.steps.masked import Masked
from cotrain.steps.normalizer import measured_parts
from cotrain.steps.space import KINDS, Motion, Parts
from cotrain.text.instructions import Instruction, choose_instruction

log = logging.getLogger(__name__)

_OTHER_UNITS = 10  # times as large; degrees are 57 times radians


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
                _paint(scene, moment.clips, index, context[nth : nth + 1])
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
            sample |= history_keys(self._codec, self._format, states, actions, real, has_motion=bool(real.any()))
        indices = {key: values[index] for key, values in seen.indices.items()}
        return sample | context_keys(context, sample.get("history_mask")) | indices

    def _refuse_other_units(self, state: Parts, blocks: int) -> None:
        for name, values in self._codec.chain.states(state, blocks)[-1].items():
            if (trained := self._trained_reach.get(name)) is None:
                continue
            reach = np.abs(values).max(axis=0, initial=0)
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
        if given < blocks and any(dimension.relative for dimension in self._codec.chain.output.dimensions("action")):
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
        return np.empty((frames, self._format.video.height, self._format.video.width, 3), np.uint8)


def _paint(scene: Scene, clips: list[np.ndarray | None], index: int, canvas: np.ndarray) -> tuple[bool, ...]:
    return paint_canvas(scene, [None if clip is None else Clip.from_rgb(clip[index]) for clip in clips], canvas)
