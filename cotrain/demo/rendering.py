"""Render a dataset that fits an embodiment recipe."""

from pathlib import Path
from typing import Any

import numpy as np

from cotrain.demo.scene import BLOCKS, METAL, SKIN, Arm, film
from cotrain.demo.writing import Episode, write_clips, write_dataset
from cotrain.media.encoding import Encoding
from cotrain.recipe.embodiment import PSEUDO_ACTION_COLUMNS, Embodiment, Instance

TASKS = {colour: f"Wave at the {colour} block." for colour in BLOCKS}
_EPISODES, _ROWS, _FPS = 4, 140, 15
_ENCODING = Encoding(options={"preset": "veryfast"})


def render_dataset(root: Path, embodiment: Embodiment, instance: Instance, rng: np.random.Generator) -> None:
    """The embodiment's parts must be joints and gripper for each arm; with none, it shows a person's arms."""
    joints = [part.width or 0 for part in embodiment.state[::2]]
    cameras = [view.name for view in embodiment.listed_views] or ["head"]
    ends = np.cumsum([part.width for part in embodiment.state]).tolist()
    parts = {
        part.name: {"start": end - (part.width or 0), "end": end}
        for part, end in zip(embodiment.state, ends, strict=True)
    }
    modality: dict[str, Any] = {"state": parts, "action": parts, "video": {name: {} for name in cameras}}
    episodes = [_episode(joints, cameras, instance, rng) for _ in range(_EPISODES)]
    if episodes[0].columns:
        version = "v3.0" if len(joints) == 2 else "v2.0"
        write_dataset(root, episodes, version=version, fps=_FPS, modality=modality, encoding=_ENCODING)
    else:  # with no numbers, it is a plain folder of clips
        clips = [(frames, one.tasks[0]) for one in episodes for frames in one.videos.values()]
        write_clips(root, clips, _FPS, _ENCODING)


def _episode(joints: list[int], cameras: list[str], instance: Instance, rng: np.random.Generator) -> Episode:
    counts = joints or [3, 3]
    bases = np.linspace(-1, 1, len(counts) + 2)[1:-1] * 1.3
    arms = [Arm.wandering(complex(base), count, _ROWS + 1, rng) for base, count in zip(bases, counts, strict=True)]
    block = str(rng.choice(list(BLOCKS)))
    fixed_cameras = max(1, len(cameras) - len(arms))  # the others ride on the hands
    videos = {
        f"observation.images.{name}": film(
            arms,
            BLOCKS[block],
            METAL if joints else SKIN,
            at,
            follows=arms[at - fixed_cameras] if at >= fixed_cameras else None,
        )[:-1]
        for at, name in enumerate(cameras)
    }
    poses = np.concatenate([values for arm in arms for values in (arm.joints, arm.opening)], axis=1).astype(np.float32)
    columns = {"observation.state": poses[:-1], "action": poses[1:]} if joints else {}  # an action is the next pose
    if instance in PSEUDO_ACTION_COLUMNS:
        columns[PSEUDO_ACTION_COLUMNS[instance]] = np.tanh(10 * np.diff(poses, axis=0))
    return Episode(videos, columns, [TASKS[block]] * _ROWS)
