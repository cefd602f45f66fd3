"""DREAM copies of real episodes."""

import numpy as np
import pytest
import torch

from cotrain import CotrainError, CotrainStream
from cotrain.testing import write_clips, write_dataset
from tests.painted import CAMERAS, FAST, painted_episode, read_paint

ROBOT = {
    "name": "painted",
    "views": list(CAMERAS),
    "layout": "wrist_wide",
    "state": [{"name": "arm", "column": "observation.state"}],
    "action": [{"name": "arm", "column": "action"}],
    "steps": [{"step": "relative_action", "parts": ["arm"]}],
}


@pytest.fixture
def datasets(tmp_path):
    """A real dataset whose action is its next state, and a generated canvas with only its first episode's actions."""
    episodes = [painted_episode(number, length, cameras=3) for number, length in enumerate((30, 60))]
    for episode in episodes:
        state = episode.columns["observation.state"]
        episode.columns["action"] = np.vstack([state[1:], state[-1:]])
    left, right, wrist = episodes[0].videos.values()
    canvas = np.concatenate([wrist.repeat(2, axis=2), np.concatenate([left, right], axis=2)], axis=1)
    write_clips(tmp_path / "dream", [(canvas, episodes[0].tasks[0])], 15, FAST)
    np.save(tmp_path / "0.npy", actions := episodes[0].columns["action"])
    annotations = [{"column": "action", "files": f"{tmp_path}/{{stem}}.npy"}]
    real = {"path": write_dataset(tmp_path / "real", episodes, encoding=FAST), "embodiment": ROBOT}
    dream = {
        "path": tmp_path / "dream",
        "embodiment": ROBOT,
        "instance": "dream",
        "tiled": True,
        "annotations": annotations,
    }
    return real, dream, actions


@pytest.mark.parametrize("has_state", [False, True])
def test_a_copy_has_the_real_actions_views_and_prompt(datasets, small_recipe, has_state):
    real, dream, actions = datasets
    if has_state:
        dream = real | {"name": "dream", "instance": "dream", "episodes": [0]}
    for entry in (real, dream):
        entry["embodiment"] = ROBOT | {"normalize": "mean_std"}
    stream, alone = (CotrainStream(small_recipe(*entries, extras=["raw_state"])) for entries in ([real, dream], [real]))
    for start in (1, 17):
        ours, theirs = stream.sample(1, 0, start), alone.sample(0, 0, start)
        for key in ("action", "action_mask", "text", "view_mask", "has_real_action"):
            assert torch.equal(ours[key], theirs[key])
        assert (ours["is_dream_instance"], ours["embodiment_id"], ours["state"].any()) == (True, 31, False)
        assert ours["state_mask"].any() == has_state
        views = stream.processor(1).split_views(ours["images"][0, 0])
        assert [read_paint(view).tolist() for view in views.values()] == [[start, 0, camera] for camera in range(3)]
        decoded = stream.processor(1).decode(ours["action"], ours)["arm"]
        np.testing.assert_allclose(decoded[0], actions[start : start + 12], atol=1e-5)


def test_it_needs_the_real_robots_statistics_and_units(datasets, small_recipe, tmp_path):
    real, dream, actions = datasets
    with pytest.raises(CotrainError, match="real dataset"):
        CotrainStream(small_recipe(dream))
    both = CotrainStream(small_recipe(real, dream))
    both.processor().save(tmp_path / "processor")
    for keys in ({"statistics": {"file": tmp_path / "processor"}}, {"fine_tune_from": tmp_path / "processor"}):
        alone = CotrainStream(small_recipe(dream, **keys))
        assert torch.equal(alone.sample(0, 0, 3)["action"], both.sample(1, 0, 3)["action"])
    np.save(tmp_path / "0.npy", 57 * actions)
    with pytest.raises(CotrainError, match="own units"):
        CotrainStream(small_recipe(real, dream))
