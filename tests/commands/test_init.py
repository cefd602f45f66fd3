import shlex
from pathlib import Path

import numpy as np
import pytest
import yaml

from cotrain.formats import NumericColumn, Schema
from cotrain.recipe.embodiment import Part
from cotrain.recipe.loading import load_embodiment
from cotrain.testing import Episode, write_dataset
from cotrain.tools.init.draft import draft_embodiment
from cotrain.tools.init.guess import camera_role, split_by_names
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


def numbered(template, count):
    return " ".join(template.format(number) for number in range(count))


def both_sides(template, sides=("left", "right")):
    return " ".join(template.replace("*", side) for side in sides)


ARM = "*ShoulderPitch *ShoulderRoll *ShoulderYaw *Elbow *WristRoll *WristPitch *WristYaw"
HUMANOID = "left_joints:7 right_joints:7 left_hand:6 right_hand:6"
POSE = "position:3 orientation:3"
NAMES = {
    "x y z euler_x euler_y euler_z gripper": f"{POSE} gripper:1",
    "eef_pos_x eef_pos_y eef_pos_z eef_ori_x eef_ori_y eef_ori_z": POSE,
    "ee.x ee.y ee.z ee.wx ee.wy ee.wz ee.gripper_pos": f"{POSE} gripper:1",
    "x.pos y.pos z.pos ang_x.pos ang_y.pos ang_z.pos gripper.pos": "position:3 other:3 gripper:1",
    "x y z r_x r_y r_z gripper": "position:3 other:3 gripper:1",
    "tcpX tcpY tcpZ tcpRotX tcpRotY tcpRotZ": POSE,
    "wrist_x wrist_y wrist_z wrist_roll wrist_pitch wrist_yaw": POSE,
    "hand_x hand_y hand_z hand_rx hand_ry hand_rz": POSE,
    "x y z q0 q1 q2 q3": "position:3 orientation:4",
    "waist shoulder elbow forearm_roll wrist_angle wrist_rotate gripper": "joints:6 gripper:1",
    f"{numbered('arm_{}', 6)} x.vel y.vel theta.vel": "joints:6 base:3",
    f"{numbered('joint_{}.pos', 3)} {numbered('joint_{}.vel', 3)}": "joints:3 joint_velocities:3",
    f"{numbered('arm_joint_{}.pos', 7)} {numbered('hand_joint_{}.pos', 12)}": "joints:7 hand:12",
    both_sides(f"{numbered('*_joint_{}', 6)} *_gripper", ["arm1", "arm2"]): (
        "arm1_joints:6 arm1_gripper:1 arm2_joints:6 arm2_gripper:1"
    ),
    both_sides(numbered("*_{}", 6), ["arm1", "arm2"]): "arm1_joints:6 arm2_joints:6",
    both_sides(f"{numbered('j{}', 6)} gripper"): "joints:6 gripper:1 joints_2:6 gripper_2:1",
    f"{both_sides(numbered('*_arm_joint_{}', 7))} {both_sides(numbered('*_hand_joint_{}', 6))}": HUMANOID,
    both_sides(ARM, ["kLeft", "kRight"])
    + " "
    + both_sides("*_pinky_joint *_ring_joint *_middle_joint *_index_joint *_thumb_pitch *_thumb_yaw", "LR"): HUMANOID,
    "left_hip_pitch left_knee left_ankle_roll torso_joint head_yaw": "left_leg:3 torso:1 head:1",
    f"{numbered('fl_joint{}', 6)} {numbered('fr_joint{}', 6)}": "fl_joints:6 fr_joints:6",
    f"{numbered('joint_{}', 7)} {numbered('xhand_joint_{}', 12)}": "joints:7 hand:12",
    "x y z r p y gripper": "position:3 other:3 gripper:1",
    "shoulder_pitch shoulder_roll arm_yaw elbow_pitch forearm_yaw wrist_pitch gripper": "joints:6 gripper:1",
    f"{numbered('joint_{}', 6)} {numbered('inspire_joint_{}', 6)}": "joints:6 hand:6",
    f"{numbered('joint_{}', 6)} knuckle_joint": "joints:6 gripper:1",
    "frame episode sin cos": "whole:0",
}


