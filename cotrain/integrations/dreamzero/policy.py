"""DreamZeroPolicy: raw observations to actions in the robot's units, through the processor that training saved."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import yaml

from cotrain.errors import CotrainError
from cotrain.integrations.dreamzero.checkout import dreamzero_module
from cotrain.integrations.dreamzero.fixes import FRAMES_PER_LATENT
from cotrain.integrations.dreamzero.shapes import serve_any_shape
from cotrain.samples.collate import Batch
from cotrain.serving.processor import Processor
from cotrain.serving.runner import PolicyRunner

# Its sampler is compiled anew for each step and shape, and fails at torch's own limits.
_COMPILE_LIMITS = {"recompile_limit": 800, "accumulated_recompile_limit": 2000}


class DreamZeroPolicy(PolicyRunner):
    """DreamZero's model for one robot, to drive by `step`, or by the `infer` that its `WebsocketPolicyServer` calls.

    Args:
        model: Its `VLA`, ready for inference.
        processor: The robot's.

    Attributes:
        outputs: The model's latest: `action_pred` [1, 24, 32], normalised, and the latents `video_pred`.
    """

    def __init__(self, model: Any, processor: Processor) -> None:
        block_frames = model.action_head.num_frame_per_block * FRAMES_PER_LATENT + 1
        super().__init__(processor, self._next_block, frames=block_frames)
        serve_any_shape(model.action_head)
        self.model, self._block_frames = model, block_frames
        self.outputs: dict[str, torch.Tensor] = {}

    @classmethod
    def from_checkpoint(cls, folder: str | os.PathLike[str], dataset: int | str = 0) -> Self:
        """From a checkpoint or a finished run. `dataset` is an index in the mixture, or a name."""
        processor = Processor.from_checkpoint(folder, dataset)
        model = _trained_model(Path(folder).expanduser()).eval().requires_grad_(False)
        head = model.action_head
        if head.train_architecture == "lora":
            head.model = head.model.merge_and_unload()
        model.to(head._device, torch.bfloat16).post_initialize()
        return cls(model, processor)

    def infer(self, observation: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """One block of actions: named parts, float64 [24, width].

        Each camera has one frame, which starts the model's memory afresh; or the frames since the last call, which
        add to it: 9 at the recipe's `frame_stride`, or the 4 that DreamZero's own client sends.
        """
        inputs = self.processor.encode(observation, batched=False)
        block = self._block_frames
        samples, frames = inputs["images"].shape[:2]
        states = inputs["state"].shape[1]
        if samples != 1 or frames not in (1, FRAMES_PER_LATENT, block) or states != 1:
            raise CotrainError(
                f"The observation has {samples} sample(s) of {frames} frame(s) and {states} state(s).",
                f"Pass one state, and 1, {FRAMES_PER_LATENT} or {block} frames from each camera.",
            )
        return self.processor.decode(self._next_block(inputs)[0], observation)

    def reset(self, info: object = None) -> None:
        """Forget the episode so far."""
        super().reset()
        self.model.action_head.language = None

    def _next_block(self, inputs: Batch) -> torch.Tensor:
        if not inputs["frame_mask"].all():  # an episode begins with its one frame
            inputs = inputs | {key: inputs[key][:, -1:] for key in ("images", "frame_mask")}
        with torch.inference_mode(), torch._dynamo.config.patch(_COMPILE_LIMITS):
            self.outputs = dict(self.model.lazy_joint_video_action_causal(inputs))
        return self.outputs["action_pred"].float().cpu()


def _trained_model(folder: Path) -> Any:
    vla = dreamzero_module("model.dreamzero.base_vla")
    try:
        run = yaml.safe_load((folder / "experiment_cfg/conf.yaml").read_bytes())
        config = json.loads((folder / "config.json").read_bytes())
        next(folder.glob("model*.safetensors"))  # without any, DreamZero would go on with untrained weights
    except (OSError, StopIteration):
        raise CotrainError(
            "lacks its weights, config.json or experiment_cfg/conf.yaml.",
            "Name a checkpoint or a finished run of `python -m cotrain.integrations.dreamzero`.",
            file=folder,
        ) from None
    if not run["save_lora_only"]:
        return vla.VLA.from_pretrained(str(folder))
    if not run["pretrained_model_path"]:
        return vla.VLA.load_lora(str(folder))
    # `load_lora` would put the adapters on Wan's weights, and not on those that they were trained on.
    model = vla.VLA.from_pretrained_for_tuning(run["pretrained_model_path"], vla.VLAConfig(**config))
    model.load_lora_weight(str(folder))
    return model
