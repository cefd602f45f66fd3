"""CotrainDataset under trainers that bring their own DataLoader."""

import pytest
import torch
from torch.utils.data import DataLoader

from cotrain import CotrainDataset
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

    def forward(self, action, action_mask, has_real_action, **others):
        return {"loss": ((self.guess - action) ** 2 * action_mask * has_real_action[:, None]).mean()}


def test_transformers_trainer_takes_steps(dataset, tmp_path):
    from transformers import Trainer, TrainingArguments

    settings = {"max_steps": 3, "per_device_train_batch_size": 2, "remove_unused_columns": False, "use_cpu": True}
    arguments = TrainingArguments(str(tmp_path), report_to=[], save_strategy="no", disable_tqdm=True, **settings)
    model = Model()
    result = Trainer(model, arguments, data_collator=dataset.collator(), train_dataset=dataset).train()
    assert result.global_step == 3
    assert (model.guess != 0).tolist() == [True] * 4 + [False] * 28