@pytest.mark.parametrize("names", NAMES, ids=lambda names: names[:40])
def test_a_column_is_split_by_limb_and_kind(names):
    column = NumericColumn(len(names.split()), tuple(names.split()))
    schema = Schema(30, None, {"action": column}, {}, {}, {}, {}, {})
    parts = split_by_names(Part(name="whole", column="action"), schema)
    assert " ".join(f"{part.name}:{len(range(*part.slice or [0]))}" for part in parts) == NAMES[names]


def wrapping(values):
    values[:, 3] = 0.2 * values[:, 3] % (2 * np.pi) - np.pi


def switching(values):
    values[:, 6] = values[:, 6] > 0


@pytest.mark.parametrize(
    ("suffix", "names", "edit", "relative"),
    [
        ("", "x y z euler_x euler_y euler_z gripper", wrapping, ["position"]),
        ("", f"{numbered('arm_joint_{}', 7)} {numbered('hand_joint_{}', 6)}", None, ["joints"]),
        ("", "x y z r p y gripper", None, ["position"]),
        ("", numbered("joint_{}", 26), None, []),
        ("", numbered("motor_{}", 7), None, ["joints"]),
        ("", numbered("motor_{}", 7), wrapping, []),
        ("", numbered("motor_{}", 7), switching, []),
        (".right", "x y z roll pitch yaw", None, ["right_position"]),
        (".tcp", "a b c d e f", None, []),
        (".left_hand", "a b c d e f", None, []),
        (".left_arm", "a b c d e f", None, ["left_arm"]),
    ],
)
def test_only_one_limbs_joints_or_a_position_is_made_relative(tmp_path, suffix, names, edit, relative):
    values = np.sin(np.arange(121)[:, None] / 30 * np.pi / 2 + np.arange(len(names.split())))
    if edit:
        edit(values)
    columns = {f"observation.state{suffix}": values[:-1], f"action{suffix}": values[1:]}
    named = dict.fromkeys(columns, names.split())
    if suffix:
        columns |= {"observation.state.gripper": values[:-1, :1], "action.gripper": values[1:, :1]}
    episode = Episode(painted_episode(0, 2).videos, columns, ["fold"] * 120)
    recipe = yaml.safe_load(
        draft_embodiment(str(write_dataset(tmp_path, [episode], encoding=FAST, dimension_names=named))).text
    )
    assert [part for step in recipe.get("steps", []) for part in step["parts"]] == relative


def test_camera_roles():
    names = ["cam_overhead", "lego_table", "cam_head", "ego_view", "left_wrist"]
    assert [camera_role(name) for name in names] == ["exterior", "exterior", "head", "head", "wrist"]


def test_awkward_names_stay_names(cotrain, tmp_path, tokenizer):
    cameras = ["no", "1", "a: b #c", "café"]
    root = two_armed(tmp_path / "my data", cameras, robot_type="x\nlayout: {")
    next_command = cotrain("init", root).out.splitlines()[-2]
    assert [view.name for view in load_embodiment("robot.yaml").views] == cameras
    assert cotrain(*shlex.split(next_command)[1:], "--tokenizer", tokenizer).code == 0


def test_a_folder_whose_name_is_not_utf_8(tmp_path):
    root = painted_dataset(tmp_path / "data", [4]).rename(tmp_path / "caf\udce9")
    assert yaml.safe_load(draft_embodiment(str(root)).text)["name"] == "caf?"


def test_overrides_reach_the_dataset_and_the_next_commands(cotrain, tmp_path):
    root = painted_dataset(tmp_path / "data", [4])
    assert "no format 'csv'" in cotrain("init", root, "datasets.0.format=csv").err
    assert cotrain("init", root, "datasets.0.format=lerobot").out.count(" datasets.0.format=lerobot") == 2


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
