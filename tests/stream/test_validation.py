"""Held-out episodes, in one process."""

import numpy as np
import pytest

from cotrain import CotrainError, StepCheckpoint
from cotrain.example.model import WorldActionModel
from tests.painted import RAW, painted_dataset
from tests.stream.damage import cut, video_of
from tests.stream.recording import Recorder, TrainingRecorder, batches_of, digests, trainer_with

HELD_OUT = [[0, 0, 1, 0], [0, 0, 1, 12], [1, 1, 1, 0]]  # loader, dataset, episode, start


def windows_of(loader):
    return [
        window
        for batch in loader
        for window in zip(batch["episode_index"].tolist(), batch["frame_index"][:, 0].tolist(), strict=True)
    ]


def test_each_dataset_has_a_loader_of_fixed_unaugmented_windows(mixed):
    data = mixed(batch_size=1, language_dropout_prob=1)
    loaders = data.val_dataloader()
    assert [loader.name for loader in loaders] == data.validation_names == ["arm", "hand"]
    assert [windows_of(loader) for loader in loaders] == [[(1, 0), (1, 12)], [(1, 0)]]
    for loader, reseeded in zip(loaders, mixed(batch_size=1, seed=1).val_dataloader(), strict=True):
        assert list(map(digests, loader)) == list(map(digests, loader)) == list(map(digests, reseeded))
        for batch in loader:
            alone = data.sample(loader.name, 1, int(batch["frame_index"][0, 0]))
            assert digests(alone | {"position": batch["position"]}) == digests(batch)


def test_max_windows_thins_evenly(roots, small_data):
    entry = {"path": roots[0], "validation_episodes": ["0:3"]}
    every = windows_of(*small_data(entry).val_dataloader())
    assert every == [(0, 0), (0, 12), (0, 24), (1, 0), (1, 12), (2, 0), (2, 12), (2, 24), (2, 36)]
    assert windows_of(*small_data(entry, validation={"max_windows": 3}).val_dataloader()) == every[1::3]


def test_a_set_smaller_than_the_world_is_filled_with_masked_samples(mixed):
    data = mixed()
    ranks = [list(data.val_dataloader(rank=rank, world_size=4)[0]) for rank in range(4)]
    assert [len(batches) for batches in ranks] == [1] * 4
    assert sorted(window for batches in ranks for window in windows_of(batches)) == [(-1, -1)] * 2 + [(1, 0), (1, 12)]
    real, filler = ranks[0][0], ranks[1][0]
    assert filler["position"].tolist() == [-1]
    assert {key: (value.shape, value.dtype) for key, value in filler.items()} == {
        key: (value.shape, value.dtype) for key, value in real.items()
    }
    for key in ("images", "frame_mask", "view_mask", "state_mask", "action_mask", "has_real_action"):
        assert not filler[key].any()


def test_a_bad_held_out_window_becomes_a_filler(tmp_path, small_data, caplog):
    root = painted_dataset(tmp_path, lengths=(20, 20, 20))
    cut(video_of(root, 1))
    (loader,) = small_data({"path": root, "validation_episodes": [1, 2]}).val_dataloader()
    assert windows_of(loader) == [(-1, -1), (2, 0)]
    assert "episode 1: skipping" in caplog.text


def test_held_out_episodes_stay_out_of_training_and_statistics(roots, small_data):
    embodiment = RAW | {"normalize": "min_max"}
    data = small_data({"path": roots[0], "embodiment": embodiment, "validation_episodes": [2, 3]}, batch_size=16)
    assert {episode for batch in batches_of(data, 20) for episode in batch["episode_index"].tolist()} == {0, 1}
    statistics = data.state_dict()["processors"]["arm"]["statistics"]
    assert statistics["state"]["state"]["max"][:2] == [39, 1]  # the longest and the last episode are held out
    assert statistics["action"]["action"]["max"][:2] == [39.5, 1]


