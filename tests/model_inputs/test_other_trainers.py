"""CotrainDataset under trainers that bring their own DataLoader."""

import pytest
import torch
from torch.utils.data import DataLoader

from cotrain import CotrainDataset, CotrainError, CotrainStream
from tests.painted import RAW, painted_dataset, read_paint


@pytest.fixture
def dataset(tmp_path, small_recipe):
    recipe = small_recipe({"path": painted_dataset(tmp_path / "data"), "embodiment": RAW})
    return CotrainDataset(recipe, length=8, has_real_action_as_column=True)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_give_the_same_batches(dataset, start_method):
    def batches(**options):
        return list(DataLoader(dataset, batch_size=2, collate_fn=dataset.collator(), **options))

    expected = batches()
    dataset.set_epoch(0)
    workers = 2 if start_method == "fork" else 1  # each spawned one imports torch again
    found = batches(num_workers=workers, multiprocessing_context=start_method, timeout=120)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert torch.cat([batch["position"] for batch in found]).tolist() == list(range(8))
    for batch in found:
        assert read_paint(batch["images"])[..., 0].tolist() == batch["frame_index"].tolist()
    dataset.set_epoch(1)
    assert batches()[0]["position"].tolist() == [8, 9]


class Model(torch.nn.Module):
    """Its loss broadcasts `has_real_action` as DreamZero's does."""

    def __init__(self):
        super().__init__()
        self.guess = torch.nn.Parameter(torch.zeros(32))
        self.positions = []

    def forward(self, action, action_mask, has_real_action, position, **others):
        self.positions += position.tolist()
        return {"loss": ((self.guess - action) ** 2 * action_mask * has_real_action[:, None]).mean()}


def trainer_on(dataset, folder, **options):
    from transformers import Trainer, TrainingArguments

    settings = {"num_train_epochs": 3, "per_device_train_batch_size": 2, "remove_unused_columns": False}
    arguments = TrainingArguments(str(folder), use_cpu=True, report_to=[], save_steps=6, disable_tqdm=True, **settings)
    return Trainer(Model(), arguments, data_collator=dataset.collator(), train_dataset=dataset, **options)


def test_transformers_trainer_saves_and_resumes_into_the_right_epoch(dataset, tmp_path, caplog):
    whole = trainer_on(dataset, tmp_path, callbacks=[dataset.callback()])
    whole.train()
    assert sorted(whole.model.positions) == list(range(24))
    assert (whole.model.guess != 0).tolist() == [True] * 4 + [False] * 28
    assert (tmp_path / "checkpoint-6/tokenizer.json").is_file()

    again = CotrainDataset(dataset.recipe, length=8)
    resumed = trainer_on(again, tmp_path, callbacks=[again.callback()])
    resumed.train(str(tmp_path / "checkpoint-6"))
    assert [position // 8 for position in resumed.model.positions] == [1] * 4 + [2] * 8
    assert "epoch" not in caplog.text

    forgetful = trainer_on(CotrainDataset(dataset.recipe, length=8), tmp_path)
    forgetful.train(str(tmp_path / "checkpoint-6"))
    assert min(forgetful.model.positions) >= 8 or "dataset.callback()" in caplog.text


def test_persistent_workers_follow_the_epoch(dataset):
    loader = DataLoader(dataset, 8, collate_fn=dataset.collator(), num_workers=1, persistent_workers=True, timeout=120)
    for epoch in range(3):
        dataset.set_epoch(epoch)
        assert [batch["position"][0] for batch in loader] == [8 * epoch]


@pytest.mark.parametrize("told", [False, True])
def test_an_epoch_never_repeats(dataset, caplog, told):
    loader = DataLoader(dataset, 4, collate_fn=dataset.collator())
    if told:
        dataset.set_epoch(0)
    list(loader)
    assert caplog.text.count("not told the epoch") == (not told)
    with pytest.raises(CotrainError, match="would repeat epoch 0"):
        list(loader)


def test_the_validation_split_is_the_streams(dataset):
    with pytest.raises(CotrainError, match="No episode is held out"):
        CotrainDataset(dataset.recipe, split="validation")
    held_out = {"datasets": {0: {"validation_episodes": [1]}}}
    split = CotrainDataset(dataset.recipe, split="validation", **held_out)
    split.set_epoch(3)
    (loader,) = CotrainStream(dataset.recipe, **held_out).validation_loaders()
    torch.testing.assert_close(list(DataLoader(split, collate_fn=split.collator())), list(loader), rtol=0, atol=0)


def test_a_schedule_gets_a_warning(dataset, caplog):
    CotrainDataset(dataset.recipe, datasets={0: {"schedule": {0: 1, 100: 2}}})
    assert "under a shuffling sampler" in caplog.text
