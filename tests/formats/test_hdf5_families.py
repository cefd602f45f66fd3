"""Each family, as files written here and as the samples in ../shared, from the files to the batch."""

import io
import json
import pickle
import re
from pathlib import Path

import h5py
import numpy as np
import pytest
import yaml
from PIL import Image

from cotrain import CotrainError, Processor
from cotrain.formats.detect import open_dataset, open_format
from cotrain.formats.hdf5.options import Layout, Source, family_names
from cotrain.testing import write_video
from cotrain.tools.check.data import check_tables
from tests.formats.hdf5_files import encoded, film, numbers, padded, ragged, read_film, write_episode, write_hdf5
from tests.painted import FAST, grid_views
from tests.pixels import to_rgb

LENGTH = 20
ENV_ARGS = json.dumps({"env_kwargs": {"control_freq": 20}})


def column(episode, width):
    return numbers(episode, LENGTH, width)


def by_opencv(frames):
    """OpenCV takes what it is given for BGR."""
    return encoded(frames[..., ::-1])


def act(root):
    for episode in (3, 10):
        frames = {"top": film(episode, LENGTH)}
        write_episode(root / f"episode_{episode}.hdf5", frames, column(episode, 14), column(episode, 14) + 0.5)
    return {"fps": 50}, 10, column(10, 14), column(10, 14) + 0.5, None


def mobile_aloha(root):
    arrays = {
        "observations/images/cam_high": padded(by_opencv(film(1, LENGTH))),
        "observations/images/cam_left_wrist": padded(by_opencv(film(1, LENGTH, 1))),
        "observations/qpos": column(1, 14),
        "action": column(1, 14) + 0.5,
        "base_action": column(2, 2),
        "compress_len": np.ones((2, LENGTH), np.float32),
    }
    write_hdf5(root / "episode_1.hdf5", arrays, {"/": {"compress": True}})
    return {"fps": 50}, 1, column(1, 14), np.hstack([column(1, 14) + 0.5, column(2, 2)]), None


def robomimic(root):
    arrays = {"mask/train": np.array([b"demo_1", b"demo_2"]), "mask/valid": np.array([b"demo_10"])}
    attributes = {"data": {"env_args": ENV_ARGS}}
    for episode in (1, 2, 10):
        demo = f"data/demo_{episode}"
        for group, shown in (("obs", episode), ("next_obs", 99)):
            pictures = {"data": film(shown, LENGTH), "chunks": (9, 7, 14, 2), "compression": "gzip"}
            arrays[f"{demo}/{group}/agentview_image"] = pictures
        arrays |= {f"{demo}/obs/robot0_eef_pos": column(episode, 3), f"{demo}/actions": column(episode, 7)}
        attributes[demo] = {"ep_meta": json.dumps({"lang": f"open drawer {episode}"})}
    write_hdf5(root / "image.hdf5", arrays, attributes)
    return {}, 10, column(10, 3), column(10, 7), "open drawer 10"


def libero(root, convention="opengl", name="on_the_plate_demo.hdf5"):
    arrays = {
        "data/demo_0/obs/agentview_rgb": film(0, LENGTH)[:, :: -1 if convention == "opengl" else 1],
        "data/demo_0/obs/ee_states": column(1, 6),
        "data/demo_0/obs/gripper_states": column(2, 2),
        "data/demo_0/actions": column(3, 7),
    }
    problem = json.dumps({"language_instruction": "pick up the bowl"})
    attributes = {"env_args": ENV_ARGS, "macros_image_convention": convention, "problem_info": problem}
    write_hdf5(root / name, arrays, {"data": attributes})
    return {}, 0, np.hstack([column(1, 6), column(2, 2)]), column(3, 7)[1:], "pick up the bowl"


def libero_upright(root):
    return libero(root, "opencv")


def robotwin(root):
    pictures = np.array(by_opencv(film(4, LENGTH)))
    arrays = {"observation/head_camera/rgb": pictures, "joint_action/vector": column(4, 14)}
    write_hdf5(root / "data/episode4.hdf5", arrays)
    (root / "instructions").mkdir()
    (root / "instructions/episode4.json").write_text(json.dumps({"seen": ["stack", "pile"], "unseen": ["heap"]}))
    return {"fps": 15}, 4, column(4, 14), column(4, 14)[1:], "stack"