def test_the_held_out_fraction_is_met_and_stays_put_when_episodes_are_added(tmp_path, small_data):
    root = painted_dataset(tmp_path, lengths=[3] * 60, version="v3.0")

    def held_out(episodes, **settings):
        data = small_data({"path": root, "episodes": [episodes]}, validation={"fraction": 0.2}, **settings)
        return np.array([episode for episode, _ in windows_of(*data.val_dataloader())])

    every = held_out("0:60")
    assert abs(len(every) - 12) <= 1
    assert held_out("0:25").tolist() == every[every < 25].tolist()
    assert held_out("7:60", seed=1).tolist() == every[every >= 7].tolist()


@pytest.mark.parametrize("verb", ["validate", "test"])
def test_validate_and_test_see_each_window_once(mixed, verb):
    model = Recorder()
    results = getattr(trainer_with(), verb)(model, datamodule=mixed(), verbose=False)
    assert model.evaluated == HELD_OUT
    assert results == [{"start/dataloader_idx_0": 7}, {"start/dataloader_idx_1": 1}]


@pytest.mark.parametrize("text", [{}, {"length": 77}])
def test_the_example_model_names_its_losses_by_dataset(mixed, text):
    model, data = WorldActionModel(), mixed(text=text)
    results = trainer_with().validate(model, datamodule=data, verbose=False)
    assert [list(result) for result in results] == [
        [f"loss/validation/{name}", f"error/{name}/action"] for name in ("arm", "hand")
    ]
    batch = data.sample()
    batch["text_attention_mask"].zero_()
    assert all(loss.isfinite() for loss in model.losses(batch))


def test_predict(mixed):
    predictions = trainer_with().predict(Recorder(), datamodule=mixed())
    assert [[batch.tolist() for batch in loader] for loader in predictions] == [[[1, 1]], [[1]]]


def test_fit_validates_after_each_epoch(mixed):
    model = Recorder()
    trainer_with(max_epochs=2).fit(model, datamodule=mixed())
    assert model.evaluated == HELD_OUT * 2


def test_evaluating_a_checkpoint_on_other_data_warns_and_moves_nothing(mixed, tmp_path, caplog):
    trainer_with(StepCheckpoint(tmp_path, "last"), max_epochs=1).fit(Recorder(), datamodule=mixed())
    data = mixed(seed=1)
    trainer_with().validate(Recorder(), datamodule=data, ckpt_path=tmp_path / "last.ckpt", verbose=False)
    assert "seed: 42 -> 1" in caplog.text
    assert data.position == 0


def test_validate_does_not_end_a_training_loop_of_ones_own(mixed):
    data, seen = mixed(batches_per_epoch=3), []
    for batch in data.train_dataloader():
        seen += batch["position"].tolist()
        trainer_with().validate(Recorder(), datamodule=data, verbose=False)
    assert seen == list(range(6))


@pytest.mark.filterwarnings("ignore:You passed in a `val_dataloader`")
@pytest.mark.parametrize("kind", [Recorder, TrainingRecorder])
def test_fit_works_and_saves_with_none_held_out(roots, small_data, tmp_path, kind):
    model = kind()
    trainer = trainer_with(max_epochs=2, enable_checkpointing=True, default_root_dir=tmp_path, enable_progress_bar=True)
    trainer.fit(model, datamodule=small_data(roots[0], batches_per_epoch=3))
    assert len(model.samples) == 6
    assert [path.name for path in tmp_path.rglob("*.ckpt")] == ["epoch=1-step=6.ckpt"]


@pytest.mark.parametrize("verb", ["validate", "test", "predict"])
def test_evaluating_with_none_held_out_says_what_to_set(roots, small_data, verb):
    with pytest.raises(CotrainError, match=r"validation\.fraction"):
        getattr(trainer_with(), verb)(Recorder(), datamodule=small_data(roots[0]))
