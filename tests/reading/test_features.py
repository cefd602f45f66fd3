"""What inference makes of the declared features, and what it says it left out."""

import json

import numpy as np
import pyarrow as pa
import pytest

from cotrain import CotrainError
from cotrain.formats.detect import open_dataset
from tests.painted import paint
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
    edit_info(v2, {FRONT: {"dtype": "Video", "shape": [3, 24, 32], "names": ["channel", "height", "width"]}})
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


def test_columns_keep_their_stored_shape_and_type(v2):
    edit_tables(v2, {"done": [True] * 20, "stage": [[3]] * 20, "extrinsics": [np.eye(4)[:3].tolist()] * 20})
    columns = open_dataset(str(v2)).schema.columns
    assert [(columns[name].shape, columns[name].dtype) for name in ("done", "stage", "extrinsics", "action")] == [
        ((), "bool"),
        ((1,), "int64"),
        ((3, 4), "float64"),
        ((4,), "float32"),
    ]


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


@pytest.mark.parametrize(
    ("name", "details"),
    [
        ("seg_instance_id.head", {}),
        ("frontSegmentation", {}),
        ("front_mask", {}),
        ("front_segmented", {}),
        ("pointmap.head", {}),
        ("normal.head", {}),
        ("front_ir", {}),
        ("range", {"shape": [24, 32, 1]}),
    ],
)
def test_streams_that_are_not_colour_are_shown_only_when_named(v2, infer, load, caplog, name, details):
    add_camera(v2, f"observation.images.{name}", 1, VIDEO | details)
    assert cameras_shown(infer(v2)) == [0]
    assert len(warnings_with(caplog, f"{name} is left out")) == 1
    assert cameras_shown(load(v2, views=[name, "front"])) == [1, 0]


def test_a_name_that_only_contains_such_a_word_is_a_camera(v2, infer):
    for number, name in enumerate(["segway", "third_person", "flower_bed"], start=1):
        add_camera(v2, f"observation.images.{name}", number)
    assert cameras_shown(infer(v2)) == [0, 1, 2, 3]


def add_arrays(root, key, arrange=lambda picture: picture, dtype="uint8", stored=np.uint8, flat=False):
    def column(table):
        rows = zip(table["frame_index"].to_pylist(), table["episode_index"].to_pylist(), strict=True)
        frames = np.array([arrange(paint(frame, episode, 0)) for frame, episode in rows], stored)
        values = pa.array(frames.reshape(-1))
        for side in [frames[0].size] if flat else frames.shape[:0:-1]:
            values = pa.ListArray.from_arrays(np.arange(0, len(values) + 1, side), values)
        return values

    edit_tables(root, {key: column})
    edit_info(root, {key: {"dtype": dtype, "shape": arrange(paint(0, 0, 0)).shape}})


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"arrange": lambda picture: picture.transpose(2, 0, 1), "dtype": "image"},
        {"arrange": lambda picture: np.dstack([picture, 255 - picture[..., 0]]), "stored": np.int64},
        {"flat": True},
    ],
    ids=["channels last", "channels first", "with alpha", "flat"],
)
def test_a_camera_stored_as_arrays(v3, infer, form):
    edit_info(v3, {FRONT: None})
    add_arrays(v3, "observation.top", **form)
    assert_episodes(infer(v3), [0, 2], numbers=False)


def test_arrays_keep_their_colours_and_are_no_state(v2, infer):
    edit_info(v2, {FRONT: None})
    add_arrays(v2, "observation.top", lambda picture: np.ones_like(picture) * [200, 100, 50])
    edit_tables(v2, {"observation.joints": lambda table: table["observation.state"], "observation.state": None})
    batch = infer(v2).sample(0, 0, 0)
    assert np.unique(batch["images"].reshape(-1, 3), axis=0).tolist() == [[200, 100, 50]]
    assert batch["state_mask"][0, 0].sum() == 4


def test_other_arrays_are_left_out_and_named(v2, infer, caplog):
    add_arrays(v2, "observation.tactile")
    add_arrays(v2, "observation.images.scaled", dtype="float32", stored=np.float32)
    assert cameras_shown(infer(v2)) == [0]
    assert len(warnings_with(caplog, "tactile is left out: an array that is not named like a camera")) == 1
    assert len(warnings_with(caplog, "scaled is left out: its arrays hold float, not uint8")) == 1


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
