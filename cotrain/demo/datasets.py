"""Lay out the demo's folder: datasets that fit their embodiments, a tokenizer if need be, and the recipe."""

import logging
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from cotrain.demo.scene import BLOCKS, METAL, SKIN, Arm, film
from cotrain.demo.writing import Episode, build_tokenizer, write_clips, write_dataset
from cotrain.errors import CotrainError
from cotrain.progress import tracked
from cotrain.recipe.embodiment import PSEUDO_ACTION_COLUMNS, Embodiment, Instance
from cotrain.recipe.loading import CONFIGS, load_embodiment, load_mixture
from cotrain.recipe.mixture import Mixture
from cotrain.text.prompts import NEGATIVE_PROMPT
from cotrain.video.encode import Encoding

TASKS = {colour: f"Wave at the {colour} block." for colour in BLOCKS}
_EPISODES, _ROWS, _FPS = 4, 140, 15
_ENCODING = Encoding(options={"preset": "veryfast"})

log = logging.getLogger(__name__)

_PATIENCE_S = 10
_LOAD_TOKENIZER = "import sys; from cotrain.text.tokenizer import load_tokenizer; load_tokenizer(sys.argv[1])"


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


def prepare_demo(folder: Path, *, needs_tokenizer: bool = True) -> Path:
    """Returns the recipe's path."""
    text = (CONFIGS / "mixtures" / "demo.yaml").read_text(encoding="utf-8")
    path = folder / "mix.yaml"
    with_own_tokenizer = text.replace(Mixture.model_fields["tokenizer"].default, "./tokenizer")
    if path.is_file() and path.read_text(encoding="utf-8", errors="replace") not in (text, with_own_tokenizer):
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
    prompts = [NEGATIVE_PROMPT, *(task.lower() for task in TASKS.values())]
    for number, entry in enumerate(tracked(recipe.datasets, "Rendering datasets", len(recipe.datasets))):
        embodiment = load_embodiment(entry.embodiment or {})
        render_dataset(
            Path(entry.path), embodiment, entry.instance or embodiment.instance, np.random.default_rng(number)
        )
        prompts.append(embodiment.prompt or "")
    if needs_tokenizer and not _loads_soon(recipe.tokenizer):
        log.warning(
            "%s did not load within %d seconds, so the demo builds a small tokenizer. Its ids are not UMT5's.",
            *(recipe.tokenizer, _PATIENCE_S),
        )
        build_tokenizer(folder / "tokenizer", prompts)
        path.write_text(with_own_tokenizer, encoding="utf-8")
    return path


def _loads_soon(tokenizer: str) -> bool:
    """In a process of its own, as a download that hangs cannot be stopped otherwise."""
    try:
        command = [sys.executable, "-c", _LOAD_TOKENIZER, tokenizer]
        return subprocess.run(command, capture_output=True, timeout=_PATIENCE_S, check=False).returncode == 0
    except subprocess.TimeoutExpired:
        return False