def robomind(root, robot="h5_agilex_3rgb"):
    frames = film(0, LENGTH)[..., :: -1 if robot == "h5_ur_1rgb" else 1]  # as the camera gave them
    entries = [frame.tobytes() if row % 2 else by_opencv(frame[None])[0] for row, frame in enumerate(frames)]
    arrays = {
        "observations/rgb_images/camera_top": ragged(entries),
        "observations/rgb_images/camera_left": ragged([b""] * LENGTH),
        "observations/depth_images/camera_top": ragged(encoded(frames[..., 0], "PNG")),
        "puppet/joint_position": column(1, 7),
        "master/joint_position": column(2, 7),
    }
    write_hdf5(root / "benchmark" / robot / "pick_bread/success_episodes/train/1023_1/data/trajectory.hdf5", arrays)
    (root / "RoboMIND_v1_2_instr.csv").write_text(",task,instruction\n0,pour,no\n1,pick_bread,lift the loaf\n")
    return {"fps": 30, "options": {"raw_sizes": [[32, 32]]}}, 0, column(1, 7), column(2, 7), "lift the loaf"


def robomind_bgr(root):
    return robomind(root, "h5_ur_1rgb")


def robomind_2(root):
    arrays = {
        "camera_observations/color_images/camera_front": ragged(by_opencv(film(0, LENGTH))),
        "camera_observations/color_images/camera_left": ragged(encoded(film(0, LENGTH, 1))),
        "camera_color_channel/camera_front": "rgb",
        "camera_color_channel/camera_left": "bgr",
        "puppet/arm_left_position_align/data": column(1, 8),
        "puppet/arm_right_position_align/data": np.empty(0),
        "master/arm_left_position_align/data": column(2, 8),
    }
    path = root / "franka/pour/success_episodes/0416_1/data/trajectory.hdf5"
    write_hdf5(path, arrays, {"metadata": {"language_instruction": "pour the tea"}})
    return {"fps": 12}, 0, column(1, 8), column(2, 8), "pour the tea"


def xpolicylab(root):
    older, newer = by_opencv(film(5, LENGTH, 2)), encoded(film(5, LENGTH, 2), comment="XPL-RGB1")
    arrays = {
        "data_format_version": "v1.0",
        "additional_info/frequency": np.int32(15),
        "instructions": json.dumps([f"wording {number}" for number in range(LENGTH)]),  # as many as there are rows
        "vision/cam_head/colors": np.array(by_opencv(film(5, LENGTH))),
        "vision/cam_left_wrist/colors": np.array(encoded(film(5, LENGTH, 1), comment="XPL-RGB1")),
        "vision/cam_right_wrist/colors": np.array(older[:8] + newer[8:]),
        "state/left_arm_joint_states": column(1, 6),
        "state/left_ee_joint_states": column(2, 1),
        "action/left_arm_joint_states": column(3, 6),
    }
    write_hdf5(root / "data/episode_0000005.hdf5", arrays)
    return {}, 5, np.hstack([column(1, 6), column(2, 1)]), column(3, 6), "wording 0"


def egodex(root):
    for episode, which in ((0, "1"), (1, "2")):
        poses = column(episode, 16).reshape(-1, 4, 4)
        arrays = {"transforms/camera": poses, "transforms/leftHand": poses, "camera/intrinsic": np.eye(3)}
        texts = {"llm_description": "add the lid", "llm_description2": "remove the lid", "which_llm_description": which}
        write_hdf5(root / f"lid/{episode}.hdf5", arrays, {"/": texts})
        write_video(root / f"lid/{episode}.mp4", film(episode, LENGTH), 30, FAST)
    return {}, 1, np.empty((LENGTH, 0)), np.empty((LENGTH, 0)), "remove the lid"


