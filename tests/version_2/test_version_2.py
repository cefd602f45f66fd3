"""A state of version 2, and a store of short episodes, from release 0.1.0. They are never regenerated."""

import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from cotrain import CotrainStream, Processor
from tests.version_1.test_version_1 import exact_dataset

HERE = Path(__file__).parent


def stored(name):
    return json.loads((HERE / name).read_text(encoding="utf-8"))


@pytest.fixture
def painted(tmp_path, monkeypatch):
    monkeypatch.setenv("PAINTED", str(exact_dataset(tmp_path)))


def test_the_state_keeps_its_position_progress_statistics_and_ids(painted):
    stream, expected = CotrainStream(HERE / "mix.yaml", state=stored("state.json")), stored("expected.json")
    assert stream.passes == pytest.approx(expected["passes"], abs=0.15)  # its shares were exact only to a visit
    assert stream.state_dict()["processors"] == stored("state.json")["processors"]
    for name, window in expected["windows"].items():
        batch = stream.sample(name, 2, 5)
        assert batch["embodiment_id"].item() == window["embodiment_id"]
        for key in ("state", "action"):
            np.testing.assert_allclose(batch[key][0, :, :4], window[key], atol=1e-6)
    assert next(stream)["position"].tolist() == list(range(606, 612))


def test_its_processors_serve():
    processor = Processor.from_checkpoint({"data": stored("state.json")}, "painted")
    decoded = processor.decode([[-1, -1, 0, 0], [1, 1, 0, 0]], {"observation.state": [13, 2, 0, 0]})
    np.testing.assert_allclose(decoded["counters"], [[13.5, 0], [18.5, 2]])


def test_the_store_of_short_episodes_trains_resumes_and_validates_as_it_is():
    stream = CotrainStream(HERE / "stored.yaml", state=stored("stored_state.json"))
    batches = list(islice(stream, 3))
    assert batches[0]["position"].tolist() == [20, 21, 22, 23]
    windows = {
        (int(episode), int(rows[0]))
        for batch in batches
        for episode, rows in zip(batch["episode_index"], batch["frame_index"], strict=True)
    }
    assert windows == set(map(tuple, stored("expected.json")["stored windows"]))
    for batch in [*batches, *stream.validation_loaders()[0]]:
        assert batch["latents.paint"][..., 0].tolist() == batch["frame_index"].tolist()
