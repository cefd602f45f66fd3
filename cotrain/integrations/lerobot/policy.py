"""What a LeRobot checkpoint holds of cotrain, and the policy that drives a robot with it."""

import copy
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.processor import ProcessorStep, ProcessorStepRegistry
from lerobot.utils.constants import ACTION, OBS_STATE, POLICY_POSTPROCESSOR_DEFAULT_NAME, PRETRAINED_MODEL_DIR

from cotrain.arrays import flattened
from cotrain.artifacts.checkpoint import state_in
from cotrain.artifacts.state import STATE_FILE
from cotrain.errors import CotrainError
from cotrain.integrations.lerobot.batches import Features
from cotrain.output import write_text
from cotrain.serving.observation import action_keys, camera_keys
from cotrain.serving.processor import Processor

_STEP = "cotrain_processors"


@ProcessorStepRegistry.register(name=_STEP)
class SavedProcessors(ProcessorStep):
    """The last step of a policy's postprocessor. It puts the stream's state wherever LeRobot saves the policy.

    It refuses to run, since LeRobot's own tools would otherwise send a robot normalised numbers.
    """

    def __init__(self, features: dict[str, Any], state: str = STATE_FILE) -> None:
        self.features = Features(**features)
        self.current_state: Callable[[], dict[str, Any]] = lambda: state_in(Path(state).parent)

    def __call__(self, transition: Any) -> Any:
        raise CotrainError(
            "This policy's actions are normalised for each robot.",
            "Load it with cotrain.integrations.lerobot.LeRobotPolicy.from_checkpoint.",
        )

    def get_config(self) -> dict[str, Any]:
        return {"features": asdict(self.features)}

    def save_artifacts(self, save_directory: Path) -> dict[str, str]:
        write_text(save_directory / STATE_FILE, json.dumps(self.current_state()))
        return {"state": STATE_FILE}

    def transform_features(self, features: Any) -> Any:
        return features


def saved_features(folder: Path) -> Features | None:
    """Of a `pretrained_model`; None unless cotrain trained it."""
    if not (folder / STATE_FILE).is_file():
        return None
    steps = json.loads((folder / f"{POLICY_POSTPROCESSOR_DEFAULT_NAME}.json").read_bytes())["steps"]
    return next(Features(**step["config"]["features"]) for step in steps if step.get("registry_name") == _STEP)


def take_saved(postprocessor: Any) -> SavedProcessors | None:
    """Remove that step from a pipeline."""
    saved = next((step for step in postprocessor.steps if isinstance(step, SavedProcessors)), None)
    postprocessor.steps = [step for step in postprocessor.steps if step is not saved]
    return saved


class LeRobotPolicy:
    """A trained policy for one robot. As with a `PolicyRunner`, call `step` at `processor.steps_per_second`.

    Attributes:
        policy: LeRobot's.
        processor: The robot's.
    """

    def __init__(
        self, policy: Any, pipelines: tuple[Any, Any], processor: Processor, features: Features, dataset: str
    ) -> None:
        self.policy, self.processor, self._features, self._dataset = policy, processor, features, dataset
        self._before, self._after = pipelines
        self._chunk_steps = getattr(policy.config, "n_action_steps", None)
        is_averaged = getattr(policy.config, "temporal_ensemble_coeff", None) is not None
        if (is_averaged or not self._chunk_steps) and processor.has_relative_actions:
            cause = "The robot's actions are relative, and this policy does not say when it predicts them."
            raise CotrainError(cause, "Turn off its temporal ensemble, or use a policy that has `n_action_steps`.")
        self.reset()

    @classmethod
    def from_checkpoint(
        cls, folder: str | os.PathLike[str], dataset: int | str = 0, *, device: str | None = None
    ) -> Self:
        """From a checkpoint, or its `pretrained_model`. `dataset` is an index in the mixture, or a name."""
        path = Path(folder).expanduser()
        path = path / PRETRAINED_MODEL_DIR if (path / PRETRAINED_MODEL_DIR).is_dir() else path
        state = state_in(path)
        processor = Processor.from_checkpoint(state, dataset)
        config = PreTrainedConfig.from_pretrained(path)
        config.device = device or config.device
        policy = get_policy_class(config.type).from_pretrained(path, config=config)
        on_device = {"device_processor": {"device": config.device}}
        before, after = make_pre_post_processors(config, path, preprocessor_overrides=on_device)
        saved = take_saved(after)
        assert saved
        name = dataset if isinstance(dataset, str) else list(state["processors"])[dataset]
        return cls(policy, (before, after), processor, saved.features, name)

    def reset(self) -> None:
        """Forget the episode so far."""
        self.policy.reset()
        self._chunk: list[np.ndarray] = []  # its normalised actions since it last predicted
        self._anchor: dict[str, Any] = {}  # the observation then
        self._task: object = None

    def inputs(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        """What LeRobot's policy takes for one observation."""
        keys = self._features.observation(self.processor.encode(observation, batched=False), [self._dataset])
        keys |= {key: keys[key][:, -1] / 255 for key in self._features.cameras}
        return self._before(keys | ({OBS_STATE: keys[OBS_STATE][:, -1]} if OBS_STATE in keys else {}))

    @torch.inference_mode()
    def step(self, observation: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """One step's named parts, float64 [width] in the robot's units. A new task starts the policy afresh."""
        robot = self.processor.robot
        given = {key: value for key, value in flattened(observation).items() if key not in action_keys(robot)}
        if (task := repr([given.get(key) for key in ("task", "prompt", *robot.instructions)])) != self._task:
            self.reset()
            self._task = task
        if len(self._chunk) in (0, self._chunk_steps or 1):
            self._chunk = []
            self._anchor = copy.deepcopy({key: value for key, value in given.items() if key not in camera_keys(robot)})
        selected = self.policy.select_action(self.inputs(given))
        action = self._after(selected[ACTION] if isinstance(selected, Mapping) else selected)
        self._chunk.append(action[0].float().cpu().numpy())
        return {name: part[-1] for name, part in self.processor.decode(np.stack(self._chunk), self._anchor).items()}
