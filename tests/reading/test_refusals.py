"""What must be refused, with the cause and the fix."""

import re
import shutil

import pytest

from cotrain import CotrainError
from tests.reading.editing import FRONT, LFS_POINTER, V3_EPISODES, edit_info, edit_table, write_lines


def refused(*phrases):
    return pytest.raises(CotrainError, match="(?s)" + ".*".join(re.escape(str(phrase)) for phrase in phrases))


@pytest.mark.parametrize("place", ["..", "meta", "data"])
def test_a_dataset_one_folder_away_is_named(v2, load, place):
    with refused("no meta/info.json", "Did you mean", v2):
        load((v2 / place).resolve())


def test_no_dataset_at_all(tmp_path, load):
    with refused(tmp_path, "no meta/info.json", "Give the folder"):
        load(tmp_path)
    with refused(tmp_path / "absent", "No such file"):
        load(tmp_path / "absent")


@pytest.mark.parametrize("version", ["v1.6", "v4.0", None, 21])
def test_an_unknown_version(v2, load, version):
    edit_info(v2, codebase_version=version)
    with refused("info.json", version, "v2.0, v2.1, v3.0"):
        load(v2)


def test_no_camera(v2, load):
    edit_info(v2, {FRONT: None})
    with refused("info.json", "no usable colour camera", "video or image", "action (dtype 'float32')"):
        load(v2)


@pytest.mark.parametrize("version", ["v2", "v3"])
@pytest.mark.parametrize("folder", ["data", "videos"])
def test_no_files_where_the_template_says(request, load, version, folder):
    root = request.getfixturevalue(version)
    first = min(path for path in (root / folder).rglob("*") if path.is_file())
    shutil.rmtree(root / folder)
    with refused(first):
        load(root)


@pytest.mark.parametrize("version", ["v2", "v3"])
@pytest.mark.parametrize("pattern", ["data/**/*.parquet", "videos/**/*.mp4", "meta/info.json", "meta/tasks.*"])
def test_a_git_lfs_pointer(request, load, version, pattern):
    root = request.getfixturevalue(version)
    for path in root.glob(pattern):
        path.write_bytes(LFS_POINTER)
    with refused("Git LFS pointer", "git lfs pull"):
        load(root)


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ({"state": [{"name": "arm", "column": "joints"}]}, ["'joints'", "observation.state [4]"]),
        ({"state": ["arm"]}, ["'arm'", "observation.state [4]"]),
        ({"action": [{"name": "arm", "column": "action", "slice": [2, 9]}]}, ["action[2:9]", "action [4]"]),
        ({"views": ["wrist"]}, ["'wrist'", FRONT]),
        ({"instructions": ["caption"]}, ["'caption'", "task_index"]),
    ],
)
def test_what_the_dataset_lacks_names_what_it_has(v2, load, changes, phrases):
    with refused(v2, *phrases):
        load(v2, **changes)


@pytest.mark.parametrize("key", ["data_path", "video_path"])
@pytest.mark.parametrize(
    "template",
    [
        "../v3/{episode_index}",
        "data/../../{episode_index}",
        "..\\{episode_index}",
        "/absent/{episode_index}",
        "file:///absent/{episode_index}",
        "data/{episode_index.__class__}",
        "data/{episode_index:999999999d}",
        "data/{colour}",
        "data/{episode_index",
    ],
)
def test_a_bad_template(v2, load, key, template):
    edit_info(v2, **{key: template})
    with refused("info.json", key, repr(template), "Fix the template"):
        load(v2)


@pytest.mark.parametrize(
    "changes",
    [
        {"data_path": "data/chunk-{episode_chunk:03d}/episode_000000.parquet"},
        {"video_path": "videos/chunk-000/{video_key}/episode_000000.mp4"},
    ],
)
def test_a_template_that_gives_every_episode_one_file(v2, load, changes):
    edit_info(v2, **changes)
    with refused(*changes, *changes.values(), "Fix the template"):
        load(v2)


def test_a_template_that_gives_shared_files_one_name(v3, load):
    edit_info(v3, video_path="videos/{video_key}/chunk-000/file-000.mp4")
    load(v3)
    edit_table(v3 / V3_EPISODES, {f"videos/{FRONT}/file_index": [0, 0, 1]})
    with refused("video_path", "Fix the template"):
        load(v3)


def test_no_usable_window(v2, small_data):
    with refused(v2, "no usable window", "window.short"):
        small_data(v2, window={"blocks": 4, "short": "drop"})
    write_lines(v2 / "meta/step_filter.jsonl", [{"episode_index": at, "step_indices": [*range(20)]} for at in range(3)])
    with refused(v2, "no usable window", "step_filter.jsonl"):
        small_data(v2)


def test_a_negative_weight(v2, small_data):
    with refused("datasets.0.weight", "negative"):
        small_data({"path": v2, "weight": -1})


def test_all_weights_zero(v2, v3, small_data):
    with pytest.raises(CotrainError, match="weight") as refusal:
        small_data({"path": v2, "weight": 0}, {"path": v3, "weight": 0})
    assert "v2" in str(refusal.value)


@pytest.mark.parametrize("changes", [{}, {"storage_format": "lance"}, {"storage_format": "lance", "data_path": None}])
def test_lance_storage_is_refused_by_name(v3, load, changes):
    shutil.rmtree(v3 / "videos")
    shutil.rmtree(v3 / "data")
    (v3 / "frames.lance/data").mkdir(parents=True)
    (v3 / "frames.lance/data/0.lance").touch()
    edit_info(v3, **changes)
    with refused(v3, "Lance storage", "default storage"):
        load(v3)


def test_a_cut_list_of_tasks_has_advice_that_works(v3, load):
    (v3 / "meta/tasks.parquet").write_bytes(b"PAR1")
    with refused("tasks.parquet", "cut or corrupt", "name another source under `instructions`"):
        load(v3)
    load(v3, instructions=["episode_tasks"])
