import numpy as np
import pytest

from cotrain import CotrainStream
from cotrain.testing import Episode, write_dataset
from tests.painted import FAST, RAW, painted_episode


@pytest.fixture(scope="session")
def subtasks(tmp_path_factory):
    """An entry at 30 fps. Episode 0 has 60 rows and a new instruction at row 40; episode 1 has 10 rows."""
    episodes = [painted_episode(0, 60, cameras=2), painted_episode(1, 10, cameras=2)]
    episodes[0] = Episode(episodes[0].videos, episodes[0].columns, ["reach"] * 40 + ["lift"] * 20)
    for episode in episodes:
        rows = np.arange(len(episode.tasks))[:, None]
        episode.columns.update({"next.reward": (rows / 4).astype(np.float32), "contacts": rows * [1, 2, 3]})
    root = write_dataset(tmp_path_factory.mktemp("subtasks"), episodes, fps=30, encoding=FAST)
    return {"path": root, "embodiment": RAW, "name": "subtasks"}


@pytest.fixture
def stream_with(small_recipe):
    return lambda *datasets, **overrides: CotrainStream(small_recipe(*datasets, **overrides))


def one_pass(stream):
    """The samples of the stream's first pass, as dicts of arrays."""
    samples = []
    while len(samples) < sum(dataset.training.steps for dataset in stream.mixture.datasets):
        batch = next(stream)
        samples += [{key: value[row].numpy() for key, value in batch.items()} for row in range(stream.batch_size)]
    return samples


def windows_of(samples):
    return {(int(sample["episode_index"]), int(sample["frame_index"][0])) for sample in samples}