def agibot(root, **changes):
    widths = {"joint/position": 14, "effector/position": 2, "head/position": 2, "waist/position": 2}
    arrays = {f"{kind}/{name}": column(7, width) for kind in ("state", "action") for name, width in widths.items()}
    arrays |= {"action/robot/velocity": column(7, 2), "state/end/wrench": np.empty(0), **changes}
    write_hdf5(root / "proprio_stats/327/7/proprio_stats.h5", arrays)
    for camera, name in enumerate(("head", "hand_left", "hand_right")):
        write_video(root / f"observations/327/7/videos/{name}_color.mp4", film(7, LENGTH, camera), 30, FAST)
    steps = [{"start_frame": 2, "end_frame": 18, "action_text": "reach"}]
    (root / "task_info").mkdir()
    records = [{"episode_id": 6}, {"episode_id": 7, "task_name": "shop", "label_info": {"action_config": steps}}]
    (root / "task_info/task_327.json").write_text(json.dumps(records))
    state = np.hstack([column(7, width) for width in widths.values()])
    return {}, 7, state, np.hstack([state, column(7, 2)]), "reach"


WRITERS = [act, mobile_aloha, robomimic, libero, libero_upright, robotwin, robomind, robomind_bgr, egodex, agibot]
WRITERS += [robomind_2, xpolicylab]


def as_stored(entry):
    """The entry, with an embodiment that has the parts which its family declares, and leaves the numbers alone."""
    schema = open_dataset(str(entry["path"]), fps=entry.get("fps"), options=entry.get("options")).schema
    parts = {kind: list(schema.parts(kind)) for kind in ("state", "action")}
    return {**entry, "embodiment": {**parts, "normalize": "none", "prompt": "{instruction}"}}


def views_of(batch):
    images, count = batch["images"][0].numpy(), int(batch["view_mask"].sum())
    return [images] if count == 1 else grid_views(images)[:count]


def assert_numbers(batch, start, state, action):
    for kind, expected in (("state", state[[start, start + 6]]), ("action", action[start : start + 12])):
        assert batch[f"{kind}_mask"][0].sum(axis=-1).tolist() == [expected.shape[1]] * len(expected)
        np.testing.assert_array_equal(batch[kind][0, :, : expected.shape[1]], expected.astype(np.float32))


def text_at(data, episode, row):
    dataset = data.stream.mixture.datasets[0]
    return next(iter(dataset.index.texts_at(dataset.episode_numbered(episode), row)), None)


def texts_of(path, source, **settings):
    format_ = pickle.loads(pickle.dumps((dataset := open_dataset(str(path), **settings)).format))  # as ranks share it
    assert source in dataset.schema.texts
    return [list(format_.table(number, [], [source]).texts[source]) for number in format_.episodes().numbers]


@pytest.mark.parametrize("write", WRITERS)
def test_a_family_is_recognised_and_read_right(write, tmp_path, small_data):
    settings, episode, state, action, text = write(tmp_path)
    data = small_data(as_stored({"path": tmp_path, **settings}))

    batch = data.sample(0, episode, 3)

    assert batch["frame_index"][0].tolist() == [3, 6, 9, 12, 15]
    for camera, view in enumerate(views_of(batch)):
        assert read_film(view).tolist() == [[row, episode, camera] for row in (3, 6, 9, 12, 15)]
    assert_numbers(batch, 3, state, action)
    assert text_at(data, episode, 3) == text


def test_every_family_has_a_writer_here():
    among_the_defaults = {"libero_replayed", "maniskill", "minari", "roboset", "isaac_lab", "isaac_lab_humanoid"}
    assert set(family_names()) - {write.__name__ for write in WRITERS} == {"aloha", "custom", *among_the_defaults}


@pytest.mark.parametrize(("write", "embodiment"), [(act, "aloha"), (libero, "libero_sim"), (agibot, "agibot")])
def test_the_built_in_embodiment_fits(write, embodiment, tmp_path, small_data):
    settings, episode, state, action, _ = write(tmp_path)
    batch = small_data({"path": tmp_path, "embodiment": embodiment, **settings}).sample(0, episode, 3)
    assert (batch["state_mask"][0, 0].sum(), batch["action_mask"][0, 0].sum()) == (state.shape[1], action.shape[1])
    assert read_film(views_of(batch)[0])[0].tolist() == [3, episode, 0]


