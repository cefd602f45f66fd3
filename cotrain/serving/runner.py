"""PolicyRunner: the control loop round a processor and a model."""

import copy
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cotrain.arrays import as_numpy, as_pictures, flattened
from cotrain.errors import CotrainError
from cotrain.samples.collate import Batch
from cotrain.serving.observation import action_keys, camera_keys, read_parts
from cotrain.serving.processor import Processor


class PolicyRunner:
    """Gives a robot one action for each observation. Call `step` at `processor.steps_per_second`.

    Args:
        processor: The robot's.
        predict: Takes what `Processor.encode` gives, and returns normalised actions [1, steps, width].
        execute_steps: How many of those to carry out before predicting again; by default the first block.
        frames: How many frames the model gets, `window.frame_stride` steps apart and ending with the present one.
            Before the episode began, the first is repeated, with `frame_mask` false.
    """

    def __init__(
        self,
        processor: Processor,
        predict: Callable[[Batch], Any],
        execute_steps: int | None = None,
        *,
        frames: int = 1,
    ) -> None:
        for name, count in (("execute_steps", execute_steps), ("frames", frames)):
            if count is not None and not (isinstance(count, int) and count > 0):
                raise CotrainError(f"{name} is {count!r}.", "Give a whole number from 1.")
        self.processor, self._predict, self._execute_steps = processor, predict, execute_steps
        self._frame_offsets = [-processor.window.frame_stride * nth for nth in reversed(range(frames))]
        depth = -min(*self._frame_offsets, *processor.history_offsets, 0)
        self._past: deque[dict[str, Any]] = deque(maxlen=depth)  # observations, each with the action that was given
        self._predicted = np.zeros((0, 0))  # normalised [steps, width]
        self._states: list[dict[str, np.ndarray]] = []  # at the start of each of its blocks that has begun
        self._queue: deque[dict[str, np.ndarray]] = deque()

    def reset(self) -> None:
        """Forget the episode so far."""
        self._past.clear()
        self._queue.clear()
        self._predicted, self._states = np.zeros((0, 0)), []

    def step(self, observation: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """One step's named parts, float64 [width] in the robot's units. The observation has one frame and one state."""
        ignored = action_keys(self.processor.robot)
        given = {key: value for key, value in flattened(observation).items() if key not in ignored}
        if not self._queue:
            if len(self._states) * self.processor.window.block_steps >= len(self._predicted):
                self._predicted, self._states = self._prediction(given, observation.get("goal")), []
            self._decode_next_block(given)
        action = self._queue.popleft()
        if self._past.maxlen:  # a copy, since cameras reuse their buffers
            self._past.append(copy.deepcopy(given | {f"action.{name}": part for name, part in action.items()}))
        return action

    def _prediction(self, given: dict[str, Any], goal: object) -> np.ndarray:
        history = [self._past[at] if -at <= len(self._past) else None for at in self.processor.history_offsets]
        context = ({"history": history} if history else {}) | ({} if goal is None else {"goal": goal})
        inputs = self.processor.encode(given | self._clips(given) | context, batched=False)
        if inputs["frame_mask"].shape != (1, len(self._frame_offsets)):
            raise CotrainError("The observation has several frames.", "Pass the present one, and set `frames`.")
        inputs["frame_mask"][0, : sum(-at > len(self._past) for at in self._frame_offsets)] = False

        predicted = as_numpy(self._predict(inputs), "predict")
        if predicted.ndim != 3 or len(predicted) != 1 or predicted.shape[1] < (self._execute_steps or 1):
            advice = f"It must give [1, steps, width], with at least {self._execute_steps or 1} step(s)."
            raise CotrainError(f"`predict` gave the shape {list(predicted.shape)}.", advice)
        return predicted[0, : self._execute_steps or self.processor.window.block_steps].copy()

    def _clips(self, given: dict[str, Any]) -> dict[str, np.ndarray]:
        """By camera, uint8 [frames, H, W, 3]."""
        seen = [*self._past, given]
        moments = [seen[max(len(self._past) + at, 0)] for at in self._frame_offsets]
        keys = [key for key in camera_keys(self.processor.robot) if len(moments) > 1 and given.get(key) is not None]
        clips = {}
        for key in keys:
            pictures = [as_pictures(given[key] if one.get(key) is None else one[key], key, (3,)) for one in moments]
            clips[key] = np.stack(pictures)
        return clips

    def _decode_next_block(self, given: dict[str, Any]) -> None:
        """A relative action refers to the state at its block's start, which is known only once that is reached."""
        state = read_parts(given, self.processor.robot, "state")
        states = [*self._states, {name: part.reshape(-1) for name, part in state.items()}]
        stacked = {f"state.{name}": np.stack([one[name] for one in states]) for name in state}
        block_steps = self.processor.window.block_steps
        begun = self._predicted[: len(states) * block_steps]
        parts = self.processor.decode(begun, stacked)
        if any(np.isnan(part).any() for part in parts.values()):
            raise CotrainError(
                "The action refers to a part of the state that is masked.", "Wait until that is seen again."
            )
        steps = range(len(self._states) * block_steps, len(begun))
        self._queue.extend({name: part[step] for name, part in parts.items()} for step in steps)
        self._states = states
