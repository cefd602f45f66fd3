"""The instruction is the rows' own, wherever the dataset keeps it."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cotrain import CotrainError
from cotrain.formats.episode_index import span_starts
from cotrain.text.instructions import is_label
from tests.reading.editing import V3_EPISODES, edit_table, edit_tables, read_lines, table_path, write_lines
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


def test_a_wording_that_changes_on_every_row_keeps_whole_windows(v2, load):
    write_tasks(v2)
    edit_tables(v2, {"task_index": ([3, 7, 0] * 7)[:20]})
    data = load(v2)
    assert data.sample_at(range(8))["action_mask"][..., 0].all()
    for start, task in enumerate([3, 7, 0, 3]):
        assert TASKS[task] in prompt_of(data, 1, start)


@pytest.mark.parametrize(
    ("rows", "starts"),
    [
        ("abc" * 20, [0]),
        ("aaaaabbbbbccccc" * 4, [0]),
        ("abcdefghijklmnopqrstuvwxyz", [0]),
        ("abc" * 10 + "xy" * 15, [0, 30]),
        ("ab" * 10 + "x" * 20 + "ab" * 10, [0, 20, 40]),
        ("a" * 20 + "b" * 20 + "a" * 20, [0, 20, 40]),
        ("a" * 20 + "-" + "b" * 20 + "--" + "c" * 5, [0, 20, 21, 41, 43]),
        ("aaaaabbbbbcccccdddddeeeee", [0, 5, 10, 15, 20]),
    ],
)
def test_spans_follow_instructions_and_not_their_wordings(rows, starts):
    assert span_starts(np.array(list(rows), object)).tolist() == starts


@pytest.mark.parametrize("column", ["coarse_task_index", "task_index_2", "quality_index", "language_instruction"])
def test_a_further_column_of_task_numbers_is_used_when_named(v2, load, column):
    write_tasks(v2)
    edit_tables(v2, {column: by_episode(3, 7, 3)})
    assert_instructions(load(v2, instructions=[column]), TASKS[3], TASKS[7], TASKS[3])
    data = load(v2)
    assert data.sample_at(range(16))["text"].unique(dim=0).tolist() == data.sample(0, 0, 0)["text"].tolist()
    assert_instructions(data, TASKS[0], TASKS[0])


@pytest.mark.parametrize(
    ("column", "file", "kind"),
    [("task_index_high_level", "tasks_high_level", "task"), ("skill_index", "skills", "skill")],
)
def test_a_column_with_a_list_of_its_own(v3, load, column, file, kind):
    edit_tables(v3, {column: by_episode(0, 0, 0)})
    for text in (TASKS[3], TASKS[7]):
        pq.write_table(pa.table({f"{kind}_index": [0], kind: [text]}), v3 / f"meta/{file}.parquet")
        assert_instructions(load(v3, instructions=[column]), text)


def records(*ranges):
    return [{"start_frame": start, "end_frame": end, "action_text": text} for start, end, text in ranges]


@pytest.mark.parametrize("version", ["v2", "v3"])
@pytest.mark.parametrize(
    ("source", "fields"),
    [
        ("action_config", {"action_config": records((0, 8, "reach out"), (8, 20, "lift it"))}),
        ("steps", {"steps": records(("0", "8", "reach out"), ("8", "20", "lift it"))}),
        ("labels.steps", {"labels": {"steps": records((8, 19, "lift it"), (0, 7, "reach out"))}}),
        (
            "subtask_names",
            {"subtask_names": ["reach out", "lift it"], "subtask_start_frames": [0, 8], "subtask_end_frames": [7, 19]},
        ),
    ],
)
def test_subtasks_as_frame_ranges_in_the_episode_list(request, load, version, source, fields):
    root = request.getfixturevalue(version)
    if version == "v3":
        edit_table(root / V3_EPISODES, {name: [None, value, value] for name, value in fields.items()})
    else:
        first, *rest = read_lines(root / "meta/episodes.jsonl")
        write_lines(root / "meta/episodes.jsonl", [first, *(line | fields for line in rest)])
    assert "pick up the cube" in prompt_of(load(root), 1)
    data = load(root, instructions=[source])
    for start, text in {0: "reach out", 7: "reach out", 8: "lift it", 19: "lift it"}.items():
        assert text in prompt_of(data, 1, start)


def test_a_range_with_no_end_is_a_fault_of_its_episode(v2, load):
    lines = [{"episode_index": at, "steps": records((0, end, "lift it"))} for at, end in enumerate([20, None, 20])]
    write_lines(v2 / "meta/episodes.jsonl", lines)
    data = load(v2, instructions=["steps"])
    assert "lift it" in prompt_of(data, 2)
    with pytest.raises(CotrainError, match="'steps' of episode 1 is not frame ranges"):
        data.sample(0, 1, 0)


def test_labels_are_told_by_whole_words():
    labels = ["human.validity", "is_invalid", "taskSuccess", "failure_description", "instruction_quality", "rating_2"]
    others = ["operating_instruction", "narrating.task", "high_quality_description", "quality_check.task", "equality"]
    assert [name for name in labels + others if is_label(f"annotation.{name}")] == labels


def test_an_instruction_whose_name_contains_a_labels(v2, load):
    edit_tables(v2, {"annotation.operating.task_description": [TASKS[3]] * 20, "annotation.rating": ["good"] * 20})
    assert_instructions(load(v2), TASKS[3])
