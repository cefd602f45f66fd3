import json
import shutil

import pytest
import torch

from cotrain import CotrainDataModule, CotrainError, CotrainStream
from cotrain.testing import build_tokenizer, write_dataset
from tests.painted import FAST, RAW, painted_dataset, painted_episode

KNOWN = RAW | {"normalize": "min_max"}


@pytest.fixture(params=["last.ckpt", "processor"])
def earlier(request, tmp_path, small_recipe, tokenizer):
    """A run at 5 steps a second, and where it is saved. Its tokenizer's folder is gone."""
    own = shutil.copytree(tokenizer, tmp_path / "tokenizer")
    entry = {"path": painted_dataset(tmp_path / "large", (60, 60, 60)), "embodiment": KNOWN, "rate": 5}
    stream = CotrainStream(small_recipe(entry, text={"length": 40}, max_action_dim=8, tokenizer=own))
    torch.save({"CotrainDataModule": stream.state_dict()}, tmp_path / "last.ckpt")
    stream.processor().save(tmp_path / "processor")
    shutil.rmtree(own)
    return stream, tmp_path / request.param


@pytest.fixture
def small(tmp_path):
    return painted_dataset(tmp_path / "small", (45, 45))


def test_a_known_robots_samples_are_those_of_the_earlier_run(earlier, small):
    stream, path = earlier
    entries = [{"path": small, "embodiment": KNOWN}, {"path": small, "embodiment": KNOWN | {"name": "new"}}]
    data = CotrainDataModule(datasets=entries, fine_tune_from=path, num_workers=0)
    before, known, new = stream.sample(0, 1, 3), data.sample(0, 1, 3), data.sample(1, 1, 3)
    for key in ("state", "action", "text", "embodiment_id", "frame_index"):
        assert torch.equal(known[key], before[key])
    assert known["images"].shape == before["images"].shape
    assert new["embodiment_id"] != known["embodiment_id"]
    assert new["state"][0, 0, :2].tolist() == pytest.approx([2 * 3 / 44 - 1, 1])

    next(data.stream)
    resumed = CotrainStream({"datasets": entries}, fine_tune_from=path, state=json.loads(json.dumps(data.state_dict())))
    assert torch.equal(resumed.sample_at(1)["action"], next(data.stream)["action"])


@pytest.mark.parametrize(
    ("keys", "entry", "phrase"),
    [
        ({"video": {"height": 50}}, {}, "`video.height` is 50, and was 48"),
        ({"window": {"history": [-1]}}, {}, "window.history"),
        ({"statistics": {"file": "other.json", "allow_mismatch": True}}, {}, "statistics.file"),
        ({"tokenizer": "other"}, {}, "vocabulary"),
        ({}, {"rate": 15}, r"rate \(5\)"),
        ({}, {"embodiment_id": 3}, "another id"),
        ({}, {"embodiment": KNOWN | {"normalize": "q99"}}, "normalisation"),
        ({}, {"embodiment": KNOWN | {"layout": "side_by_side"}}, "layout"),
        (
            {},
            {"embodiment": KNOWN | {"steps": [{"step": "snap_gripper", "parts": ["action"], "only": "action"}]}},
            "steps",
        ),
    ],
)
def test_a_recipe_that_contradicts_it_is_refused(earlier, small, tmp_path, monkeypatch, keys, entry, phrase):
    monkeypatch.chdir(tmp_path)
    build_tokenizer(tmp_path / "other", ["other words"])
    numbers = dict.fromkeys(("min", "q01", "mean"), [-1] * 4) | dict.fromkeys(("max", "q99", "std"), [99] * 4)
    (tmp_path / "other.json").write_text(json.dumps({"observation.state": numbers, "action": numbers}))
    with pytest.raises(CotrainError, match=phrase):
        CotrainStream({"datasets": [{"path": small, "embodiment": KNOWN} | entry], **keys}, fine_tune_from=earlier[1])


def test_a_known_robots_data_that_its_statistics_miss_is_refused(earlier, tmp_path):
    episode = painted_episode(0, 45)
    episode.columns["action"] *= 57
    entry = {"path": write_dataset(tmp_path / "degrees", [episode], encoding=FAST), "embodiment": KNOWN}
    with pytest.raises(CotrainError, match="allow_mismatch"):
        CotrainStream({"datasets": [entry]}, fine_tune_from=earlier[1])
