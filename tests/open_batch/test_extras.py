"""Columns that pass through, and validation of large mixtures."""

import shutil

import numpy as np
import pytest
import torch

from cotrain import CotrainError
from tests.open_batch.conftest import one_pass
from tests.painted import RAW, painted_dataset

RELATIVE = RAW | {"steps": [{"step": "relative_action", "parts": ["action"], "reference": {"action": "state"}}]}


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return {"path": painted_dataset(tmp_path_factory.mktemp("bare"), [15], fps=30), "embodiment": RAW}


@pytest.mark.parametrize("rate", [30, 15])
def test_extras_follow_the_window_and_are_masked_where_padded_or_absent(subtasks, bare, stream_with, rate):
    keys = {"extras": ["reward", "contacts", "frame_index"], "statistics": {"share": "dataset"}}
    samples = one_pass(stream_with(subtasks, bare, window={"rate": rate}, **keys))
    assert {int(sample["dataset_index"]) for sample in samples} == {0, 1}
    for sample in samples:
        rows = sample["frame_index"][0] + np.arange(12) * (30 // rate)
        real = sample["action_mask"][:, 0]
        known = real & (sample["dataset_index"] == 0)
        assert sample["extras_mask.reward"].tolist() == sample["extras_mask.contacts"].tolist() == known.tolist()
        assert sample["extras.reward"].tolist() == (rows * known / 4)[:, None].tolist()
        assert sample["extras.contacts"].tolist() == np.outer(rows * known, [1, 2, 3]).tolist()
        assert sample["extras.frame_index"].tolist() == (rows * real).tolist()  # a scalar has no further axis
        assert (sample["extras.reward"].dtype, sample["extras.contacts"].dtype) == (np.float32, np.int64)


def test_extras_are_trimmed_with_the_window(subtasks, stream_with):
    batch = stream_with(subtasks, extras=["contacts", "raw_state"], window={"short": "trim"}).sample(0, 1, 6)
    assert [batch[key].shape[1] for key in ("action", "extras.contacts", "extras_mask.contacts", "raw_state")] == [
        6,
        6,
        6,
        1,
    ]


def test_a_wrong_extra_is_refused_and_a_dataset_may_name_its_column(subtasks, bare, stream_with):
    with pytest.raises(CotrainError, match=r"no dataset has .* 'contact'.*Did you mean 'contacts'"):
        stream_with(subtasks, extras=["contact"])
    with pytest.raises(CotrainError, match=r"'contacts' is 3 wide in subtasks, and 4 in"):
        stream_with(subtasks, bare | {"extra_columns": {"contacts": "action"}}, extras=["contacts"])
    batch = stream_with(subtasks | {"extra_columns": {"touch": "contacts"}}, extras=["touch"]).sample(0, 0, 2)
    assert batch["extras.touch"][0, 0].tolist() == [2, 4, 6]


def test_raw_state_turns_a_validation_batch_into_robot_units(subtasks, stream_with):
    entry = subtasks | {"embodiment": RELATIVE | {"normalize": "mean_std"}, "validation_episodes": [0]}
    stream = stream_with(entry, extras=["raw_state"], batch_size=4)
    batch = next(iter(*stream.validation_loaders()))
    rows = batch["frame_index"][:, :1] + torch.arange(12)
    assert batch["raw_state"][:, :, 0].equal(rows[:, ::6].float())
    np.testing.assert_allclose(
        stream.processor().decode(batch["action"], batch)["action"][..., 0], rows + 0.5, atol=1e-4
    )


def test_a_filler_has_every_key(subtasks, stream_with):
    from cotrain.loader.distributed import DistributedConfig, Ranks

    window = {"history": [-1], "goal": "last"}
    stream = stream_with(subtasks | {"validation_episodes": [1]}, extras=["raw_state", "reward"], window=window)
    real, filler = (next(iter(*stream.validation_loaders(DistributedConfig(Ranks(rank, 2))))) for rank in range(2))
    assert {key: (one.shape, one.dtype) for key, one in filler.items()} == {
        key: (one.shape, one.dtype) for key, one in real.items()
    }
    assert not any(filler[key].any() for key in ("history_mask", "extras_mask.reward", "goal_image"))


def test_a_fraction_holds_something_out_of_200_small_datasets_in_one_loader(tmp_path, stream_with, caplog):
    root = painted_dataset(tmp_path / "one", [13] * 5, version="v3.0")
    (tmp_path / "labs").mkdir()
    for number in range(200):
        shutil.copytree(root, tmp_path / f"labs/lab{number}")
    entries = [{"path": tmp_path / "labs/*", "embodiment": RAW}, {"path": root, "validation_episodes": [0]}]
    stream = stream_with(*entries, validation={"fraction": 0.03, "spread": True, "loaders": "entry"}, batch_size=8)
    labs, one = stream.validation_loaders()
    assert (labs.name, one.name) == ("labs", "one")
    held = {
        pair
        for batch in labs
        for pair in zip(batch["dataset_index"].tolist(), batch["episode_index"].tolist(), strict=True)
    }
    assert 20 <= len(held) <= 40
    assert {episode for _, episode in held} == set(range(5))
    assert not any(episode in stream.mixture.datasets[dataset].training.episodes for dataset, episode in held)
    assert "holds out none" not in caplog.text
