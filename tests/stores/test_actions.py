"""Labels from a model that reads each frame's number."""

import pytest
import torch

from cotrain import CotrainError, CotrainStream
from cotrain.precompute import precompute_actions
from tests.formats.clip_files import clip_bytes, write_files
from tests.painted import read_paint

MODEL = f"{__name__}:counting"
seen, settings = [], {"gain": 1, "dies_after": None}


def counting(device):
    """Each step's action is the number of the frame after it, and the clip's, in hundredths."""

    def label(images):
        if len(seen) == settings["dies_after"]:
            raise KeyboardInterrupt
        seen.append(len(images))
        return torch.from_numpy(read_paint(images)[:, 1:, :2]).float() / 100 * settings["gain"]

    return label


@pytest.fixture
def recipe(tmp_path, small_recipe, monkeypatch):
    monkeypatch.setattr(f"{__name__}.seen", [])
    root = write_files(tmp_path / "clips", {f"{number}.mp4": clip_bytes(number, 21 + number) for number in range(3)})
    entry = {"path": root, "embodiment": "mecka_hands", "instance": "lapa", "annotations": [tmp_path / "labels"]}
    return small_recipe(entry, window={"frame_stride": 1, "rate": 5})


def assert_labelled(recipe, episodes):
    stream = CotrainStream(recipe)
    for episode in episodes:
        for start in (0, 1, 16):
            batch = stream.sample(0, episode, start)
            is_followed = batch["frame_mask"][0, 1:]
            assert torch.equal(batch["action_mask"][0, :, 0], is_followed)
            following = torch.from_numpy(read_paint(batch["images"][0])[1:, :2])
            assert torch.equal((batch["action"][0, :, :2] * 100).round()[is_followed], following[is_followed].float())


def test_every_row_gets_its_label_once_and_new_videos_are_noticed(recipe, tmp_path):
    assert precompute_actions(recipe, MODEL, tmp_path / "labels", dry_run=True).new_entries == 3
    assert not (tmp_path / "labels").exists()
    assert precompute_actions(recipe, MODEL, tmp_path / "labels", batch_size=4).new_entries == 3
    assert_labelled(recipe, range(3))

    write_files(tmp_path / "clips", {"1.mp4": clip_bytes(7, 22), "0a.mp4": clip_bytes(9, 30)})
    with pytest.raises(CotrainError, match="precompute actions"):
        CotrainStream(recipe)
    assert precompute_actions(recipe, output=tmp_path / "labels").new_entries == 2
    assert_labelled(recipe, range(4))
    with pytest.raises(CotrainError, match="than at 5"):
        CotrainStream(recipe, window={"rate": 10})


def test_it_goes_on_after_a_kill_and_refuses_another_model(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("cotrain.precompute.run._SHARD_BYTES", 1)
    monkeypatch.setitem(settings, "dies_after", 5)
    with pytest.raises(KeyboardInterrupt):
        precompute_actions(recipe, MODEL, tmp_path / "labels", batch_size=1)
    with pytest.raises(CotrainError, match="no such file"):
        CotrainStream(recipe)
    settings["dies_after"] = None
    assert precompute_actions(recipe, MODEL, tmp_path / "labels").new_entries == 2
    assert_labelled(recipe, range(3))
    monkeypatch.setitem(settings, "gain", 2)
    with pytest.raises(CotrainError, match="differs"):
        precompute_actions(recipe, MODEL, tmp_path / "labels")
