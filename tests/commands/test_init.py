import shlex
from pathlib import Path

import numpy as np
import pytest

from cotrain.demo.writing import Episode, write_dataset
from cotrain.recipe.loading import load_embodiment
from cotrain.tools.init.guessing import camera_role
from tests.painted import FAST, painted_dataset, painted_episode


def two_armed(root, cameras, robot_type=None):
    names = [
        f"{side}_{joint}" for side in ("left", "right") for joint in (*(f"joint_{n}" for n in range(6)), "gripper")
    ]
    state = np.sin(np.arange(41)[:, None] / 6 + np.arange(14))
    action = np.concatenate([state[1:, :7], -state[1:, 7:]], axis=1)  # only the left arm tracks its state
    video = painted_episode(0, 40).videos["observation.images.front"]
    columns = {"observation.state": state[:-1], "action": action}
    episode = Episode({f"observation.images.{name}": video for name in cameras}, columns, ["fold"] * 40)
    return write_dataset(
        root, [episode], encoding=FAST, dimension_names=dict.fromkeys(columns, names), robot_type=robot_type
    )


def test_parts_roles_and_relative_actions_are_guessed(cotrain, tmp_path):
    run = cotrain("init", two_armed(tmp_path / "data", ["cam_right_wrist", "cam_left_wrist", "cam_high"], "aloha"))
    robot = load_embodiment("robot.yaml")
    assert [(part.name, part.slice) for part in robot.action] == [
        ("left_joints", (0, 6)),
        ("left_gripper", (6, 7)),
        ("right_joints", (7, 13)),
        ("right_gripper", (13, 14)),
    ]
    assert (robot.layout, [view.name for view in robot.views]) == (
        "grid",
        ["cam_high", "cam_left_wrist", "cam_right_wrist"],
    )
    assert [step.model_dump() for step in robot.steps] == [{"step": "relative_action", "parts": ["left_joints"]}]
    assert "--embodiment aloha" in run.out
    assert Path("robot.yaml").read_text().count("guess") >= 13


def test_an_arms_angles_are_not_taken_for_joints(cotrain, tmp_path):
    names = [f"left_arm_{axis}" for axis in ("x", "y", "z", "roll", "pitch", "yaw")]
    state = np.sin(np.arange(41)[:, None] / 6 + np.arange(6))
    columns = {"observation.state": state[:-1], "action": state[1:]}
    episode = Episode(painted_episode(0, 40).videos, columns, ["fold"] * 40)
    root = write_dataset(tmp_path / "data", [episode], encoding=FAST, dimension_names=dict.fromkeys(columns, names))
    cotrain("init", root)
    robot = load_embodiment("robot.yaml")
    assert [part.name for part in robot.action] == ["left_position", "left_orientation"]
    assert [step.model_dump()["parts"] for step in robot.steps] == [["left_position"]]


def test_camera_roles():
    names = ["cam_overhead", "lego_table", "cam_head", "ego_view", "left_wrist"]
    assert [camera_role(name) for name in names] == ["exterior", "exterior", "head", "head", "wrist"]


def test_awkward_names_stay_names(cotrain, tmp_path, tokenizer):
    cameras = ["no", "1", "a: b #c", "café"]
    root = two_armed(tmp_path / "my data", cameras, robot_type="x\nlayout: {")
    next_command = cotrain("init", root).out.splitlines()[-2]
    assert [view.name for view in load_embodiment("robot.yaml").views] == cameras
    assert cotrain(*shlex.split(next_command)[1:], "--tokenizer", tokenizer).code == 0


def test_nothing_is_overwritten_without_force(cotrain, tmp_path):
    root = painted_dataset(tmp_path / "data")
    Path("robot.yaml").write_text("mine")
    run = cotrain("init", root)
    assert (run.code, Path("robot.yaml").read_text()) == (1, "mine")
    assert "--force" in run.err
    assert cotrain("init", root, "--force").code == 0
    assert load_embodiment("robot.yaml").layout == "single"


@pytest.mark.parametrize(("name", "builtin"), [("cr5", None), ("gr1_sim", "gr1_unified"), ("tiny_v3_av1", None)])
def test_a_new_robot_needs_no_edit(cotrain, shared, tokenizer, name, builtin):
    root = shared / "datasets" / name
    run = cotrain("init", root, "-o", "robot.yaml")
    assert (f"--embodiment {builtin}" in run.out) if builtin else "built-in" not in run.out
    arguments = [root, "--embodiment", "robot.yaml", "--tokenizer", tokenizer, "video.height=64", "video.width=96"]
    assert cotrain("check", *arguments).code == 0
    assert cotrain("preview", *arguments, "--clips", 1).code == 0
    assert "after 2 steps" in cotrain("fit", *arguments, "--steps", 2).out