@pytest.mark.parametrize(("view", "mirrored"), [({}, False), ({"rotate": 180}, True)])
def test_the_orientation_reaches_serving(view, mirrored, tmp_path, small_data):
    _, _, state, _, _ = libero(tmp_path / "data")
    embodiment = {"extends": "libero_sim", "views": [{"name": "agentview", **view}]}
    data = small_data({"path": tmp_path / "data", "embodiment": embodiment})
    data.processor().save(tmp_path / "saved")

    as_rendered = film(0, LENGTH)[3, ::-1]
    served = Processor.load(tmp_path / "saved").encode({"obs/agentview_rgb": as_rendered, "state": state[3]})

    trained = data.sample(0, 0, 3)["images"][0, 0].numpy()
    np.testing.assert_array_equal(served["images"][0, 0], trained)
    assert read_film(trained[:, ::-1] if mirrored else trained).tolist() == [3, 0, 0]


def test_a_rig_is_described_in_options_and_its_colours_reach_serving(tmp_path, small_data):
    from_camera = film(2, LENGTH)[..., ::-1]
    arrays = {"runs/take2/cams/front": from_camera, "runs/take2/q": column(2, 4), "runs/take2/said": "wave"}
    write_hdf5(tmp_path / "data/rig.h5", arrays, {"/": {"hz": 12.5}})
    options = {
        "episodes": "runs/take{episode}",
        "fps": {"attribute": "hz"},
        "cameras": "cams/{camera}",
        "raw_colours": "bgr",
        "columns": {"next": {"arrays": "q", "ahead": 1}},
        "state": {"arm": "q"},
        "action": {"arm": "next"},
        "texts": {"instruction": {"array": "said"}},
    }
    data = small_data(as_stored({"path": tmp_path / "data/rig.h5", "options": options}))
    data.processor().save(tmp_path / "saved")
    processor = Processor.load(tmp_path / "saved")

    batch = data.sample(0, 2, 3)
    served = processor.encode({"cams/front": from_camera[3], "q": column(2, 4)[3]})

    assert read_film(batch["images"][0, 0]).tolist() == [3, 2, 0]
    assert_numbers(batch, 3, column(2, 4), column(2, 4)[1:])
    assert (text_at(data, 2, 3), processor.steps_per_second) == ("wave", 12.5)
    np.testing.assert_array_equal(served["images"][0, 0], batch["images"][0, 0])
    with pytest.raises(CotrainError, match=r"`options.state` has arm, which was not found.*step: q"):
        open_dataset(str(tmp_path / "data"), options=options | {"state": {"arm": "qq"}})


@pytest.mark.parametrize(
    "stored",
    [
        lambda frames: {"data": frames},
        lambda frames: {"data": frames, "chunks": (7, 32, 32, 3)},
        lambda frames: {"data": frames, "chunks": (3, 10, 32, 1)},
        lambda frames: {"data": frames, "chunks": (6, 9, 20, 2), "compression": "gzip", "shuffle": True},
        lambda frames: {"data": frames, "chunks": (1, 32, 32, 3), "compression": "lzf", "fletcher32": True},
        lambda frames: {"data": frames, "chunks": (3, 10, 32, 3), "maxshape": (LENGTH, None, 32, 3)},
        lambda frames: {"data": frames.transpose(0, 3, 1, 2)},
        lambda frames: {"data": np.concatenate([frames, frames[..., :1]], axis=-1)},
        lambda frames: {"data": padded(encoded(frames, "PNG")), "compression": "gzip", "shuffle": True},
        lambda frames: {"data": np.array(encoded(frames, "PNG")), "compression": "gzip"},
        lambda frames: {"data": ragged(encoded(frames, "PNG")), "chunks": (4,)},
    ],
)
@pytest.mark.parametrize("version", ["earliest", "latest"])
def test_pictures_are_found_and_exact_however_they_are_stored(stored, version, tmp_path):
    frames, rows = film(1, LENGTH), np.array([0, 5, 5, 6, 7, 19])
    write_hdf5(tmp_path / "run.h5", {"eyes/left": stored(frames), "state": column(1, 2)}, libver=version)
    dataset = open_dataset(str(tmp_path), fps=10)

    track = pickle.loads(pickle.dumps(dataset.reader().track(0, "eyes/left")))

    assert dataset.schema.cameras == {"left": "eyes/left"}
    assert "no known family" in dataset.schema.notes[0]
    np.testing.assert_array_equal(to_rgb(track.read(rows).clip), frames[rows])


