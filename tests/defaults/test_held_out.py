"""No frame is in both training and validation."""

import numpy as np
import pytest

from cotrain import CotrainError, CotrainStream
from cotrain.testing import write_dataset
from tests.formats.clip_files import clip_bytes, write_files
from tests.formats.hdf5_files import film, numbers, write_episode
from tests.formats.rlds_writing import simple_episode, write_rlds
from tests.painted import FAST, paint, painted_dataset, painted_episode, read_paint


def frames_of(batches):
    return {tuple(frame) for batch in batches for frame in read_paint(batch["images"]).reshape(-1, 3).tolist()}


def trained_and_validated(stream):
    validated = frames_of(batch for loader in stream.validation_loaders() for batch in loader)
    return frames_of([stream.sample_at(range(300))]), validated


@pytest.mark.parametrize("seed", range(4))
def test_segments_that_overlap_are_held_out_together(tmp_path, small_recipe, seed):
    rng = np.random.default_rng(seed)
    write_files(tmp_path, {f"{video}.mp4": clip_bytes(video, 60) for video in range(8)})
    for name in "ab":
        starts = rng.integers(45, size=(8, 2))
        rows = [f"{video}.mp4,{start},{start + 15},wave" for video in range(8) for start in starts[video]]
        write_files(tmp_path, {f"{name}.csv": "\n".join(["video,start_frame,stop_frame,caption", *rows])})
    entries = [{"path": tmp_path / "a.csv"}, {"path": tmp_path / "b.csv", "validation_episodes": [seed]}]
    trained, validated = trained_and_validated(CotrainStream(small_recipe(*entries, validation={"fraction": 0.3})))
    assert trained
    assert validated
    assert not trained & validated


def test_a_fraction_counts_clips_and_not_their_captions(tmp_path, small_recipe):
    rows = [f"{video}.mp4,{caption}" for video in range(10) for caption in ("wave", "greet", "hail")]
    write_files(tmp_path, {f"{video}.mp4": video for video in range(10)})
    write_files(tmp_path, {"metadata.csv": "\n".join(["video,caption", *rows])})
    trained, validated = trained_and_validated(CotrainStream(small_recipe(tmp_path, validation={"fraction": 0.2})))
    assert len({video for _, video, _ in validated}) in (1, 2, 3)
    assert not trained & validated


def written(kind, root):
    if kind == "lerobot":
        return {"path": painted_dataset(root, (16, 16, 16))}
    episodes = [(np.array([paint(row, n, 0) for row in range(16)]), numbers(n, 16, 2)) for n in range(3)]
    if kind == "rlds":
        write_rlds(root, [simple_episode(frames, state, state, "wave") for frames, state in episodes])
    for number, (frames, state) in enumerate(episodes if kind == "hdf5" else ()):
        write_episode(root / f"episode_{number}.hdf5", {"top": frames}, state, state)
    return {"path": root, "fps": 10}


@pytest.mark.parametrize("kind", ["lerobot", "rlds", "hdf5"])
def test_a_second_entry_does_not_train_on_what_the_first_holds_out(tmp_path, small_recipe, kind):
    entry = written(kind, tmp_path / "data")
    (link := tmp_path / "link").symlink_to(entry["path"])
    stream = CotrainStream(small_recipe(entry | {"validation_episodes": [1]}, entry | {"path": link}))
    assert [{episode for _, episode, _ in frames} for frames in trained_and_validated(stream)] == [{0, 2}, {1}]


@pytest.mark.parametrize(
    ("entry", "keys", "message"),
    [
        ({"validation_episodes": ["100:120"]}, {}, "names 100:120"),
        ({"episodes": ["0:2", "7:9"]}, {}, "names 7:9"),
        ({"exclude_episodes": ["100:120"]}, {}, "names 100:120"),
        ({}, {"validation": {"fraction": 0.01}}, "holds out no episode"),
    ],
)
def test_a_choice_that_matches_nothing_is_refused(tmp_path, small_recipe, entry, keys, message):
    with pytest.raises(CotrainError, match=message):
        CotrainStream(small_recipe(written("lerobot", tmp_path) | entry, **keys))


def test_a_link_loop_repeats_no_episode(tmp_path, small_recipe):
    write_episode(tmp_path / "day/take.hdf5", {"top": film(0, 16)}, numbers(0, 16, 2), numbers(0, 16, 2))
    (tmp_path / "latest").symlink_to(".")
    (tmp_path / "day/up").symlink_to("..")
    stream = CotrainStream(small_recipe({"path": tmp_path, "fps": 10}))
    assert set(stream.sample_at(range(40))["episode_index"].tolist()) == {0}


