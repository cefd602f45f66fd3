"""Which rows the stream's windows show: short episodes, and a target rate."""

import numpy as np
import pytest

from cotrain import CotrainError
from tests.painted import RAW, painted_dataset, read_paint
from tests.stream.recording import batches_of


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return {"path": painted_dataset(tmp_path_factory.mktemp("short"), lengths=(5, 13)), "embodiment": RAW}


@pytest.fixture(scope="module")
def fast(tmp_path_factory):
    return {"path": painted_dataset(tmp_path_factory.mktemp("fast"), lengths=(90,), fps=50), "embodiment": RAW}


def first_of_each_episode(data):
    return {int(batch["episode_index"]): batch for batch in batches_of(data, 36) if not batch["frame_index"][0, 0]}


def test_pad_repeats_the_last_frame_and_masks_it(short, small_data):
    batches = first_of_each_episode(small_data(short))
    padded = {key: value[0] for key, value in batches[0].items()}
    assert read_paint(padded["images"])[:, 0].tolist() == padded["frame_index"].tolist() == [0, 3, 4, 4, 4]
    assert padded["frame_mask"].tolist() == [True, True, False, False, False]
    assert padded["state_mask"][:, 0].tolist() == [True, False]
    assert padded["action_mask"][:, 0].tolist() == [True] * 5 + [False] * 7
    assert batches[1]["frame_mask"].all()


def test_trim_cuts_the_blocks_that_are_padding_in_the_whole_batch(short, small_data):
    def lengths(batch):
        return [batch[key].shape[1] for key in ("images", "frame_index", "state", "action")]

    settings = {"window": {"short": "trim"}}
    batches = first_of_each_episode(small_data(short, **settings))
    assert (lengths(batches[0]), lengths(batches[1])) == ([3, 3, 1, 6], [5, 5, 2, 12])
    assert read_paint(batches[0]["images"])[0, :, 0].tolist() == [0, 3, 4]
    (both,) = batches_of(small_data(short, batch_size=30, **settings), 1)
    assert lengths(both) == [5, 5, 2, 12]


def test_drop_leaves_short_episodes_out_and_counts_them(short, small_data, caplog):
    assert first_of_each_episode(small_data(short, window={"short": "drop"})).keys() == {1}
    assert "1 episode(s) or instruction span(s) are too short for a window and are left out" in caplog.text
    with pytest.raises(CotrainError, match=r"needs 19 rows.*longest episode has 13.*window\.short"):
        small_data(short, window={"short": "drop", "blocks": 3})


@pytest.mark.parametrize("rate", [15, 25, 50, 100])
def test_at_a_target_rate_each_step_takes_the_nearest_row(fast, small_data, rate):
    for batch in batches_of(small_data(fast, window={"rate": rate}), 40):
        rows = int(batch["frame_index"][0, 0]) + np.floor(np.arange(13) * 50 / rate + 0.5)
        assert read_paint(batch["images"])[0, :, 0].tolist() == batch["frame_index"][0].tolist() == rows[::3].tolist()
        assert batch["action"][0, :, 0].tolist() == (rows[:-1] + 0.5).tolist()
        assert batch["state"][0, :, 0].tolist() == rows[:-1:6].tolist()
        assert batch["frame_mask"].all()


def test_deltas_are_not_resampled_silently(fast, small_data):
    deltas = fast | {"embodiment": RAW | {"action": [{"name": "move", "column": "action", "absolute": False}]}}
    with pytest.raises(CotrainError, match=r"move hold deltas.*`rate: native`.*`resample_deltas: true`"):
        small_data(deltas, window={"rate": 25})
    for fix, frames in (({"rate": "native"}, [0, 3, 6, 9, 12]), ({"resample_deltas": True}, [0, 6, 12, 18, 24])):
        assert small_data(deltas | fix, window={"rate": 25}).sample()["frame_index"].tolist() == [frames]