def test_swapped_jpegs_equal_a_swap_after_decoding(tmp_path):
    colours = np.random.default_rng(0).integers(0, 256, (LENGTH, 1, 1, 3), np.uint8)
    contents = encoded(np.tile(colours, (1, 16, 16, 1)))
    write_hdf5(tmp_path / "run.h5", {"eye": padded(contents)})
    reader = open_dataset(str(tmp_path), fps=10, options={"encoded_colours": "bgr"}).reader()
    expected = np.array([np.asarray(Image.open(io.BytesIO(content)))[..., ::-1] for content in contents], int)
    assert np.abs(to_rgb(reader.track(0, "eye").read(np.arange(LENGTH)).clip) - expected).max() <= 2


def test_workers_give_the_same_batch(tmp_path, small_data):
    robomimic(tmp_path)
    data = small_data(tmp_path, num_workers=1, batch_size=2)
    batch = next(iter(data.train_dataloader()))
    np.testing.assert_array_equal(read_film(batch["images"])[..., 0], batch["frame_index"])
    np.testing.assert_array_equal(batch["images"], data.sample_at(batch["position"].tolist())["images"])
    data.teardown()


@pytest.mark.parametrize("write", [act, robotwin, robomind])
def test_a_missing_frame_rate_is_asked_for(write, tmp_path):
    options = write(tmp_path)[0].get("options")
    with pytest.raises(CotrainError, match=r"no frame rate.*`fps"):
        open_dataset(str(tmp_path), options=options)


def test_where_tests_the_task_in_a_path_beside_the_instructions(tmp_path, small_data):
    entry = {"path": tmp_path, **robomind(tmp_path)[0]}
    for task in ("pick_bread", "lift the loaf"):
        small_data(entry | {"where": {"task": task}})
        with pytest.raises(CotrainError, match="no episode is left"):
            small_data(entry | {"where": {"task": {"none_of": [task]}}})


def test_the_nearest_robot_s_folder_gives_the_colours(tmp_path):
    options = robomind(root := tmp_path / "h5_sim_and_real", "h5_ur_1rgb")[0]["options"]
    reader = open_dataset(str(root), fps=30, options=options).reader()
    frames = reader.track(0, "observations/rgb_images/camera_top").read(np.array([3]))
    assert read_film(to_rgb(frames.clip))[0, 0] == 3


def test_aloha_s_folder_of_validation_episodes_is_a_split(tmp_path):
    for split in ("train", "val"):
        act(tmp_path / split)
    assert open_dataset(str(tmp_path), fps=50).schema.evaluation_splits == {"val": (range(2, 3), range(3, 4))}


def test_depth_maps_and_text_are_no_cameras(tmp_path):
    depth = ragged(encoded(np.full((LENGTH, 32, 32), 900, np.uint16), "PNG"))
    arrays = {"obs/depth": depth, "obs/lang": np.array([b"open it"] * LENGTH), "obs/top": film(0, LENGTH)}
    write_hdf5(tmp_path / "run.h5", arrays)
    for options in ({}, {"cameras": "obs/{camera}"}):
        assert list(open_dataset(str(tmp_path), fps=10, options=options).schema.cameras) == ["top"]


