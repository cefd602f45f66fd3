"""Only real commands are targets."""

import numpy as np
import pytest

from cotrain import CotrainError, CotrainStream
from tests.formats.hdf5_files import film, numbers, write_hdf5
from tests.formats.rlds_writing import simple_episode, write_rlds
from tests.model_inputs.generated import arm, dataset_of


@pytest.mark.parametrize(("name", "fillers"), [("painted", [8]), ("bridge_dataset", [0, 8])])
@pytest.mark.parametrize("steps", [[], [{"step": "relative_action", "parts": ["arm"]}]])
def test_filler_actions_are_masked_and_stay_out_of_the_statistics(tmp_path, small_recipe, name, fillers, steps):
    action = 100 + numbers(0, 9, 2)
    action[fillers] = 0
    episode = simple_episode(film(0, 9), np.full((9, 2), 100), action, "wave")
    episode["steps"]["is_last"] = np.arange(9) == 8
    entry = {"path": write_rlds(tmp_path, [episode], name=name), "fps": 5}
    stream = CotrainStream(small_recipe(entry | {"embodiment": arm(steps=steps, normalize="min_max")}))
    sample = stream.sample(0, 0, 0)
    real = sample["action_mask"][0, :, 0].numpy()
    assert np.flatnonzero(real).tolist() == [row for row in range(9) if row not in fillers]
    assert sample["action"][0, real, 0].min() == pytest.approx(-1)
    assert sample["state_mask"][0, :, 0].all()


@pytest.mark.parametrize("width", [7, 8])
def test_bridges_gripper_is_the_last_of_its_state(tmp_path, small_recipe, width):
    state = np.zeros((16, width))
    state[:, -1] = 0.5
    columns = {"observation.state": state, "action": numbers(0, 16, 7)}
    root = dataset_of(tmp_path, columns, cameras=["observation.images.image_0"])
    stream = CotrainStream(small_recipe({"path": root, "embodiment": {"extends": "oxe_bridge", "normalize": "none"}}))
    assert stream.sample(0, 0, 0)["state"][0, 0, 6] == 0.5


def test_liberos_wrist_camera_is_found_in_its_own_files(tmp_path, small_recipe):
    arrays = {"actions": numbers(0, 16, 7), "obs/ee_states": numbers(0, 16, 6), "obs/gripper_states": numbers(0, 16, 2)}
    arrays |= {f"obs/{camera}_rgb": film(0, 16) for camera in ("agentview", "eye_in_hand")}
    path = write_hdf5(tmp_path / "open_demo.hdf5", {f"data/demo_0/{name}": one for name, one in arrays.items()})
    stream = CotrainStream(small_recipe({"path": path, "embodiment": "libero_sim_side_by_side"}))
    assert stream.sample()["view_mask"].tolist() == [[True, True]]


def test_a_command_that_few_episodes_have_is_not_dropped(tmp_path, small_recipe):
    arrays = {
        "action": numbers(0, 16, 2),
        "observations/qpos": numbers(0, 16, 2),
        "observations/images/top": film(0, 16),
    }
    for number in range(3):
        write_hdf5(tmp_path / f"episode_{number}.hdf5", arrays | ({} if number else {"base_action": numbers(0, 16, 2)}))
    with pytest.raises(CotrainError, match=r"episode_0.*'base_action'"):
        CotrainStream(small_recipe({"path": tmp_path, "fps": 50}))
    assert (
        CotrainStream(small_recipe({"path": tmp_path, "fps": 50, "episodes": [0]})).sample()["action_mask"][0, 0].sum()
        == 4
    )
