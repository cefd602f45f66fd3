"""Lay out the demo's folder: an expert's recordings for each dataset, a small tokenizer, and the recipe."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cotrain.demo.scene import COLOURS, ROWS, SKIN, Scene
from cotrain.demo.writing import Episode, build_tokenizer, write_clips, write_dataset
from cotrain.errors import CotrainError
from cotrain.progress import tracked
from cotrain.recipe.embodiment import Embodiment
from cotrain.recipe.loading import CONFIGS, load_embodiment, load_mixture
from cotrain.recipe.mixture import ArrayFiles
from cotrain.text.prompts import NEGATIVE_PROMPT
from cotrain.video.encode import Encoding

FPS = 10
_ROBOT_EPISODES, _CLIPS = 120, 8
_ENCODING = Encoding(keyframe_interval=ROWS, options={"preset": "ultrafast"})


def prepare_demo(folder: Path, seed: int = 0) -> Path:
    """Returns the recipe's path."""
    text = (CONFIGS / "mixtures" / "demo.yaml").read_text(encoding="utf-8")
    path = folder / "mix.yaml"
    if path.is_file() and path.read_text(encoding="utf-8", errors="replace") != text:
        raise CotrainError(
            "differs from the demo's recipe, which would replace it.",
            f"Train on it with `cotrain fit {path}`, or choose another --output.",
            file=path,
        )
    if not path.is_file() and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CotrainError(
            "holds something other than the demo, which it might overwrite.", "Choose another --output.", file=folder
        )
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")

    recipe = load_mixture(path)
    words = [NEGATIVE_PROMPT, "grasp the block.", *COLOURS]
    for number, entry in enumerate(tracked(recipe.datasets, "Rendering datasets", len(recipe.datasets))):
        embodiment, rng = load_embodiment(entry.embodiment or {}), np.random.default_rng([seed, number])
        if entry.instance or not embodiment.action:
            _render_clips(Path(entry.path), embodiment, entry.annotations, rng)
        else:
            _render_robot(Path(entry.path), embodiment, rng)
        words.append(embodiment.prompt or "")
    build_tokenizer(folder / "tokenizer", words)
    return path


def arm_joints(embodiment: Embodiment) -> list[int]:
    """Its parts must be joints and gripper for each arm."""
    return [part.width or 0 for part in embodiment.state[::2]]


def _render_robot(root: Path, embodiment: Embodiment, rng: np.random.Generator) -> None:
    cameras, episodes = [view.name for view in embodiment.listed_views], []
    for _ in range(_ROBOT_EPISODES):
        scenes = Scene.random(arm_joints(embodiment), rng).demonstration()
        pictures = np.array([scene.pictures(len(cameras)) for scene in scenes])
        videos = {f"observation.images.{name}": pictures[:, at] for at, name in enumerate(cameras)}
        columns = {
            "observation.state": np.array([scene.state for scene in scenes], np.float32),
            "action": _actions(scenes),
        }
        episodes.append(Episode(videos, columns, [scene.instruction for scene in scenes]))
    parts = {name: {"start": place.start, "end": place.stop} for name, place in _places(embodiment).items()}
    modality: dict[str, Any] = {"state": parts, "action": parts, "video": {name: {} for name in cameras}}
    write_dataset(root, episodes, version="v3.0", fps=FPS, modality=modality, encoding=_ENCODING)


def _render_clips(
    root: Path, embodiment: Embodiment, annotations: Sequence[str | ArrayFiles], rng: np.random.Generator
) -> None:
    """Of a robot's canvas, or with no parts of a person's arm. The expert's actions stand in for a model's labels."""
    joints, clips = arm_joints(embodiment), []
    for number in range(_CLIPS):
        scenes = Scene.random(joints or [3], rng).demonstration()
        frames = [scene.canvas() if joints else scene.pictures(1, SKIN)[0] for scene in scenes]
        clips.append((np.array(frames), scenes[0].instruction))
        for item in annotations:
            assert isinstance(item, ArrayFiles)
            path, actions = Path(item.files.replace("{stem}", str(number))), _actions(scenes)
            path.parent.mkdir(parents=True, exist_ok=True)
            if joints:
                parts: Any = {f"action.{name}": actions[:, place] for name, place in _places(embodiment).items()}
                np.savez(path, **parts)
            else:
                np.save(path, np.tanh(4 * (actions - [scene.state for scene in scenes])))
    write_clips(root, clips, FPS, _ENCODING)


def _actions(scenes: list[Scene]) -> np.ndarray:
    return np.array([scene.expert_action() for scene in scenes], np.float32)


def _places(embodiment: Embodiment) -> dict[str, slice]:
    ends = np.cumsum([part.width for part in embodiment.state]).tolist()
    return {part.name: slice(end - (part.width or 0), end) for part, end in zip(embodiment.state, ends, strict=True)}
