"""Numbering, columns and statistics: trust the rows."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cotrain import CotrainError
from tests.reading.editing import (
    V3_EPISODES,
    V3_TABLE,
    edit_info,
    edit_table,
    edit_tables,
    encode,
    pictures,
    read_lines,
    table_path,
    video_path,
    write_lines,
)
from tests.reading.expecting import assert_episodes, assert_same_batch, warnings_with

STATE = "observation.state"
ODD_KINDS = ["absent", "text", "narrow", "null"]


def cast(name, kind):
    return lambda table: table[name].cast(kind)


def sliced(name, start, stop):
    return lambda table: [row[start:stop] for row in table[name].to_pylist()]


def test_episodes_are_found_by_number(v2, load):
    table_path(v2, 1).rename(table_path(v2, 5))
    fives = {
        name: [[row + offset, 5.0, 0.0, 0.0] for row in range(20)] for name, offset in ((STATE, 0.0), ("action", 0.5))
    }
    edit_table(table_path(v2, 5), fives | {"episode_index": [5] * 20})
    encode(video_path(v2, 5), pictures(5, 20))
    write_lines(v2 / "meta/episodes.jsonl", [{"episode_index": number, "length": 20} for number in (5, 0, 2)])
    data = load(v2)
    assert_episodes(data, [0, 2, 5])
    with pytest.raises(CotrainError, match=r"no episode 1 .*0, 2, 5"):
        data.sample(0, 1, 0)


def test_a_shared_list_in_any_order_and_with_gaps(v3, load):
    pq.write_table(pq.read_table(v3 / V3_EPISODES).take([2, 0]), v3 / V3_EPISODES)
    assert_episodes(load(v3), [0, 2])


def test_tables_change_file_on_their_own(v3, load):
    table = pq.read_table(v3 / V3_TABLE)
    pq.write_table(table[:20], v3 / V3_TABLE)
    pq.write_table(table[20:], v3 / "data/chunk-000/file-001.parquet", row_group_size=7)
    edit_table(v3 / V3_EPISODES, {"data/file_index": [0, 1, 1]})
    assert_episodes(load(v3), [0, 1, 2])


@pytest.mark.parametrize("has_files", [True, False])
def test_an_empty_episode_is_left_out_and_reported_once(v2, load, caplog, has_files):
    pq.write_table(pq.read_table(table_path(v2, 0))[:0], table_path(v2, 0))
    if not has_files:
        table_path(v2, 0).unlink()
        video_path(v2, 0).unlink()
    write_lines(v2 / "meta/episodes.jsonl", [{"episode_index": at, "length": 20 * (at > 0)} for at in range(3)])
    data = load(v2)
    assert_episodes(data, [1, 2])
    assert set(data.sample_at(range(20))["episode_index"].tolist()) == {1, 2}
    assert len(warnings_with(caplog, "are empty")) == len(caplog.records) == 1


def test_stale_totals_and_lengths_are_reported_once(v2, load, caplog):
    edit_info(v2, total_episodes=1, total_frames=7, splits={"train": "0:100"})
    write_lines(v2 / "meta/episodes.jsonl", [line | {"length": 33} for line in read_lines(v2 / "meta/episodes.jsonl")])
    assert_episodes(load(v2), [0, 1, 2])
    assert len(warnings_with(caplog, "disagrees with the table")) == 1


def test_stale_row_ranges(v3, load):
    edit_table(v3 / V3_EPISODES, {"dataset_from_index": [0, 25, 900], "dataset_to_index": [25, 900, 901]})
    assert_episodes(load(v3), [0, 1, 2])


COLUMNS = {
    "no index": {"index": None},
    "no frame_index": {"frame_index": None},
    "no task_index": {"task_index": None},
    "no episode_index": {"episode_index": None},
    "doubles declared as float32": {name: cast(name, pa.list_(pa.float64())) for name in (STATE, "action")},
    "large lists": {name: cast(name, pa.large_list(pa.float32())) for name in (STATE, "action")},
    "nested lists": {STATE: lambda table: [[row[:2], row[2:]] for row in table[STATE].to_pylist()]},
    "integers as doubles": {name: cast(name, pa.float64()) for name in ("episode_index", "frame_index", "task_index")},
    "one-item lists": {
        name: lambda table, name=name: [[value] for value in table[name].to_pylist()]
        for name in ("episode_index", "frame_index", "task_index", "timestamp")
    },
}


@pytest.mark.parametrize("version", ["v2", "v3"])
@pytest.mark.parametrize("kind", COLUMNS)
def test_columns_in_any_form_give_the_same_sample(request, load, version, kind):
    root = request.getfixturevalue(version)
    clean = load(root).sample(0, 2, 3)
    edit_tables(root, COLUMNS[kind])
    assert_same_batch(load(root).sample(0, 2, 3), clean)


@pytest.mark.parametrize(
    "columns",
    [
        {"state": sliced(STATE, 0, 4), "actions": sliced("action", 0, 4)},
        {
            "state.row": lambda table: [row[0] for row in table[STATE].to_pylist()],
            "state.episode": sliced(STATE, 1, 2),
            "state.waves": sliced(STATE, 2, 4),
            "action.first": sliced("action", 0, 3),
            "action.last": sliced("action", 3, 4),
        },
    ],
    ids=["state and actions", "many columns"],
)
def test_state_and_action_under_other_names(v2, infer, columns):
    clean = infer(v2).sample(0, 1, 3)
    edit_tables(v2, columns | {STATE: None, "action": None})
    batch = infer(v2).sample(0, 1, 3)
    for key in ("state", "state_mask", "action", "action_mask"):
        assert np.array_equal(batch[key], clean[key])


def test_no_action_at_all(v2, infer, caplog):
    edit_tables(v2, {"action": None})
    data = infer(v2)
    assert_episodes(data, numbers=False)
    batch = data.sample(0, 1, 0)
    assert not (batch["action"].any() or batch["action_mask"].any() or batch["has_real_action"].any())
    assert len(warnings_with(caplog, "No action column")) == 1


@pytest.mark.parametrize("odd", [None, ["text"] * 20, sliced("action", 0, 3), [None] * 20], ids=ODD_KINDS)
def test_one_odd_table_does_not_decide_what_the_dataset_holds(v2, infer, odd):
    edit_table(table_path(v2, 0), {"action": odd})
    data = infer(v2)
    assert data.sample(0, 1, 0)["action_mask"].sum() == 12 * 4
    with pytest.raises(CotrainError, match=r"episode_000000\.parquet.*'action'"):
        data.sample(0, 0, 0)


def test_a_column_that_starts_with_nulls(v3, load):
    edit_tables(v3, {"action": lambda table: [None] * 18 + table["action"].to_pylist()[18:]})
    data = load(v3)
    assert_episodes(data, [1, 2])
    with pytest.raises(CotrainError, match="NaN or infinity"):
        data.sample(0, 0, 0)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled(v2, infer, tmp_path):
    trap = pickle.dumps(Trap(tmp_path / "unpickled"))
    edit_tables(v2, {"observation.extras": [trap] * 20})
    (v2 / "meta/stats.pkl").write_bytes(trap)
    assert_episodes(infer(v2), numbers=False)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    "stored", [None, {"min": [0] * 4, "max": [1] * 4}, {"q01": [5] * 4, "q99": [6] * 4}], ids=["absent", "few", "wrong"]
)
def test_statistics_are_our_own(v2, infer, stored):
    if stored:
        (v2 / "meta/stats.json").write_text(json.dumps({STATE: stored, "action": stored}))
    edit_tables(v2, {"action": lambda table: [[row[0], 7.0] for row in table["action"].to_pylist()]})
    action = infer(v2).sample(0, 1, 2)["action"][0].numpy()
    low, high = np.quantile(np.tile(np.arange(20) + 0.5, 3), [0.01, 0.99])
    np.testing.assert_allclose(action[:, 0], 2 * (np.arange(2, 14) + 0.5 - low) / (high - low) - 1, atol=1e-6)
    assert np.isfinite(action).all()


def test_filtered_steps_start_no_window(v2, load):
    lines = [{"episode_index": 2, "step_indices": [0, 1, 2, 3]}, {"episode_index": 0, "step_indices": list(range(20))}]
    lines += [{"episode_index": 2, "step_indices": [5, 6, 7]}, {"episode_index": 40, "step_indices": [4]}]
    write_lines(v2 / "meta/step_filter.jsonl", lines)
    edit_info(v2, discarded_episode_indices=[1])
    batch = load(v2).sample_at(range(40))
    assert set(zip(batch["episode_index"].tolist(), batch["frame_index"][:, 0].tolist(), strict=True)) == {(2, 4)}
