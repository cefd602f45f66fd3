"""What models other than DreamZero take: views apart, text as it is, the rate, offsets and others' statistics."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from cotrain import CotrainError, CotrainStream, PolicyRunner, Processor
from cotrain.recipe.loading import CONFIGS, load_mixture
from cotrain.testing import write_dataset
from tests.open_batch.conftest import one_pass, windows_of
from tests.painted import FAST, RAW, paint, painted_dataset, painted_episode, read_paint

APART = {"tile": False, "height": 24, "width": 32}
TASK = "Pick up the Red cube"


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    episodes = [painted_episode(number, 30, cameras=3, task=TASK) for number in range(2)]
    return {"path": write_dataset(tmp_path_factory.mktemp("three"), episodes, encoding=FAST), "embodiment": RAW}


def observation(row):
    cameras = {f"observation.images.{name}": paint(row, 0, nth) for nth, name in enumerate(("front", "side", "wrist"))}
    return cameras | {"observation.state": painted_episode(0, 30).columns["observation.state"][row], "task": TASK}


@pytest.mark.parametrize("workers", [0, 1])
def test_views_apart_are_the_tiles_of_the_canvas(three, subtasks, stream_with, workers):
    keys = {"window": {"history": [-2], "goal": 3}, "batch_size": 6, "num_workers": workers}
    augmented = {"augment": True, "crop": 0.8}
    with stream_with(three, subtasks, video=APART | augmented, **keys) as stream:
        apart = next(stream)
    tiled = stream_with(three, subtasks, video=augmented, **keys).sample_at(range(6))
    assert "images" not in apart
    assert set(apart["dataset_index"].tolist()) == {0, 1}
    for key, canvases in (("view_images", "images"), ("history_images",) * 2, ("goal_image",) * 2):
        for view, (top, left) in enumerate([(0, 0), (24, 0), (0, 32)]):
            assert apart[key][:, view].equal(tiled[canvases][..., top : top + 24, left : left + 32, :])


def test_one_above_two(three, stream_with):
    entry = three | {"embodiment": RAW | {"layout": "one_above_two"}}
    frame = stream_with(entry, video={"height": 72, "width": 64}).sample(0, 1, 7)["images"][0, 0].numpy()
    views = [frame[:48:2, ::2], frame[48:, :32], frame[48:, 32:]]
    assert read_paint(np.array(views)).tolist() == [[7, 1, camera] for camera in range(3)]


def test_text_and_rate_with_no_tokenizer_in_training_and_serving(three, stream_with, tmp_path):
    entry = three | {"embodiment": RAW | {"prompt": "At {fps} fps: {instruction}"}}
    keys = {
        "tokenizer": None,
        "text": {"lowercase": False},
        "extras": ["fps"],
        "video": APART,
        "window": {"history": [-1]},
    }
    stream = stream_with(entry, **keys)
    batch = next(stream)
    assert (batch["prompt"], batch["instruction"]) == ([f"At 15 fps: {TASK}"], [TASK])
    assert (batch["fps"].tolist(), batch["fps"].dtype) == ([15], torch.float32)
    assert not [key for key in batch if key.startswith("text")]
    resumed = stream_with(entry, **keys)
    resumed.load_state_dict(json.loads(json.dumps(stream.state_dict())))
    assert next(resumed)["view_images"].equal(next(stream)["view_images"])

    stream.processor().save(tmp_path)
    seen = []
    runner = PolicyRunner(Processor.load(tmp_path), lambda inputs: seen.append(inputs) or batch["action"], 1)
    for row in range(2):
        runner.step(observation(row))
    assert [seen[1][key] for key in ("prompt", "instruction", "fps")] == [batch["prompt"], [TASK], 15]
    for key, row in (("view_images", 1), ("history_images", 0)):
        assert read_paint(seen[1][key][0, :, 0].numpy()).tolist() == [[row, 0, camera] for camera in range(3)]


def test_strings_come_beside_the_ids_and_are_trimmed_with_nothing(three, stream_with):
    batch = stream_with(three, text={"strings": True}, window={"short": "trim"}, video=APART).sample(0, 0, 27)
    assert (batch["instruction"], batch["text"].shape) == ([TASK.lower()], (1, 512))
    assert batch["view_images"].shape == (1, 3, 3, 24, 32, 3)


def test_a_start_on_every_row_that_has_an_action(three, stream_with):
    later = RAW | {"action": [RAW["state"][0] | {"ahead": 1}]}
    for robot, rows in ((RAW, 30), (later, 29)):
        samples = one_pass(stream_with(three | {"embodiment": robot}, window={"min_blocks": 0}))
        assert len(samples) == 2 * rows
        assert windows_of(samples) == {(episode, row) for episode in range(2) for row in range(rows)}
        assert all(sample["action_mask"][0].any() for sample in samples)


@pytest.mark.parametrize("start", [0, 2, 15, 28])
def test_offsets_repeat_the_ends_and_mask_them(three, tokenizer, start):
    offsets = {"frames": [-4, 0, 4], "states": [-1, 0], "actions": [-2, -1, 0, 1, 2], "skip_last": 1}
    stream = CotrainStream(
        {"datasets": [three]}, tokenizer=tokenizer, video=APART | {"crop": 1}, window={"offsets": offsets}
    )
    batch, columns = stream.sample(0, 1, start), painted_episode(1, 30).columns
    rows = {kind: start + np.array(offsets[kind]) for kind in ("frames", "states", "actions")}
    assert read_paint(batch["view_images"][0, 0].numpy())[:, 0].tolist() == rows["frames"].clip(0, 29).tolist()
    for kind, key, column in (("states", "state", "observation.state"), ("actions", "action", "action")):
        expected = columns[column][rows[kind].clip(0, 29)].astype(np.float32)
        assert batch[key][0, :, : expected.shape[1]].tolist() == expected.tolist()
    masks = batch["frame_mask"][0], batch["state_mask"][0, :, 0], batch["action_mask"][0, :, 0]
    assert [mask.tolist() for mask in masks] == [((one >= 0) & (one < 30)).tolist() for one in rows.values()]
    assert stream.mixture.datasets[0].training.count == 2 * 29


def their_files(folder):
    """Each gives the state and the action a mean of 2 and a deviation of 20."""
    width = painted_episode(0, 1).columns["action"].shape[1]
    numbers = {"mean": [2.0] * width, "std": [20.0] * width}
    padded = {key: [*values, 0, 0] for key, values in numbers.items()} | {"q01": None}
    halves = {
        name: {f"global_{key}": values[cut] for key, values in numbers.items()}
        for name, cut in (("arm", slice(1)), ("hand", slice(1, None)))
    }
    contents = {
        "stats.json": {
            "observation.state": numbers,
            "action": numbers,
            "observation.images.front": {"mean": [[[0.5]]]},
        },
        "norm_stats.json": {"norm_stats": {"state": padded, "actions": padded}},
        "dataset_stats.json": {"state": halves, "action": halves, "num_episodes": 2},
    }
    for name, content in contents.items():
        (folder / name).write_text(json.dumps(content))
    tensors = {
        f"{column}.{key}": np.float32(values)
        for column in ("observation.state", "action")
        for key, values in numbers.items()
    }
    save_file(tensors, folder / "normalizer.safetensors")
    return folder


@pytest.mark.parametrize("name", ["stats.json", "normalizer.safetensors", "norm_stats.json", "dataset_stats.json"])
def test_others_statistics_can_be_pinned(three, stream_with, tmp_path, name):
    pin, raw = {"file": their_files(tmp_path) / name}, stream_with(three).sample(0, 1, 3)
    batch = stream_with(three | {"embodiment": RAW | {"normalize": "z_score"}}, statistics=pin).sample(0, 1, 3)
    for key in ("state", "action"):
        torch.testing.assert_close(batch[key], (raw[key] - 2) / 20 * raw[f"{key}_mask"])


@pytest.mark.parametrize(
    ("name", "changes", "phrase"),
    [
        (
            "stats.json",
            {"steps": [{"step": "relative_action", "parts": ["action"], "reference": {"action": "state"}}]},
            "the steps change action",
        ),
        ("stats.json", {"action": [{"name": "a", "column": "timestamp"}]}, "no statistics of a column 'timestamp'"),
        (
            "dataset_stats.json",
            {"action": [{"name": "a", "column": "action", "slice": [0, 1]}]},
            "that of the embodiment 1",
        ),
    ],
)
def test_others_statistics_of_something_else_are_refused(three, stream_with, tmp_path, name, changes, phrase):
    with pytest.raises(CotrainError, match=phrase):
        stream_with(
            three | {"embodiment": RAW | {"normalize": "z_score"} | changes},
            statistics={"file": their_files(tmp_path) / name},
        )


def test_the_fastwam_recipe(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setenv("DATA", str(their_files(tmp_path)))
    painted_dataset(tmp_path / "robotwin", cameras=3)
    entry = {"embodiment": {"views": ["front", "side", "wrist"]}}
    stream = CotrainStream(
        load_mixture(CONFIGS / "mixtures/fastwam.yaml", {"datasets": {0: entry}, "tokenizer": tokenizer})
    )
    batch = stream.sample(0, 0, 39)
    assert [batch[key].shape for key in ("images", "action", "text")] == [(1, 9, 384, 320, 3), (1, 32, 14), (1, 128)]
    assert stream.mixture.datasets[0].training.count == 120
