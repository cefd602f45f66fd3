"""Only real commands are targets."""

import json
from contextlib import nullcontext

import h5py
import numpy as np
import pytest

from cotrain import CotrainError, CotrainStream
from tests.formats.clip_files import clip_bytes, write_files
from tests.formats.hdf5_files import film, numbers, read_film, write_hdf5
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


def demos(path, arrays, attributes=None, group="data/demo_{}", count=2):
    groups = [group.format(number) for number in range(count)]
    return write_hdf5(path, {f"{one}/{name}": values for one in groups for name, values in arrays.items()}, attributes)


@pytest.mark.parametrize(("attributes", "first"), [({"problem_info": "{}"}, 1), ({}, 0)])
def test_liberos_observation_goes_with_the_action_that_follows_it(tmp_path, small_recipe, attributes, first):
    arrays = {"actions": numbers(0, 16, 7), "obs/ee_states": numbers(0, 16, 6), "obs/gripper_states": numbers(0, 16, 2)}
    path = demos(tmp_path / "open_demo.hdf5", arrays | {"obs/agentview_rgb": film(0, 16)}, {"data": attributes})
    sample = CotrainStream(
        small_recipe({"path": path, "embodiment": {"extends": "libero_sim", "normalize": "none"}})
    ).sample()
    assert (sample["state"][0, 0, 0], sample["action"][0, 0, 0]) == (0, first)


def test_agibots_gripper_moves_from_where_it_is(tmp_path, small_recipe):
    command = np.repeat([[0.0, 0], [1, 1]], 10, axis=0)
    arrays = {"state/effector/position": 35 + 85 * np.roll(command, 2, axis=0), "action/effector/position": command}
    for part, width in (("joint", 14), ("head", 2), ("waist", 2)):
        arrays |= dict.fromkeys((f"state/{part}/position", f"action/{part}/position"), numbers(0, 20, width))
    write_hdf5(tmp_path / "proprio_stats/7/1/proprio_stats.h5", arrays | {"action/robot/velocity": np.zeros((20, 2))})
    cameras = ("head", "hand_left", "hand_right")
    write_files(tmp_path, {f"observations/7/1/videos/{name}_color.mp4": clip_bytes(1, 20, 30) for name in cameras})
    stream = CotrainStream(small_recipe({"path": tmp_path, "embodiment": {"extends": "agibot", "normalize": "none"}}))
    assert stream.sample(0, 1, 7)["action"][0, :6, 14].tolist() == [0, 0, 0, 1, 1, 1]


def test_an_action_that_is_relative_to_a_state_in_other_units_is_refused(tmp_path, small_recipe):
    command = np.linspace(0, 1, 32).reshape(16, 2)
    root = dataset_of(tmp_path, {"observation.state": 35 + 85 * command, "action": command})
    entry = {"path": root, "embodiment": arm(steps=[{"step": "relative_action", "parts": ["arm"]}])}
    with pytest.raises(CotrainError, match=r"'arm'.*other units"):
        CotrainStream(small_recipe(entry))
    CotrainStream(small_recipe(entry, statistics={"allow_mismatch": True}))


@pytest.mark.parametrize(("farthest", "survives"), [(1.5, True), (100, False)])
def test_an_inferred_action_keeps_its_reach_unless_outliers_dominate(tmp_path, small_recipe, farthest, survives):
    action = np.linspace(0, 1, 400).reshape(200, 2)
    action[5] = farthest
    stream = CotrainStream(small_recipe(dataset_of(tmp_path, {"observation.state": action, "action": action})))
    decoded = stream.processor().decode(stream.sample()["action"])["action"]
    assert np.allclose(decoded[0, 5], farthest) == survives


@pytest.mark.parametrize(
    ("values", "entry", "message"),
    [
        (numbers(0, 16, 2) * 5, {}, "not normalised"),
        (np.zeros((16, 40)), {}, "a window has 12 steps"),
        (np.zeros((16, 2)), {"embodiment_id": 5}, "dream_embodiment_id"),
    ],
)
def test_dream_actions_that_would_mislead_are_refused(tmp_path, small_recipe, values, entry, message):
    root = dataset_of(tmp_path, {"dream_actions": values})
    with pytest.raises(CotrainError, match=message):
        CotrainStream(small_recipe({"path": root, "instance": "dream", **entry}))


def test_numbers_under_unknown_names_are_listed(tmp_path, small_recipe):
    root = dataset_of(tmp_path, {"winkel": numbers(0, 16, 2)})
    with pytest.raises(CotrainError, match="known as a state or an action: winkel"):
        CotrainStream(small_recipe(root))
    assert not CotrainStream(small_recipe({"path": root, "instance": "cotrain"})).sample()["action_mask"].any()


