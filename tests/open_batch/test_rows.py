"""Curation by row."""

import json
from collections import Counter

import pytest

from cotrain import CotrainError, CotrainStream
from cotrain.testing import write_dataset
from tests.painted import FAST, painted_dataset, painted_episode


def starts(stream, count):
    batch = stream.sample_at(range(count))
    return Counter(zip(batch["episode_index"].tolist(), batch["frame_index"][:, 0].tolist(), strict=True))


def test_ranges_and_conditions_bar_starts(tmp_path, small_recipe):
    (ranges := tmp_path / "keep.json").write_text(json.dumps({"0": [[2, 5], [20, 22]], "2": [[0, 3]]}))
    entry = {
        "path": painted_dataset(tmp_path / "data"),
        "keep_ranges": ranges,
        "where_rows": {"frame_index": {"none_of": [1, 3]}},
    }
    stream = CotrainStream(small_recipe(entry))
    assert starts(stream, 6).keys() == {(0, 2), (0, 4), (0, 20), (0, 21), (2, 0), (2, 2)}
    assert "`keep_ranges` removes 76 of 84 windows" in repr(stream)
    assert "`where_rows.frame_index` removes 2 of 8 windows" in repr(stream)


def test_rows_are_chosen_by_their_text(tmp_path, small_recipe):
    episode = painted_episode(0, 60)
    episode.tasks[30:] = ["Wait here"] * 30
    entry = {"path": write_dataset(tmp_path, [episode], encoding=FAST), "where_rows": {"task_index": {"lacks": "wait"}}}
    assert max(starts(CotrainStream(small_recipe(entry)), 60)) < (0, 30)


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ({"keep_ranges": {7: [[0, 1]]}}, r"episode\(s\) 7"),
        ({"keep_ranges": {0: [[40, 50]]}}, "40 rows"),
        ({"keep_ranges": {"a--b/trajectory.h5": [[0, 1]]}}, "DROID"),
        ({"where_rows": {"frame": 1}}, "frame_index"),
        ({"where_rows": {"frame_index": 99}}, "where_rows.frame_index"),
        ({"balance": {"by": "lab"}}, "balance.by"),
    ],
)
def test_what_cannot_be_meant_is_refused(tmp_path, small_recipe, keys, phrase):
    with pytest.raises(CotrainError, match=phrase):
        CotrainStream(small_recipe({"path": painted_dataset(tmp_path)} | keys))


def test_droids_published_ranges_fit_a_copy_in_another_place(tmp_path, small_recipe):
    root = painted_dataset(tmp_path / "data")
    recordings = [f"AUTOLab/success/2023-07-07/Fri_Jul__7_09:4{number}:23_2023" for number in range(4)]
    listed = [json.loads(line) for line in (root / "meta/episodes.jsonl").read_text().splitlines()]
    lines = [row | {"file_path": f"/nfs/r2d2/{recordings[row['episode_index']]}/trajectory.h5"} for row in listed]
    (root / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, lines)))
    folders = [f"gs://xembodiment_data/r2d2/r2d2-data-full/{recording}" for recording in recordings]
    published = {
        f"{folder}/recordings/MP4--{folder}/trajectory.h5": [[at, at + 1]] for at, folder in enumerate(folders) if at
    }
    (ranges := tmp_path / "keep_ranges_1_0_1.json").write_text(json.dumps(published))
    assert starts(CotrainStream(small_recipe({"path": root, "keep_ranges": ranges})), 4).keys() == {(1, 1), (2, 2)}


@pytest.mark.parametrize(("power", "small_samples"), [(1, 20), (0.5, 40), (0, 80)])
def test_balance_repeats_small_tasks_and_keeps_the_datasets_share(tmp_path, small_recipe, power, small_samples):
    episodes = [
        painted_episode(0, 40),
        painted_episode(1, 40, task="Pick up the cube."),
        painted_episode(2, 20, task="wave"),
    ]
    write_dataset(tmp_path / "first", episodes, encoding=FAST)
    painted_dataset(tmp_path / "second", [50, 50])
    stream = CotrainStream(small_recipe({"path": tmp_path / "first", "balance": {"power": power}}))
    seen = starts(stream, 80 + small_samples)
    assert sum(count for (episode, _), count in seen.items() if episode == 2) == small_samples
    assert len(seen) == 28 + 28 + 8
    assert f"of 2 groups from 80% to {80 / (80 + small_samples):.0%}" in repr(stream)
    entry = {"path": tmp_path / "*", "balance": {"power": power}}
    assert repr(CotrainStream(small_recipe(entry))).count("50.0%") == 2
