import json
from pathlib import Path

import numpy as np
import pytest
import torch

from cotrain import Processor
from cotrain.arrays import flattened
from tests.painted import RAW, paint, painted_dataset

SCALED = RAW | {"normalize": "q99"}


def test_the_export_matches_dreamzeros_own_metadata(cotrain, shared, tokenizer):
    run = cotrain("export", shared / "datasets/droid_mini", "-e", "oxe_droid", "--tokenizer", tokenizer, "-o", "out")
    assert (run.code, run.err) == (0, "")
    ours, theirs = (
        flattened(json.loads(Path(path, "metadata.json").read_text()))
        for path in ("out", shared / "reference/droid_mini")
    )
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        if ".statistics." in key:
            np.testing.assert_allclose(ours[key], expected, rtol=0, atol=1e-5, err_msg=key)
        else:
            assert ours[key] == expected, key


def test_an_exported_processor_encodes_as_training_did(cotrain, tmp_path, recipe_file, small_data):
    entry = {"path": painted_dataset(tmp_path / "data"), "embodiment": SCALED}
    cotrain("export", recipe_file(entry), "-o", "out")
    observation = {"observation.images.front": paint(7, 1, 0), "observation.state": [7, 1, np.sin(1.4), np.cos(1.4)]}
    inputs = Processor.load("out/data").encode(observation)
    torch.testing.assert_close(inputs["state"][:, 0], small_data(entry).sample(0, 1, 7)["state"][:, 0])


def test_statistics_kept_per_dataset_get_a_file_each(cotrain, tmp_path, recipe_file):
    entries = [{"path": painted_dataset(tmp_path / f"d{rows}", [rows]), "embodiment": SCALED} for rows in (20, 30)]
    run = cotrain("export", recipe_file(*entries, statistics={"share": "dataset"}), "-o", "out")
    assert "several sets of statistics" in run.err
    for rows in (20, 30):
        stored = json.loads(Path(f"out/d{rows}/metadata.json").read_text())
        assert stored["painted"]["statistics"]["state"]["state"]["max"][0] == rows - 1
    assert not Path("out/metadata.json").exists()

    cotrain("export", recipe_file(*entries), "-o", "out")  # now shared, and nothing of the first export may remain
    assert len({path.read_text() for path in Path("out").rglob("metadata.json")}) == 1


def test_the_export_says_which_parts_are_not_absolute(cotrain, tmp_path, recipe_file):
    embodiment = SCALED | {"action": [{"name": "action", "column": "action", "absolute": False}]}
    cotrain("export", recipe_file({"path": painted_dataset(tmp_path / "data"), "embodiment": embodiment}), "-o", "out")
    modalities = json.loads(Path("out/metadata.json").read_text())["painted"]["modalities"]
    assert (modalities["state"]["state"]["absolute"], modalities["action"]["action"]["absolute"]) == (True, False)


def test_the_export_replaces_neither_pinned_statistics_nor_another_robots(cotrain, tmp_path, recipe_file):
    path = recipe_file({"path": painted_dataset(tmp_path / "data"), "embodiment": SCALED})
    cotrain("export", path, "-o", "out")
    assert "the recipe reads this file" in cotrain("export", path, "statistics.file=out/metadata.json", "-o", "out").err
    Path("out/metadata.json").write_text(other := '{"other_robot": {}}')
    assert "holds other_robot" in cotrain("export", path, "-o", "out").err
    assert Path("out/metadata.json").read_text() == other


def test_a_step_that_dreamzeros_server_lacks_is_named(cotrain, tmp_path, recipe_file):
    embodiment = SCALED | {"steps": [{"step": "snap_gripper", "parts": ["action"], "dims": [3], "only": "action"}]}
    run = cotrain("export", recipe_file({"path": painted_dataset(tmp_path / "data"), "embodiment": embodiment}))
    assert "cannot undo snap_gripper" in run.err


@pytest.mark.parametrize(
    ("embodiment", "settings", "message"),
    [
        ({"prompt": "Do this: {instruction}"}, {}, "another prompt"),
        ({}, {"text": {"negative_prompt": "blurry"}}, "another negative prompt"),
        ({"layout": "grid"}, {}, "another layout"),
        ({}, {"video": {"crop": 1}}, "another layout (each view cropped to 0.95)"),
        ({"steps": []}, {}, "another action space (in its shipped conf.yaml, the relative parts are joint_position)"),
        ({"normalize": "min_max"}, {}, "every part is normalised by q99"),
        ({"name": "my_arm"}, {}, "has no prompt, layout or action space for the embodiment 'my_arm'"),
    ],
)
def test_what_dreamzeros_server_would_do_otherwise_is_named(cotrain, shared, tokenizer, embodiment, settings, message):
    entry = {
        "path": str(shared / "datasets/droid_mini"),
        "embodiment": {"extends": "oxe_droid", "name": "oxe_droid", **embodiment},
    }
    Path("mix.yaml").write_text(
        json.dumps({"datasets": [entry | {"episodes": [0]}], "tokenizer": tokenizer, **settings})
    )
    run = cotrain("export", "mix.yaml")
    assert run.code == 0, run.err
    assert message in run.err


def test_stats_needs_neither_video_nor_tokenizer(cotrain, tmp_path):
    root = painted_dataset(tmp_path / "data", lengths=[101])
    for video in root.rglob("*.mp4"):
        video.write_bytes(b"no video")
    run = cotrain("stats", root, "tokenizer=./missing", "window.blocks=1")
    assert (run.code, run.err) == (0, "")
    row = next(line for line in run.out.splitlines() if line.startswith("state state[0]"))
    assert row.split()[2:] == ["50", "29.15", "0", "1", "50", "99", "100"]
