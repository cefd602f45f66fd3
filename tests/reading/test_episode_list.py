"""An episode list that is stale, spelt another way, cut or incomplete."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cotrain import CotrainError
from cotrain.formats.detect import open_dataset
from tests.reading.editing import (
    FRONT,
    V3_EPISODES,
    V3_TABLE,
    edit_info,
    edit_table,
    read_lines,
    write_lines,
)
from tests.reading.expecting import assert_episodes, warnings_with

SECOND_TABLE = "data/chunk-000/file-001.parquet"
VIDEO_FIELDS = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")


def split_table(root):
    """Episode 0 stays, and the others move to a second table."""
    table = pq.read_table(root / V3_TABLE)
    pq.write_table(table[:20], root / V3_TABLE)
    pq.write_table(table[20:], root / SECOND_TABLE)


def notes_of(root):
    return " ".join(open_dataset(str(root)).schema.notes)


@pytest.mark.parametrize(
    ("changes", "moved"),
    [
        ({"data/file_index": [0, 0, 1]}, "1"),
        ({"data/file_index": [1, 2, 2]}, "0, 1, 2"),
        ({"data/file_index": [0, None, 1]}, "1"),
        ({"data/file_index": [0, 1, 1], "data/chunk_index": [0, 0, 7]}, "2"),
        ({"data/file_index": None, "data/chunk_index": None}, "0, 1, 2"),
    ],
)
def test_rows_are_found_where_they_are(v3, load, caplog, changes, moved):
    split_table(v3)
    (v3 / "data/chunk-000/file-001 copy.parquet").write_bytes((v3 / SECOND_TABLE).read_bytes())
    edit_table(v3 / V3_EPISODES, changes)
    assert_episodes(load(v3), [0, 1, 2])
    assert len(warnings_with(caplog, f"holds episode(s) {moved};")) == 1


def test_rows_are_sought_in_the_tables_of_episodes_out_of_use(v3, load, small_data):
    split_table(v3)
    edit_table(v3 / V3_EPISODES, {"data/file_index": [0, 0, 1]})
    assert_episodes(small_data({"path": v3, "episodes": [1]}), [1], numbers=False)


@pytest.mark.parametrize("leftover_rows", [15, 20])
def test_a_leftover_table_is_never_taken_on_a_guess(v3, load, leftover_rows):
    split_table(v3)
    leftover = pq.read_table(v3 / SECOND_TABLE)[:leftover_rows]
    pq.write_table(leftover, v3 / "data/chunk-000/file-002.parquet")
    edit_table(v3 / V3_EPISODES, {"data/file_index": [0, 0, 1]})
    if leftover_rows == 15:
        assert_episodes(load(v3), [1])
    else:
        with pytest.raises(CotrainError, match=r"episode 1 .*exactly one other table"):
            load(v3).sample(0, 1, 0)


@pytest.mark.parametrize(
    "respell",
    [
        lambda name: name.replace("/", "_"),
        lambda name: name.replace("/", "."),
        lambda name: name.replace(f"videos/{FRONT}", "videos/front").replace("_index", "_idx"),
        lambda name: name.replace(f"videos/{FRONT}/", "video_").removeprefix("data/"),
        lambda name: name.removeprefix("videos/").replace("length", "num_frames"),
    ],
)
def test_columns_spelt_another_way(v3, load, caplog, respell):
    table = pq.read_table(v3 / V3_EPISODES)
    pq.write_table(table.rename_columns(list(map(respell, table.column_names))), v3 / V3_EPISODES)
    assert_episodes(load(v3), [0, 2])
    assert not caplog.records


def test_pointers_as_text_in_a_struct_and_without_chunks(v3, load):
    video = [{"file_index": "file-000", "from_timestamp": at * 20 / 15} for at in range(3)]
    changes = {f"videos/{FRONT}/{field}": None for field in VIDEO_FIELDS}
    edit_table(v3 / V3_EPISODES, changes | {"videos": [{FRONT: one} for one in video], "data/chunk_index": None})
    assert_episodes(load(v3), [0, 2])


def test_a_null_video_pointer_is_named(v3, load):
    edit_table(v3 / V3_EPISODES, {f"videos/{FRONT}/file_index": [0, 0, None]})
    data = load(v3)
    assert_episodes(data, [0, 1])
    with pytest.raises(CotrainError, match=rf"meta/episodes: videos/{FRONT}/.* null or absent for episode 2"):
        data.sample(0, 2, 0)


def test_a_null_table_pointer_with_no_rows_anywhere_is_named(v3, load):
    pq.write_table(pq.read_table(v3 / V3_TABLE)[:40], v3 / V3_TABLE)
    edit_table(v3 / V3_EPISODES, {"data/file_index": [0, 0, None]})
    with pytest.raises(CotrainError, match=r"meta/episodes: data/.* episode 2, and no table holds its rows"):
        load(v3).sample(0, 2, 0)


def test_a_list_that_locates_no_video_names_the_columns(v3, load):
    edit_table(v3 / V3_EPISODES, {f"videos/{FRONT}/{field}": None for field in VIDEO_FIELDS})
    with pytest.raises(CotrainError, match=rf"meta/episodes does not say .*videos/{FRONT}/chunk_index"):
        load(v3)


def test_a_cut_table_of_the_list_costs_only_its_episodes(v3, load, caplog):
    table, last = pq.read_table(v3 / V3_EPISODES), v3 / V3_EPISODES.replace("file-000", "file-001")
    pq.write_table(table[:2], v3 / V3_EPISODES)
    pq.write_table(table[2:], last)
    last.write_bytes(last.read_bytes()[:-100])
    assert_episodes(load(v3), [0, 1])
    assert len(warnings_with(caplog, f"{last}: the file is cut")) == 1
    assert len(warnings_with(caplog, "Episode(s) 2 have rows, but are not in meta/episodes")) == 1
    (v3 / V3_EPISODES).unlink()
    with pytest.raises(CotrainError, match=r"file-001\.parquet: the file is cut.*Restore the file: the episodes"):
        load(v3)


@pytest.mark.parametrize("version", ["v2", "v3"])
@pytest.mark.parametrize(("kept", "unlisted"), [([0], "1, 2"), ([0, 2], "1"), ([1, 2], "0")])
def test_unlisted_episodes_are_noticed(request, version, kept, unlisted):
    root = request.getfixturevalue(version)
    assert notes_of(root) == ""
    if version == "v2":
        write_lines(root / "meta/episodes.jsonl", [{"episode_index": at, "length": 20} for at in kept])
    else:
        pq.write_table(pq.read_table(root / V3_EPISODES).take(kept), root / V3_EPISODES)
    assert f"Episode(s) {unlisted} have rows, but are not in meta/episodes" in notes_of(root)
    assert "total_episodes 3, but meta/episodes" in notes_of(root)


def test_a_stale_total_of_frames_is_noticed(v2):
    edit_info(v2, total_frames=80)
    assert "total_frames 80, but meta/episodes.jsonl adds up to 60" in notes_of(v2)


@pytest.mark.parametrize("episodes", ["1:3", "1:", [1, 2]])
def test_a_declared_test_split_is_held_out(v2, small_data, episodes):
    def drawn(data):
        return set(data.sample_at(range(60))["episode_index"].tolist())

    edit_info(v2, splits={"train": "0:1", "test": episodes})
    data = small_data(v2)
    assert drawn(data) == {0}
    assert {one for batch in data.stream.validation_loaders()[0] for one in batch["episode_index"].tolist()} == {1, 2}
    assert data.sample(0, 0, 3)["state"].equal(small_data({"path": v2, "episodes": [0]}).sample(0, 0, 3)["state"])
    assert drawn(small_data({"path": v2, "train_on_splits": ["test"]})) == {0, 1, 2}
    with pytest.raises(CotrainError, match="train_on_splits"):
        small_data({"path": v2, "episodes": [1, 2]})


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_fields_of_the_episode_list(request, version):
    root = request.getfixturevalue(version)
    fields = {"success": [False, None, True], "rig": [{"site": "a"}, None, {"site": "c"}], "pose": [[1.0, 2.0]] * 3}
    if version == "v2":
        lines = read_lines(root / "meta/episodes.jsonl")
        lines = [line | {name: values[at] for name, values in fields.items()} for at, line in enumerate(lines)]
        write_lines(root / "meta/episodes.jsonl", lines[::-1])
    else:
        edit_table(root / V3_EPISODES, {name: pa.array(values) for name, values in fields.items()})
        pq.write_table(pq.read_table(root / V3_EPISODES).take([2, 1, 0]), root / V3_EPISODES)
    format_ = open_dataset(str(root)).format
    assert format_.episode_field_names() == ["episode_index", "tasks", "length", "success", "rig.site"]
    assert format_.episode_fields(["success", "rig.site", "tasks"]) == {
        "success": [False, None, True],
        "rig.site": ["a", None, "c"],
        "tasks": [["pick up the cube"]] * 3,
    }
    with pytest.raises(CotrainError, match=r"no field sucess.*success"):
        format_.episode_fields(["sucess"])