def test_an_observation_after_the_last_action_is_explained_and_then_left_out(tmp_path, small_data):
    write_episode(tmp_path / "episode_1.hdf5", {"top": film(1, LENGTH)}, column(1, 14), column(2, 14)[:-1])
    notes = open_dataset(str(tmp_path), fps=10).schema.notes
    assert re.search("action has 19 rows, and observations/qpos has 20.*final_observation", notes[0])
    options = {"length_from": "action", "final_observation": True}
    batch = small_data(as_stored({"path": tmp_path, "fps": 10, "options": options})).sample(0, 1, 6)
    assert_numbers(batch, 6, column(1, 14), column(2, 14))
    assert read_film(batch["images"][0, 0]).tolist() == [6, 1, 0]


def test_masks_and_attributes_describe_episodes(tmp_path):
    robomimic(tmp_path)
    format_ = (dataset := open_dataset(str(tmp_path))).format
    assert dataset.schema.evaluation_splits == {"valid": (range(10, 11),)}
    assert {"mask.train", "ep_meta"} <= set(format_.episode_field_names())
    fields = format_.episode_fields(["mask.train", "ep_meta"])
    assert (fields["mask.train"], fields["ep_meta"][1]) == ([True, True, False], '{"lang": "open drawer 2"}')


def test_episodes_of_several_files_are_counted_in_order_and_must_be_alike(tmp_path):
    libero(tmp_path, name="task10_demo.hdf5")
    libero(tmp_path, name="task9_demo.hdf5")
    (tmp_path / "._task9_demo.hdf5").write_bytes(b"left by macOS")
    format_ = open_format(str(tmp_path))
    assert [format_.table_name(number) for number in (0, 1)] == ["task9_demo.hdf5", "task10_demo.hdf5"]
    libero(tmp_path, "opencv", name="task11_demo.hdf5")
    with pytest.raises(CotrainError, match=r"task11_demo.hdf5: its pictures are stored the other way up"):
        open_dataset(str(tmp_path))


def test_a_copy_without_attributes_takes_its_text_from_its_name(tmp_path):
    libero(tmp_path, name="KITCHEN_SCENE3_turn_on_the_stove_demo.hdf5")
    with h5py.File(next(tmp_path.iterdir()), "r+") as file:
        file["data"].attrs.clear()
    assert texts_of(tmp_path, "instruction") == [["turn on the stove"] * LENGTH]


def test_a_recording_without_pictures_says_to_render_it(tmp_path):
    write_hdf5(tmp_path / "demo.hdf5", {"data/demo_1/actions": column(1, 7)}, {"data": {"env_args": ENV_ARGS}})
    with pytest.raises(CotrainError, match="Render it first"):
        open_dataset(str(tmp_path))
    robomimic(tmp_path)
    with pytest.raises(CotrainError, match=r"demo.hdf5: 'data/demo_1' has no pictures.*Give as `path` the file"):
        open_dataset(str(tmp_path))


def test_all_wordings_that_were_seen_are_drawn_among(tmp_path, small_data):
    robotwin(tmp_path)
    index = small_data({"path": tmp_path / "data", "fps": 15}).stream.mixture.datasets[0].index
    assert (index.texts_at(0, 0), index.lengths.tolist()) == (("stack", "pile"), [LENGTH - 1])


def test_colours_that_depend_on_a_folders_name_are_never_guessed(tmp_path):
    robomind(tmp_path, "renamed")
    with pytest.raises(CotrainError, match=r"Set `options.family` to one of: robomind .*robomind_bgr"):
        open_format(str(tmp_path))
    assert open_dataset(str(tmp_path), fps=30, options={"family": "robomind"}).schema.cameras
    robomind(tmp_path / "both"), robomind_bgr(tmp_path / "both")
    with pytest.raises(CotrainError, match=r"h5_ur_1rgb.*a dataset of its own"):
        open_format(str(tmp_path / "both"))


def test_cameras_on_another_clock_are_refused_with_a_way_out(tmp_path):
    arrays = {"observations/rgb_images/eye": ragged(encoded(film(0, 5))), "franka/joint_position": column(0, 8)}
    write_hdf5(tmp_path / "h5_simulation/run.hdf5", arrays)
    with pytest.raises(CotrainError, match=r"5 frames for 20 rows.*length_from: observations/rgb_images/eye"):
        open_dataset(str(tmp_path), fps=10)
    dataset = open_dataset(str(tmp_path), fps=10, options={"length_from": "observations/rgb_images/eye"})
    assert (dataset.reader().index.lengths.tolist(), dataset.schema.state_parts) == ([5], {})


