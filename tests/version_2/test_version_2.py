"""A state of version 2, and a store of short episodes, from release 0.1.0. They are never regenerated."""

import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from cotrain import CotrainDataModule, CotrainError, CotrainStream, Processor
from cotrain.artifacts.state import SavedProcessor
from tests.stream.recording import digests
from tests.version_1.test_version_1 import exact_dataset

HERE = Path(__file__).parent


def stored(name):
    return json.loads((HERE / name).read_text(encoding="utf-8"))


def passes():
    """The second entry trained on the episode that the first holds out, so its passes are now a third shorter."""
    then = stored("expected.json")["passes"]
    return pytest.approx(then | {"inferred": then["inferred"] * 3 / 2}, abs=0.15)  # shares were exact only to a visit


@pytest.fixture
def painted(tmp_path, monkeypatch):
    monkeypatch.setenv("PAINTED", str(exact_dataset(tmp_path)))


def test_the_state_keeps_its_position_progress_statistics_and_ids(painted):
    stream, expected = CotrainStream(HERE / "mix.yaml", state=stored("state.json")), stored("expected.json")
    assert stream.passes == passes()
    now, then = (
        {name: SavedProcessor.model_validate(one) for name, one in state["processors"].items()}
        for state in (stream.state_dict(), stored("state.json"))
    )
    assert {name: one.model_dump() for name, one in now.items()} == {
        name: one.model_dump() for name, one in then.items()
    }
    for name, window in expected["windows"].items():
        batch = stream.sample(name, 2, 5)
        assert batch["embodiment_id"].item() == window["embodiment_id"]
        for key in ("state", "action"):
            np.testing.assert_allclose(batch[key][0, :, :4], window[key], atol=1e-6)
    assert next(stream)["position"].tolist() == list(range(606, 612))


def test_it_gives_one_notice_and_its_later_checkpoints_none(painted, caplog):
    stream = CotrainStream(HERE / "mix.yaml", state=stored("state.json"))
    stream.load_state_dict(stored("state.json"))
    next(stream)
    later = CotrainStream(HERE / "mix.yaml", state=json.loads(json.dumps(stream.state_dict())))
    assert digests(next(later)) == digests(next(stream))
    assert caplog.text.count("goes on in a new order") == 1
    assert caplog.text.count("now held out of inferred") == 1
    with pytest.raises(CotrainError, match="choice of episodes"):
        CotrainStream(HERE / "mix.yaml", datasets={0: {"validation_episodes": [2]}}, state=stored("state.json"))


def test_other_weights_are_noticed_and_keep_the_progress(painted):
    keys = {"datasets": {0: {"weight": 20}}, "state": stored("state.json")}
    with pytest.raises(CotrainError, match="share by position"):
        CotrainStream(HERE / "mix.yaml", **keys)
    stream = CotrainStream(HERE / "mix.yaml", allow_changed_resume=True, **keys)
    assert stream.passes == passes()


def test_its_recipe_keys_load_from_a_file_and_as_arguments(painted, caplog):
    assert CotrainDataModule(HERE / "mix.yaml").recipe.frame_cache_mb == 64
    assert "`sampling` has no effect" in caplog.text and "now called `frame_cache_mb`" in caplog.text
    data = CotrainDataModule(HERE / "mix.yaml", visit_memory_mb=8, sampling={"order": "visits"})
    assert data.recipe == CotrainDataModule(HERE / "mix.yaml", frame_cache_mb=8).recipe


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
