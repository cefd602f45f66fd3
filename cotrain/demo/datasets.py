"""Lay out the demo's folder: an expert's recordings for each dataset, a small tokenizer, and the recipe."""

from pathlib import Path
from typing import Any

import numpy as np

from cotrain.demo.scene import COLOURS, METAL, SKIN, Scene
from cotrain.demo.writing import Episode, build_tokenizer, write_clips, write_dataset
from cotrain.errors import CotrainError
from cotrain.progress import tracked
from cotrain.recipe.embodiment import PSEUDO_ACTION_COLUMNS, Embodiment, Instance
from cotrain.recipe.loading import CONFIGS, load_embodiment, load_mixture
from cotrain.text.prompts import NEGATIVE_PROMPT
from cotrain.video.encode import Encoding

FPS = 10
_ROWS = 11
_ROBOT_EPISODES, _OTHER_EPISODES = 120, 8
_ENCODING = Encoding(keyframe_interval=_ROWS, options={"preset": "ultrafast"})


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
        render_dataset(Path(entry.path), embodiment, entry.instance or embodiment.instance, rng)
        words.append(embodiment.prompt or "")
    build_tokenizer(folder / "tokenizer", words)
    return path


def arm_joints(embodiment: Embodiment) -> list[int]:
    """Its parts must be joints and gripper for each arm."""
    return [part.width or 0 for part in embodiment.state[::2]]


def render_dataset(root: Path, embodiment: Embodiment, instance: Instance, rng: np.random.Generator) -> None:
    """An embodiment with no parts shows a person's arms."""
    cameras = [view.name for view in embodiment.listed_views] or ["head"]
    count = _ROBOT_EPISODES if instance == "ordinary" else _OTHER_EPISODES
    episodes = [_episode(arm_joints(embodiment), cameras, instance, rng) for _ in range(count)]
    if not episodes[0].columns:
        clips = [(frames, episode.tasks[0]) for episode in episodes for frames in episode.videos.values()]
        write_clips(root, clips, FPS, _ENCODING)
        return
    ends = np.cumsum([part.width for part in embodiment.state]).tolist()
    parts = {
        part.name: {"start": end - (part.width or 0), "end": end}
        for part, end in zip(embodiment.state, ends, strict=True)
    }
    modality: dict[str, Any] = {"state": parts, "action": parts, "video": {name: {} for name in cameras}}
    version = "v3.0" if instance == "ordinary" else "v2.1"
    write_dataset(root, episodes, version=version, fps=FPS, modality=modality, encoding=_ENCODING)


def _episode(joints: list[int], cameras: list[str], instance: Instance, rng: np.random.Generator) -> Episode:
    scenes = [Scene.random(joints or [3], rng)]
    for _ in range(_ROWS):
        scenes.append(scenes[-1].after(scenes[-1].expert_action()))
    pictures = np.array([scene.pictures(len(cameras), METAL if joints else SKIN) for scene in scenes[:-1]])
    videos = {f"observation.images.{name}": pictures[:, at] for at, name in enumerate(cameras)}
    states = np.array([scene.state for scene in scenes], np.float32)
    columns = {"observation.state": states[:-1], "action": states[1:]} if joints else {}
    if instance in PSEUDO_ACTION_COLUMNS:
        columns[PSEUDO_ACTION_COLUMNS[instance]] = np.tanh(4 * np.diff(states, axis=0))
    return Episode(videos, columns, [scenes[0].instruction] * _ROWS)