@pytest.mark.parametrize("is_delta", [True, False])
def test_robomimics_controller_says_whether_actions_are_deltas(tmp_path, small_recipe, is_delta):
    settings = {"env_kwargs": {"control_freq": 20, "controller_configs": {"control_delta": is_delta}}}
    arrays = {"actions": numbers(0, 16, 7), "obs/front_image": film(0, 16)}
    path = demos(tmp_path / "image.hdf5", arrays, {"data": {"env_args": json.dumps(settings)}})
    with pytest.raises(CotrainError, match="hold deltas") if is_delta else nullcontext():
        CotrainStream(small_recipe({"path": path, "rate": 10}))


ROWS, MORE, FILM = numbers(0, 16, 3), numbers(0, 17, 3), film(0, 17)


@pytest.mark.parametrize(
    ("group", "arrays"),
    [
        ("traj_{}", {"actions": ROWS, "obs/agent/qpos": MORE, "obs/sensor_data/base/rgb": FILM}),
        ("data/demo_{}", {"actions": ROWS, "obs/joint_pos": ROWS, "obs/table_cam": FILM[:16]}),
        ("data/demo_{}", {"actions": ROWS, "obs/robot_joint_pos": ROWS, "camera_obs/head_rgb": FILM[:16]}),
        ("Trial{}", {"data/ctrl_arm": ROWS, "data/qp_arm": ROWS, "data/rgb_left": FILM[:16]}),
        ("episode_{}", {"actions": ROWS, "terminations": ROWS, "observations/state": MORE, "observations/eye": FILM}),
    ],
    ids=["maniskill", "isaac_lab", "isaac_lab_humanoid", "roboset", "minari"],
)
def test_each_group_is_an_episode_with_its_state_and_action(tmp_path, small_recipe, group, arrays):
    stream = CotrainStream(small_recipe({"path": demos(tmp_path / "all.h5", arrays, group=group), "fps": 20}))
    sample = stream.sample(0, 1, 3)
    assert read_film(sample["images"][0])[:, 0].tolist() == [3, 6, 9, 12, 15]
    for kind in ("state", "action"):
        assert sample[f"{kind}_mask"][0, 0].sum() == 3
    [action] = stream.processor().decode(sample["action"]).values()
    assert np.allclose(action[0, :12], ROWS[3:15], atol=1e-4)


def test_isaac_labs_rate_is_that_of_its_control_steps(tmp_path, small_recipe):
    settings = {"data": {"env_args": json.dumps({"sim_args": {"dt": 0.01, "decimation": 5}})}}
    path = demos(tmp_path / "all.hdf5", {"actions": ROWS, "obs/joint_pos": ROWS, "obs/eye": FILM[:16]}, settings)
    assert CotrainStream(small_recipe(path)).processor().steps_per_second == 20


def with_a_failure(kind, root):
    """Episode 1 of two failed."""
    if kind == "droid":
        episode = simple_episode(FILM[:16], ROWS, ROWS, "wave")
        paths = [f"/data/{outcome}/Mon/trajectory.h5" for outcome in ("success", "failure")]
        write_rlds(root, [episode | {"episode_metadata": {"file_path": path}} for path in paths])
        return "episode_metadata.file_path"
    if kind == "isaac_lab":
        outcomes = {"data/demo_0": {"success": True}, "data/demo_1": {"success": False}}
        demos(root / "all.hdf5", {"actions": ROWS, "obs/eye": FILM[:16]}, outcomes)
    else:
        path = demos(
            root / "all.h5", {"actions": ROWS, "obs/agent/qpos": MORE, "obs/image/eye/rgb": FILM}, group="traj_{}"
        )
        with h5py.File(path, "r+") as file:
            file["traj_0/success"], file["traj_1/success"] = np.arange(16) > 9, np.arange(16) == 9
    return "success"


@pytest.mark.parametrize("kind", ["droid", "isaac_lab", "maniskill"])
def test_failed_episodes_are_left_out_unless_where_names_their_field(tmp_path, small_recipe, kind):
    field = with_a_failure(kind, tmp_path)
    for where, episodes in [({}, {0}), ({field: {"none_of": "neither"}}, {0, 1})]:
        stream = CotrainStream(small_recipe({"path": tmp_path, "fps": 15, "where": where}))
        assert set(stream.sample_at(range(32))["episode_index"].tolist()) == episodes


def test_a_column_of_success_leaves_out_failed_episodes(tmp_path, small_recipe):
    episodes = [{"action": ROWS, "is_episode_successful": np.full((16, 1), float(number))} for number in range(2)]
    stream = CotrainStream(small_recipe(dataset_of(tmp_path, *episodes)))
    assert set(stream.sample_at(range(32))["episode_index"].tolist()) == {1}


def test_a_joint_that_rests_in_one_dataset_is_not_taken_for_other_units(tmp_path, small_recipe):
    moving = np.sin(np.arange(32.0)).reshape(16, 2)
    roots = [
        dataset_of(tmp_path / name, dict.fromkeys(("observation.state", "action"), moving * [1, scale]))
        for name, scale in (("both", 1), ("one", 0.003))
    ]
    assert len(CotrainStream(small_recipe(*roots)).dataset_names) == 2
