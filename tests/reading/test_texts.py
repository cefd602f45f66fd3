"""The instruction is the rows' own, wherever the dataset keeps it."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cotrain import CotrainError
from tests.reading.editing import V3_EPISODES, edit_table, edit_tables, table_path, write_lines
from tests.reading.expecting import painted_in, prompt_of, warnings_with

TASKS = {7: "wipe the table", 0: "stack the cups", 3: "open the drawer", 1: "valid"}


def by_episode(*values):
    return lambda table: [values[episode] for episode in table["episode_index"].to_pylist()]


def by_row(early, late):
    return lambda table: [early if row < 8 else late for row in table["frame_index"].to_pylist()]


def write_tasks(root):
    write_lines(root / "meta/tasks.jsonl", [{"task_index": index, "task": text} for index, text in TASKS.items()])


def assert_instructions(data, *expected):
    for episode, text in enumerate(expected):
        assert text in prompt_of(data, episode)


def test_tasks_out_of_order_and_an_episode_list_that_disagrees(v2, load):
    write_tasks(v2)
    edit_tables(v2, {"task_index": by_episode(3, 7, 0)})
    assert_instructions(load(v2), TASKS[3], TASKS[7], TASKS[0])


@pytest.mark.parametrize("column", ["task", "__index_level_0__"])
def test_the_text_column_of_a_task_table(v3, load, column):
    table = pa.table({"task_index": list(TASKS), "author": ["someone"] * 4, column: list(TASKS.values())})
    table = table.replace_schema_metadata({"pandas": json.dumps({"index_columns": [column]})})
    pq.write_table(table, v3 / "meta/tasks.parquet")
    edit_tables(v3, {"task_index": by_episode(3, 7, 0)})
    assert_instructions(load(v3), TASKS[3], TASKS[7], TASKS[0])


@pytest.mark.parametrize(
    "values", [(3, 7, 0), ([3], [7], [0]), (TASKS[3], TASKS[7], TASKS[0]), ([TASKS[3]], [TASKS[7]], [TASKS[0]])]
)
def test_annotation_columns_beside_a_label(v2, load, values):
    write_tasks(v2)
    label, column = "annotation.human.validity", "annotation.human.action.task_description"
    edit_tables(v2, {label: [1] * 20, column: by_episode(*values)})
    assert_instructions(load(v2), TASKS[3], TASKS[7], TASKS[0])


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_without_a_column_the_episode_list_gives_the_task(request, load, version):
    root, texts = request.getfixturevalue(version), [[TASKS[3]], [TASKS[7]], [TASKS[0]]]
    edit_tables(root, {"task_index": None})
    if version == "v3":
        edit_table(root / V3_EPISODES, {"tasks": texts})
    else:
        write_lines(root / "meta/episodes.jsonl", [{"episode_index": at, "tasks": texts[at]} for at in range(3)])
    assert_instructions(load(root), TASKS[3], TASKS[7], TASKS[0])


def test_an_edited_episode_list_is_noticed(v3, load):
    edit_tables(v3, {"task_index": None})
    assert_instructions(load(v3), "pick up the cube")
    edit_table(v3 / V3_EPISODES, {"tasks": [[TASKS[3]]] * 3})
    assert_instructions(load(v3), TASKS[3])


def test_a_dataset_with_no_text_says_so(v3, load, caplog):
    edit_tables(v3, {"task_index": None})
    edit_table(v3 / V3_EPISODES, {"tasks": None})
    load(v3)
    assert len(warnings_with(caplog, "No instructions were found")) == 1


def test_a_window_stays_under_one_instruction(v2, load):
    write_tasks(v2)
    edit_tables(v2, {"task_index": by_row(3, 7)})
    data = load(v2)
    assert TASKS[3] in prompt_of(data, start=7)
    assert TASKS[7] in prompt_of(data, start=8)
    assert painted_in(data.sample(0, 0, 1))[0, :, 0].tolist() == [1, 4, 7, 10, 13]
    assert painted_in(data.sample(0, 0, 2))[0, :, 0].tolist() == [2, 5, 7, 7, 7]


@pytest.mark.parametrize("column", ["subtask_index", "language_persistent"])
def test_subtasks(v3, load, column):
    pq.write_table(
        pa.table({"subtask_index": [1, 0], "subtask": ["lift it", "reach out"]}), v3 / "meta/subtasks.parquet"
    )
    entries = [
        {"style": "subtask", "content": "lift it", "timestamp": 8 / 15},
        {"style": "plan", "content": "think hard", "timestamp": 0.1},
        {"style": "subtask", "content": "reach out", "timestamp": 0.0},
    ]
    edit_tables(v3, {column: by_row(0, 1) if column == "subtask_index" else [entries] * 60})
    assert "pick up the cube" in prompt_of(load(v3))
    data = load(v3, instructions=[column])
    assert "reach out" in prompt_of(data, 1, 7)
    assert "lift it" in prompt_of(data, 1, 8)


def test_detailed_instructions(v2, load):
    name = "detailed_global_instruction_concise"
    write_lines(v2 / "meta/episodes_detail_global_instruction.jsonl", [{"episode_index": 1, name: "fold it twice"}])
    assert "fold it twice" in prompt_of(load(v2, instructions=[name]), 1)


def test_a_task_that_is_not_listed_is_a_fault(v2, load):
    edit_table(table_path(v2, 1), {"task_index": [9] * 20})
    with pytest.raises(CotrainError, match="task_index is 9, which the dataset's list of tasks lacks"):
        load(v2).sample(0, 1, 0)
