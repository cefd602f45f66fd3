"""What inference makes of the declared features, and what it says it left out."""

import json

import numpy as np
import pytest

from cotrain import CotrainError
from cotrain.formats.opening import open_dataset
from tests.reading.editing import FRONT, edit_info, edit_tables, encode, pictures, video_path
from tests.reading.expecting import assert_episodes, painted_in, warnings_with

VIDEO = {"dtype": "video", "shape": [24, 32, 3]}


def add_camera(root, key, number, feature=VIDEO):
    for episode in range(3):
        encode(video_path(root, episode, key), pictures(episode, 20, number))
    edit_info(root, {key: feature})


def cameras_shown(data):
    return painted_in(data.sample(0, 1, 0))[:, 0, 2].tolist()


def test_channel_first_shapes(v2, infer):
    edit_info(v2, {FRONT: {"dtype": "video", "shape": [3, 24, 32], "names": ["channel", "height", "width"]}})
    assert_episodes(infer(v2), numbers=False)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([["a", "b", "c", "d"]], ("a", "b", "c", "d")),
        ({"motors": ["a", "b", "c", "d"]}, ("a", "b", "c", "d")),
        ({"left": ["a", "b"], "right": ["a", "b"]}, ("left.a", "left.b", "right.a", "right.b")),
        ({"b": 1, "a": 0, "d": 3, "c": 2}, ("a", "b", "c", "d")),
        (["arm", "gripper"], None),
        ("action", None),
        (None, None),
    ],
)
def test_names_in_any_form(v2, infer, names, expected):
    edit_info(v2, {"action": {"dtype": "float32", "shape": [4], "names": names}})
    assert open_dataset(str(v2)).schema.columns["action"].dimension_names == expected
    assert infer(v2).sample(0, 0, 0)["action_mask"].sum() == 12 * 4


def test_camera_keys_with_any_prefix(v2, infer):
    for number, key in enumerate(["image", "observation.rgb.front", "video.depth_camera_color"], start=1):
        add_camera(v2, key, number)
    assert cameras_shown(infer(v2)) == [0, 1, 2, 3]


def test_a_fifth_camera_is_left_out_and_named(v2, infer, caplog):
    for number in range(1, 5):
        add_camera(v2, f"observation.images.camera{number}", number)
    assert cameras_shown(infer(v2)) == [0, 1, 2, 3]
    assert len(warnings_with(caplog, "left out: camera4")) == 1


def test_modality_json_orders_the_cameras(v2, infer):
    add_camera(v2, "observation.images.side", 1)
    (v2 / "meta/modality.json").write_text(json.dumps({"video": {"side": {}, "ego": {"original_key": FRONT}}}))
    assert cameras_shown(infer(v2)) == [1, 0]


def test_a_declared_camera_with_no_files_is_left_out_and_named(v2, infer, caplog):
    edit_info(v2, {"observation.images.ghost": VIDEO})
    assert cameras_shown(infer(v2)) == [0]
    assert len(warnings_with(caplog, "ghost is left out: no video at")) == 1


@pytest.mark.parametrize(
    ("key", "details"),
    [
        ("range", {"info": {"is_depth_map": True}}),
        ("range", {"info": {"video.is_depth_map": True}}),
        ("range", {"video_info": {"video.is_depth_map": True}}),
        ("observation.images.front_depth", {"info": {"video.is_depth_map": False}}),
        ("observation.rgb.front_depth", {}),
        ("observation.depth.front", {}),
    ],
)
def test_depth_maps_are_left_out_and_named(v2, infer, caplog, key, details):
    add_camera(v2, key, 1, VIDEO | details)
    assert cameras_shown(infer(v2)) == [0]
    assert len(warnings_with(caplog, f"{key} is left out: a depth map")) == 1


def widen_action(root, filler):
    edit_tables(root, {"action": lambda table: [[*filler(row), *row] for row in table["action"].to_pylist()]})
    parts = {"legs": {"start": 0, "end": 30}, "arm": {"start": 30, "end": 34}}
    (root / "meta/modality.json").write_text(json.dumps({"action": parts}))


def test_too_wide_an_action_drops_the_parts_that_never_move(v2, infer, caplog):
    narrow = infer(v2).sample(0, 1, 2)
    widen_action(v2, lambda _: [0.25] * 30)
    assert np.array_equal(infer(v2).sample(0, 1, 2)["action"], narrow["action"])
    assert len(warnings_with(caplog, "never move are left out: legs")) == 1


def test_too_wide_an_action_that_moves_is_refused(v2, infer):
    widen_action(v2, lambda row: [row[0]] * 30)
    with pytest.raises(CotrainError, match=r"34.*max_action_dim"):
        infer(v2)
