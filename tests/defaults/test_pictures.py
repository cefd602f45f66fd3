"""A sample shows colour cameras, at the right moments."""

import pytest

from cotrain import CotrainError, CotrainStream
from tests.formats.clip_files import clip_bytes, write_files
from tests.formats.hdf5_files import film, numbers, write_episode, write_hdf5
from tests.formats.rlds_writing import simple_episode, write_rlds
from tests.painted import read_paint

STATE = numbers(0, 16, 2)


@pytest.mark.parametrize("kind", ["hdf5", "rlds"])
def test_only_colour_cameras_are_views_unless_named(tmp_path, small_recipe, kind):
    frames = {name: film(0, 16) for name in ("top", "top_seg", "top_normals", "top_depth")}
    if kind == "hdf5":
        write_episode(tmp_path / "episode_0.hdf5", frames, STATE, STATE)
    else:
        write_rlds(tmp_path, [simple_episode(frames, STATE, STATE, "wave")])

    def views(**entry):
        stream = CotrainStream(small_recipe({"path": tmp_path, "fps": 10, **entry}))
        return list(stream.processor().split_views(stream.sample()["images"]))

    assert views() == ["top"]
    assert views(embodiment={"views": ["top_seg"]}) == ["top_seg"]


def test_control_videos_are_no_clips(tmp_path, small_recipe):
    write_files(tmp_path, {"videos/a.mp4": 0, "depth/a.mp4": 1, "seg/a.mp4": 2, "masks/carnival.mp4": 3})
    images = CotrainStream(small_recipe(tmp_path)).sample_at(range(40))["images"]
    assert set(read_paint(images[:, 0])[:, 1].tolist()) == {0, 3}


def test_clips_of_mixed_rates_are_sampled_by_time(tmp_path, small_recipe):
    write_files(
        tmp_path, {"a.mp4": clip_bytes(0, 20, 10), "b.mp4": clip_bytes(1, 20, 10), "c.mp4": clip_bytes(2, 40, 20)}
    )
    images = CotrainStream(small_recipe(tmp_path)).sample(0, 2, 0)["images"]
    assert read_paint(images[0])[:, 0].tolist() == [0, 6, 12, 18, 24]


@pytest.mark.parametrize(
    "text",
    ["video,t0,t1,text\na.mp4,0,1,take\na.mp4,1,2,wash", "Video;Anfang;Ende;Text\na.mp4;0,5;1;a\na.mp4;1;0:02;b"],
)
def test_bounds_under_unknown_names_are_refused(tmp_path, small_recipe, text):
    write_files(tmp_path, {"a.mp4": 0, "metadata.csv": text})
    with pytest.raises(CotrainError, match=r"(t0, t1|Anfang, Ende) mark a part.*start_column"):
        CotrainStream(small_recipe(tmp_path))
    CotrainStream(small_recipe({"path": tmp_path, "options": {"start_column": False}}))
    write_files(tmp_path, {"metadata.csv": "video,height,width,text\na.mp4,24,32,take\na.mp4,24,32,grab"})
    CotrainStream(small_recipe(tmp_path))


def test_groups_that_are_recordings_are_not_taken_for_cameras(tmp_path, small_recipe):
    arrays = {f"traj_{n}/{name}": one for n in range(2) for name, one in (("rgb", film(n, 16)), ("actions", STATE))}
    entry = {"path": write_hdf5(tmp_path / "all.h5", arrays), "fps": 10}
    with pytest.raises(CotrainError, match=r'episodes: "traj_\{episode\}"'):
        CotrainStream(small_recipe(entry))
    stream = CotrainStream(small_recipe(entry | {"options": {"episodes": "traj_{episode}"}}))
    assert set(stream.sample_at(range(32))["episode_index"].tolist()) == {0, 1}


def test_frame_numbers_that_overrun_as_seconds_are_refused(tmp_path, small_recipe):
    rows = "video,start,end,caption\na.mp4,1,15,stir\na.mp4,100,130,pour\na.mp4,150,190,wipe"
    write_files(tmp_path, {"a.mp4": clip_bytes(0, 200), "clips.csv": rows})
    with pytest.raises(CotrainError, match="the option `unit`"):
        CotrainStream(small_recipe(tmp_path))
    stream = CotrainStream(small_recipe({"path": tmp_path, "options": {"unit": "frames"}}))
    assert read_paint(stream.sample(0, 1, 0)["images"][0, 0])[0] == 100


@pytest.mark.parametrize(
    ("names", "kept"),
    [
        (["anomaly/0.mp4", "normal/0.mp4", "put_on_mask/0.mp4", "segment_01/0.mp4"], 4),
        (["a.mp4", "a_depth.mp4", "a_mask.mp4", "ep0/depth.mp4", "ep0/rgb.mp4", "wear_mask.mp4"], 3),
    ],
)
def test_only_another_videos_depth_or_mask_is_left_out(tmp_path, small_recipe, names, kept):
    stream = CotrainStream(small_recipe(write_files(tmp_path, dict.fromkeys(names, 0))))
    assert len(set(stream.sample_at(range(120))["episode_index"].tolist())) == kept


def test_numbered_times_are_not_ignored(tmp_path, small_recipe):
    write_files(tmp_path, {"a.mp4": 0, "metadata.csv": "video,t0,t1,caption\na.mp4,0.5,1.5,wave"})
    with pytest.raises(CotrainError, match="whether t0, t1 mark a part"):
        CotrainStream(small_recipe(tmp_path))
