"""Drive the demo's robots through a processor and a runner, on scenes that training has not seen."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from cotrain import PolicyRunner, Processor
from cotrain.demo.datasets import FPS, arm_joints
from cotrain.demo.scene import SIZE, Scene
from cotrain.example.fit import CHECKPOINT
from cotrain.example.model import WorldActionModel
from cotrain.progress import tracked
from cotrain.samples.collate import Batch
from cotrain.tools.preview.pictures import write_clip

Predict = Callable[[Batch], Any]

_ROBOTS = ("one_arm", "two_arms")
_STEPS = 16
_UNSEEN = 1000  # in place of a dataset's number, for the scenes' seed
_SCALE = 4  # of the video


def close_the_loop(folder: Path, seed: int, trials: int) -> dict[str, list[float]]:
    """By robot, how often the trained policy and a random one succeed. Saves the processors and a video."""
    model = WorldActionModel.load_from_checkpoint(folder / CHECKPOINT, "cpu").eval()
    processors, rates = [], {}
    for name in tracked(_ROBOTS, "Driving the robots", len(_ROBOTS)):
        Processor.from_checkpoint(folder / CHECKPOINT, name).save(folder / "processors" / name)
        processor = Processor.load(folder / "processors" / name)
        random = random_policy(processor, model.hparams["action_dim"])
        rates[name] = [success_rate(processor, policy, seed, trials) for policy in (model.predict, random)]
        processors.append(processor)
    write_rollouts(folder / "rollout.mp4", processors, model, seed)
    return rates


def success_rate(
    processor: Processor, predict: Predict, seed: int = 0, trials: int = 50, *, swaps_instruction: bool = False
) -> float:
    runner, rng = PolicyRunner(processor, predict), np.random.default_rng([seed, _UNSEEN])
    scenes = [Scene.random(arm_joints(processor.robot.embodiment), rng) for _ in range(trials)]
    return float(np.mean([_rollout(runner, scene, swaps_instruction)[-1].is_solved for scene in scenes]))


def random_policy(processor: Processor, width: int) -> Predict:
    rng = np.random.default_rng(0)
    return lambda inputs: rng.uniform(-1, 1, (1, processor.window.block_steps, width))


def _rollout(runner: PolicyRunner, scene: Scene, swaps_instruction: bool = False) -> list[Scene]:
    processor, scenes = runner.processor, [scene]
    cameras = processor.robot.cameras
    other = next(colour for colour in scene.blocks if colour != scene.target)
    task = scene.instruction.replace(scene.target, other) if swaps_instruction else scene.instruction
    runner.reset()
    for _ in range(_STEPS):
        pictures = dict(zip(map(str, cameras), scene.pictures(len(cameras)), strict=True))
        action = runner.step({**pictures, "observation.state": scene.state, "task": task})
        scene = scene.after(processor.flat_action(action))
        scenes.append(scene)
    return scenes


def write_rollouts(path: Path, processors: list[Processor], model: WorldActionModel, seed: int = 0) -> None:
    """Three trials of each robot, beside what the model imagined for each block as it began."""
    frames = []
    for processor in processors:
        rng = np.random.default_rng([seed, _UNSEEN])
        for _ in range(3):
            frames += _filmed(processor, model, Scene.random(arm_joints(processor.robot.embodiment), rng))
    write_clip(path, frames, FPS)


def _filmed(processor: Processor, model: WorldActionModel, first: Scene) -> list[np.ndarray]:
    imagined: list[np.ndarray] = []

    def predict(inputs: Batch) -> Any:
        action, video = model.predict(inputs, with_video=True)
        imagined.extend(video[0, np.arange(action.shape[1]) * video.shape[1] // action.shape[1]].numpy())
        return action

    scenes, frames = _rollout(PolicyRunner(processor, predict), first), []
    height, width = (side * _SCALE for side in SIZE)
    for scene, canvas in zip(scenes[1:], imagined, strict=False):
        expected = Image.fromarray(canvas).resize((width, height), Image.Resampling.BICUBIC)
        frame = Image.fromarray(np.hstack([scene.pictures(1, scale=_SCALE)[0], np.asarray(expected)]))
        draw = ImageDraw.Draw(frame)
        draw.text((4, 2), scene.instruction, font_size=14)
        draw.text((width + 4, 2), "What the model expects", font_size=14)
        frames.append(np.asarray(frame))
    return frames
