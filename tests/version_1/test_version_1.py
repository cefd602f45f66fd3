"""Files stored by the first release. They are never regenerated: every later release must open them as they are."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from cotrain import CotrainDataModule, CotrainError, Processor
from cotrain.testing import write_dataset
from tests.painted import FAST, paint, painted_episode

HERE = Path(__file__).parent
OBSERVATION = {
    "observation.images.front": paint(13, 2, 0),
    "observation.images.side": paint(13, 2, 1),
    "observation.state": [13, 2, 0, 0],
    "task": "Pick up the cube",
}


def stored(name):
    return json.loads((HERE / name).read_text(encoding="utf-8"))


def exact_dataset(root):
    """With no sines, whose last bits differ between machines and would change the fingerprint."""
    episodes = [painted_episode(number, 40, cameras=2) for number in range(3)]
    for episode in episodes:
        for values in episode.columns.values():
            values[:, 2:] = values[:, :1] % [5, 8]
    return write_dataset(root, episodes, encoding=FAST)


@pytest.fixture
def painted(tmp_path, monkeypatch):
    monkeypatch.setenv("PAINTED", str(exact_dataset(tmp_path)))


@pytest.mark.parametrize("origin", ["folder", "checkpoint"])
def test_the_processor_serves(origin):
    checkpoint = {"CotrainDataModule": stored("state.json")}
    processor = Processor.load(HERE / "processor") if origin == "folder" else Processor.from_checkpoint(checkpoint)
    inputs = processor.encode(OBSERVATION)
    np.testing.assert_array_equal(inputs["images"][0, 0], np.hstack([paint(13, 2, 0), paint(13, 2, 1)]))
    np.testing.assert_allclose(inputs["state"][0, 0, :2], [2 * 13 / 39 - 1, 1], atol=1e-6)
    assert inputs["text"][0, :24].tolist() == stored("expected.json")["text"]
    # Within a block, the first action dimension lies 0.5 to 5.5 above the state.
    np.testing.assert_allclose(
        processor.decode([[-1, -1, 0, 0], [1, 1, 0, 0]], OBSERVATION)["counters"], [[13.5, 0], [18.5, 2]]
    )


def test_the_state_keeps_its_position_statistics_and_ids(painted, caplog):
    data, expected = CotrainDataModule.from_yaml(HERE / "mix.yaml"), stored("expected.json")["batch"]
    data.load_state_dict(stored("state.json"))
    assert next(iter(data.train_dataloader()))["position"].tolist() == expected["position"]
    assert caplog.text.count("goes on in a new order") == 1
    assert "turned as their rotation metadata says" in caplog.text
    for name, processor in stored("state.json")["processors"].items():
        now = data.state_dict()["processors"][name]
        assert now["statistics"] == processor["statistics"]
        assert now["robot"]["embodiment"]["id"] == processor["robot"]["embodiment"]["id"]
    with pytest.raises(CotrainError, match="seed: 42 -> 7"):
        CotrainDataModule.from_yaml(HERE / "mix.yaml", seed=7).load_state_dict(stored("state.json"))


def test_the_statistics_file_pins_the_same_numbers(painted):
    computed = CotrainDataModule.from_yaml(HERE / "mix.yaml")
    pinned = CotrainDataModule.from_yaml(HERE / "mix.yaml", statistics={"file": HERE / "statistics.json"})
    torch.testing.assert_close(pinned.sample(0, 2, 5), computed.sample(0, 2, 5))
    with pytest.raises(CotrainError, match="no episode 1"):  # which episodes.yaml excludes
        computed.sample(0, 1, 5)


def test_a_later_version_asks_for_an_upgrade():
    with pytest.raises(CotrainError, match=r"has version 99.*Upgrade cotrain"):
        Processor.from_checkpoint({"CotrainDataModule": stored("state.json") | {"version": 99}})