def test_a_colour_order_that_is_not_stated_is_not_guessed(tmp_path):
    robomind_2(tmp_path)
    with h5py.File(next(tmp_path.rglob("*.hdf5")), "r+") as file:
        del file["camera_color_channel/camera_left"]
    camera = "camera_observations/color_images/camera_left"
    with pytest.raises(CotrainError, match="neither rgb nor bgr"):
        open_dataset(str(tmp_path), fps=12).reader().track(0, camera).read(np.arange(1))
    reader = open_dataset(str(tmp_path), fps=12, options={"opencv_colours": None, "encoded_colours": "rgb"}).reader()
    assert read_film(to_rgb(reader.track(0, camera).read(np.arange(1)).clip)).tolist() == [[0, 0, 1]]


def test_a_base_that_was_never_commanded_stands_still(tmp_path):
    agibot(tmp_path, **{"action/robot/velocity": np.empty(0)})
    dataset = open_dataset(str(tmp_path))
    assert "robot_velocity" in dataset.schema.action_parts
    assert (
        dataset.reader().numbers(0, ["action/robot/velocity"], 0, 3)["action/robot/velocity"].tolist() == [[0, 0]] * 3
    )


def test_steps_are_found_under_the_misspelt_key_too(tmp_path):
    agibot(tmp_path)
    tasks = tmp_path / "task_info/task_327.json"
    tasks.write_text(tasks.read_text().replace("label_info", "lable_info"))
    assert texts_of(tmp_path, "action_text") == [["shop"] * 2 + ["reach"] * 16 + ["shop"] * 2]


