"""These need LeRobot, in the environment that scripts/test-lerobot makes."""

import json
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

from cotrain.testing import Encoding, Episode, write_clips, write_dataset
from tests.formats.hdf5_files import write_hdf5
from tests.formats.rlds_writing import simple_episode, write_rlds

SIZE = (32, 48)
LENGTHS = (70, 45)
CAMERAS = ["observation.images.top", "observation.images.wrist"]

needs_lerobot = pytest.mark.skipif(find_spec("lerobot") is None, reason="needs LeRobot")


def recording(seed, length, width):
    """Frames of smooth colours, a state, and an action close to it."""
    rng = np.random.default_rng(seed)
    corners = rng.integers(256, size=(length, 2, 2, 3), dtype=np.uint8)
    frames = np.array([Image.fromarray(one).resize(SIZE[::-1], Image.Resampling.BILINEAR) for one in corners])
    state = (rng.normal(size=(length, width)).cumsum(axis=0) / 10).astype(np.float32)
    return frames, state, state + rng.normal(0, 0.05, state.shape).astype(np.float32)


@pytest.fixture(scope="session")
def arm(tmp_path_factory):
    """As LeRobot itself writes it. The task changes within each episode."""
    from lerobot.datasets import LeRobotDataset

    vector, video = (
        {"dtype": "float32", "shape": (6,), "names": None},
        {"dtype": "video", "shape": (*SIZE, 3), "names": ["height", "width", "channels"]},
    )
    features = {"observation.state": vector, "action": vector, **{key: dict(video) for key in CAMERAS}}
    dataset = LeRobotDataset.create("tests/arm", 10, features, root=tmp_path_factory.mktemp("lerobot") / "arm")
    for number, length in enumerate(LENGTHS):
        frames, state, action = recording(number, length, 6)
        for row in range(length):
            pictures = dict(zip(CAMERAS, (frames[row], frames[-1 - row]), strict=True))
            task = "Reach the Cup" if row < 30 else "Lift it."
            dataset.add_frame(pictures | {"observation.state": state[row], "action": action[row], "task": task})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    return dataset.root


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    """A recipe of three robots in three formats, and human video."""
    folder = tmp_path_factory.mktemp("mixture")
    episodes = []
    for number in range(3):
        frames, state, action = recording(number, 40, 6)
        episodes.append(
            Episode(dict.fromkeys(CAMERAS, frames), {"observation.state": state, "action": action}, ["Wave"] * 40)
        )
    write_dataset(folder / "arm", episodes, version="v3.0", fps=10)
    frames, state, action = recording(3, 40, 14)
    write_hdf5(
        folder / "aloha/episode_0.hdf5",
        {"observations/images/top": frames, "observations/qpos": 50 * state, "action": 50 * action},
    )
    write_rlds(folder / "bridge", [simple_episode(*recording(4, 40, 7), "Push")])
    write_clips(folder / "human", [(frames, "Stir")], 10, Encoding())
    parts = {"state": [{"name": "arm", "column": "observation.state"}], "action": [{"name": "arm", "column": "action"}]}
    robot = parts | {"steps": [{"step": "relative_action", "parts": ["arm"], "to": "previous"}]}
    entries = [
        {"path": "arm", "embodiment": robot, "validation_episodes": [2]},
        {"path": "aloha", "fps": 10},
        {"path": "bridge", "fps": 10},
        {"path": "human", "embodiment": "mecka_hands"},
    ]
    (folder / "mix.yaml").write_text(
        json.dumps({"datasets": entries, "num_workers": 0, "video": {"height": 32, "width": 32}})
    )
    return folder / "mix.yaml"