def add_recordings(kind, root, numbers_):
    """Named so that a later one may sort before an earlier one."""
    for number in numbers_:
        name = f"{'qwertyuiopasdfghjklz'[number]}_take"
        if kind == "hdf5":
            frames = np.array([paint(row, number, 0) for row in range(16)])
            write_episode(root / f"{name}.hdf5", {"top": frames}, numbers(number, 16, 2), numbers(number, 16, 2))
        else:
            write_files(root, {f"{name}.mp4": clip_bytes(number, 30)})
    if kind == "segments":
        videos = sorted(path.name for path in root.glob("*.mp4"))
        rows = [f"{video},{start},{start + 16},wave" for video in videos for start in (0, 10)]
        write_files(root, {"metadata.csv": "\n".join(["video,start_frame,stop_frame,caption", *rows])})
    return {"path": root, "fps": 10}


@pytest.mark.parametrize("kind", ["clips", "segments", "hdf5"])
@pytest.mark.parametrize("seed", range(2))
def test_added_files_move_no_frame_between_training_and_validation(tmp_path, small_recipe, kind, seed):
    order, seen = np.random.default_rng(seed).permutation(20).tolist(), []
    for added in (order[:14], order[14:]):
        entry = add_recordings(kind, tmp_path, added)
        seen.append(trained_and_validated(CotrainStream(small_recipe(entry, entry, validation={"fraction": 0.3}))))
    (trained, validated), (trained_later, validated_later) = seen
    assert validated
    assert validated <= validated_later
    assert not (trained | trained_later) & validated_later


@pytest.mark.parametrize(("kind", "name"), [("clips", "w_take.mp4"), ("hdf5", "w_take.hdf5")])
def test_a_name_outlasts_an_added_file_and_a_shifted_number_is_refused(tmp_path, small_recipe, kind, name):
    entry = add_recordings(kind, tmp_path, [0, 1])
    by_number = small_recipe(entry | {"exclude_episodes": [1]}, allow_changed_resume=True)
    state = CotrainStream(by_number).state_dict()
    add_recordings(kind, tmp_path, [2])
    with pytest.raises(CotrainError, match="stand for other episodes"):
        CotrainStream(by_number, state=state)
    keys = {"allow_changed_resume": True, "statistics": {"allow_mismatch": True}}
    by_name = CotrainStream(small_recipe(entry | {"exclude_episodes": [name]}, **keys), state=state)
    assert {episode for _, episode, _ in trained_and_validated(by_name)[0]} == {0, 2}
    with pytest.raises(CotrainError, match="does not have"):
        CotrainStream(small_recipe(entry | {"exclude_episodes": ["typo.mp4"]}))


def test_a_run_that_held_out_by_number_goes_on_so(tmp_path, small_recipe):
    recipe = small_recipe(add_recordings("clips", tmp_path, range(10)), validation={"fraction": 0.3})
    state = CotrainStream(recipe).state_dict() | {"holds_out_by_number": True}
    state = CotrainStream(recipe, state=state, allow_changed_resume=True).state_dict()
    loaders = CotrainStream(recipe, state=state).validation_loaders()
    assert {episode for batch in loaders[0] for episode in batch["episode_index"].tolist()} == {1, 4, 9}


@pytest.mark.parametrize("kind", ["clips", "hdf5"])
def test_a_second_link_to_a_folder_repeats_no_episode(tmp_path, small_recipe, kind):
    add_recordings(kind, tmp_path / "day", [0])
    (tmp_path / "current").symlink_to("day")
    stream = CotrainStream(small_recipe({"path": tmp_path, "fps": 10}))
    assert set(stream.sample_at(range(40))["episode_index"].tolist()) == {0}


def with_a_test_split(kind, root):
    """Episode 1 is for testing, and episode 0 is not."""
    if kind == "field":
        write_files(root, {"a.mp4": 0, "b.mp4": 1, "metadata.csv": "video,caption,split\na.mp4,x,train\nb.mp4,x,test"})
    elif kind == "glob":
        for number, name in enumerate(["train", "test"]):
            write_dataset(root / name, [painted_episode(number, 16)], encoding=FAST)
        return {"path": root / "*"}
    for number, name in enumerate(["all/train", "all/test"] if kind in ("clips", "hdf5") else []):
        add_recordings(kind, root / name, [number])
    return {"path": root, "fps": 10}


@pytest.mark.parametrize("kind", ["field", "glob", "clips", "hdf5"])
def test_a_test_split_validates_however_it_is_declared(tmp_path, small_recipe, kind):
    stream = CotrainStream(small_recipe(with_a_test_split(kind, tmp_path)))
    assert [{episode for _, episode, _ in frames} for frames in trained_and_validated(stream)] == [{0}, {1}]


@pytest.mark.parametrize(("kind", "options"), [("rlds", {"skip_first_step": True}), ("hdf5", {"files": "*_[12].hdf5"})])
def test_other_options_do_not_make_other_recordings(tmp_path, small_recipe, kind, options):
    entry = written(kind, tmp_path)
    stream = CotrainStream(small_recipe(entry | {"validation_episodes": [1]}, entry | {"options": options}))
    assert [{episode for _, episode, _ in frames} for frames in trained_and_validated(stream)] == [{0, 2}, {1}]