@pytest.mark.parametrize(("step_ns", "drifts"), [(10**9 // 30, False), (10**9 // 20, True)])
def test_timestamps_in_nanoseconds_are_checked_as_such(step_ns, drifts, tmp_path, small_data):
    agibot(tmp_path, timestamp=17 * 10**17 + step_ns * np.arange(LENGTH))
    findings = check_tables(small_data(tmp_path).stream.mixture.datasets[0])
    assert ["0.32 s" in one.message for one in findings if one.code == "clock_drift"] == [True] * drifts


def test_a_list_of_tasks_as_a_spreadsheet_saves_it(tmp_path):
    robomind(tmp_path)
    saved = "Tasks;\r\n;\r\nTask ;INSTRUCTION\r\n;\r\npick_bread;lift the loaf, café\r\n"
    (tmp_path / "RoboMIND_v1_2_instr.csv").write_text(saved, "utf-8-sig")
    assert texts_of(tmp_path, "instruction", fps=30) == [["lift the loaf, café"] * LENGTH]


def test_each_direction_of_a_reversible_task_has_its_own_text(tmp_path):
    egodex(tmp_path)
    assert [rows[0] for rows in texts_of(tmp_path, "instruction")] == ["add the lid", "remove the lid"]
    poses = open_dataset(str(tmp_path)).reader().numbers(1, ["transforms/leftHand"], 2, 9)
    np.testing.assert_array_equal(poses["transforms/leftHand"], column(1, 16)[2:9])


def test_commands_for_some_rows_are_spread_over_all(tmp_path):
    some = {"position": np.array([[1.0, 1], [2, 2]]), "index": np.array([3, 10])}
    sparse = {f"action/effector/{name}": values for name, values in some.items()}
    sparse |= {"action/robot/velocity": some["position"], "action/robot/index": some["index"]}
    agibot(tmp_path, **sparse, **{"action/head/position": numbers(0, LENGTH + 1, 2)})
    reader = open_dataset(str(tmp_path)).reader()

    held, moved = reader.numbers(0, ["action/effector/position", "action/robot/velocity"], 0, LENGTH).values()

    assert held[:, 0].tolist() == [1] * 10 + [2] * 10
    assert moved[:, 0].tolist() == [{3: 1, 10: 2}.get(row, 0) for row in range(LENGTH)]
    assert texts_of(tmp_path, "action_text") == [["shop"] * 2 + ["reach"] * 16 + ["shop"] * 2]
    with pytest.raises(CotrainError, match="'action/head/position' has 21 rows, where the episode has 20"):
        reader.numbers(0, ["action/head/position"], 0, 5)


def read_bars(pictures):
    """Of the samples: [T, H, W, 3] to episode, camera and frame, having checked the colours and the orientation."""
    height, width = pictures.shape[1:3]
    red, blue = (pictures[:, height * 3 // 8, at].astype(int) for at in (width // 4, width * 3 // 4))
    assert (red[:, 0] > red[:, 2] + 100).all() and (blue[:, 2] > blue[:, 0] + 100).all()
    bits = pictures[:, height // 8, (np.arange(16) * 2 + 1) * width // 32].mean(axis=-1) > 127
    values = bits @ (1 << np.arange(16)[::-1])
    return np.stack([values >> 12, values >> 10 & 3, values & 1023], axis=1)


ROBOMIND = "h5_franka_1rgb/pick_bread/success_episodes/train/1023_101641/data/trajectory.hdf5"
# The frame rate to give, an episode, its file and group, the arrays of its state and action, and its text.
SAMPLES = {
    "hdf5_act_raw": (50, 1, "episode_1.hdf5", "/", "observations/qpos", "action", None),
    "hdf5_mobile_aloha": (50, 1, "episode_1.hdf5", "/", "observations/qpos", "action base_action", None),
    "hdf5_robomimic": (
        *(None, 10, "image.hdf5", "data/demo_10"),
        *("obs/robot0_eef_pos obs/robot0_eef_quat obs/robot0_gripper_qpos", "actions", None),
    ),
    "hdf5_libero": (
        *(None, 1, "pick_up_the_bowl_demo.hdf5", "data/demo_1"),
        *("obs/ee_states obs/gripper_states", "actions", "pick up the bowl"),
    ),
    "hdf5_robotwin": (
        *(15, 1, "stack_blocks/demo_clean/data/episode1.hdf5", "joint_action"),
        *("vector", "vector", "task 1"),
    ),
    "hdf5_robomind": (
        *(30, 1, ROBOMIND, "/"),
        *("puppet/joint_position puppet/end_effector", "master/joint_position", "pick bread"),
    ),
    "agibot": (
        *(None, 648643, "proprio_stats/327/648643/proprio_stats.h5", "/"),
        *("state/joint/position state/effector/position", "action/joint/position action/effector/position", "reach"),
    ),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_shared_sample_equals_a_plain_read(name, shared, small_data):
    fps, episode, file_name, group, *arrays, text = SAMPLES[name]
    with h5py.File(shared / "sources" / name / file_name) as file:
        state, action = (np.hstack([file[group][array][()] for array in names.split()]) for names in arrays)
    data = small_data(as_stored({"path": shared / "sources" / name, "fps": fps}), video={"height": 64, "width": 192})

    batch = data.sample(0, episode, 5)

    painted = 1 if name == "agibot" else episode
    cameras = (1, 0, 2) if name == "hdf5_mobile_aloha" else range(4)  # painted in its recorder's order
    for camera, view in zip(cameras, views_of(batch), strict=False):
        assert read_bars(view).tolist() == [[painted, camera, row] for row in batch["frame_index"][0].tolist()]
    assert_numbers(batch, 5, state, action[1:] if name in ("hdf5_robotwin", "hdf5_libero") else action)
    assert text_at(data, episode, 5) == text


def test_the_manual_has_every_family_and_key():
    manual = "".join(
        (Path(__file__).parents[2] / f"docs/{page}.md").read_text(encoding="utf-8") for page in ("datasets", "recipes")
    )
    assert [
        name for name in (*family_names(), *Layout.model_fields, *Source.model_fields) if f"`{name}`" not in manual
    ] == []
    for recipe in re.findall(r"```yaml\n(.*?)```", manual.partition("## HDF5")[2].partition("\n## ")[0], re.DOTALL):
        for entry in yaml.safe_load(recipe)["datasets"]:
            Layout.model_validate(entry.get("options", {}))
