"""Lightning's flags and tools either work on the stream, or say that they do not."""

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch.tuner import Tuner

from cotrain import CotrainDataModule, CotrainError
from cotrain.example.model import WorldActionModel
from tests.stream.recording import Recorder, TrainingRecorder, digests, stream_of, trainer_with


def fitted(data, **flags):
    model = TrainingRecorder()
    trainer_with(**flags).fit(model, data)
    return model


@pytest.mark.parametrize("handed", [lambda data: data, CotrainDataModule.train_dataloader], ids=["module", "loader"])
def test_overfit_batches_repeats_the_first_batches(mixed, handed):
    assert fitted(handed(mixed()), overfit_batches=2, max_epochs=3).samples == stream_of(mixed(), 2) * 3


@pytest.mark.parametrize(("batches", "limit", "warns"), [(5, None, True), (6, 3, True), (6, None, False)])
def test_an_epoch_that_cuts_a_step_short_gets_a_warning(mixed, caplog, batches, limit, warns):
    fitted(mixed(batches_per_epoch=batches), accumulate_grad_batches=2, limit_train_batches=limit, max_steps=1)
    assert caplog.text.count("its last optimizer step gets only 1") == warns


def test_the_default_epoch_is_whole_steps(roots, small_data):
    trainer = trainer_with(accumulate_grad_batches=3, max_steps=1)
    trainer.fit(TrainingRecorder(), small_data(roots[0]))
    assert trainer.num_training_batches == 1002


def test_setting_the_batch_size_is_like_passing_it(mixed):
    data = mixed(global_batch_size=2)
    stream_of(data, 1)
    data.batch_size = 3
    assert fitted(data, max_steps=2).samples == stream_of(mixed(batch_size=3), 2)
    assert [loader.batch_size for loader in data.val_dataloader()] == [3, 3]
    with pytest.raises(CotrainError, match="batch_size"):
        data.batch_size = 0


def test_a_subclass_may_set_the_batch_size_first(roots, small_recipe):
    class Early(CotrainDataModule):
        def __init__(self):
            self.batch_size = 3
            super().__init__(small_recipe(roots[0]))

    assert Early().train_dataloader().batch_size == 3


def test_setting_another_key_gets_a_warning(mixed, caplog):
    mixed().seed = 7
    assert "Pass seed=7" in caplog.text


def test_the_batch_size_finder_finds_what_fits(mixed, tmp_path):
    class Bounded(TrainingRecorder):
        def training_step(self, batch, batch_idx):
            if len(batch["position"]) > 4:
                raise RuntimeError("CUDA out of memory.")
            return super().training_step(batch, batch_idx)

    data, model, trainer = mixed(batch_size=1), Bounded(), trainer_with(max_steps=2, default_root_dir=tmp_path)
    assert Tuner(trainer).scale_batch_size(model, datamodule=data, steps_per_trial=1) == data.batch_size == 4
    model.steps.clear()
    trainer.fit(model, data)
    assert model.samples == stream_of(mixed(batch_size=4), 2)


def test_fabric_takes_the_loaders_and_saves_the_state(mixed, tmp_path):
    fabric, data, later = Fabric(accelerator="cpu"), mixed(batches_per_epoch=2), mixed()
    training, *validation = fabric.setup_dataloaders(data.train_dataloader(), *data.val_dataloader())
    samples = [sample for _ in range(2) for batch in training for sample in digests(batch)]
    fabric.save(tmp_path / "last.ckpt", {"data": data})
    fabric.load(tmp_path / "last.ckpt", {"data": later})
    assert samples + stream_of(later, 1) == stream_of(mixed(), 5)
    assert [(loader.name, len(list(loader))) for loader in validation] == [("arm", 1), ("hand", 1)]


def test_loaders_made_without_a_trainer_can_be_predicted_on(mixed):
    episodes = trainer_with().predict(Recorder(), mixed().val_dataloader())
    assert [torch.cat(batches).unique().tolist() for batches in episodes] == [[1], [1]]


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed", "64-true"])
def test_the_example_model_trains_at_any_precision(mixed, precision):
    trainer = trainer_with(max_steps=1, precision=precision, num_sanity_val_steps=0)
    trainer.fit(WorldActionModel(width=16, depth=1), mixed())
    assert all(0 < trainer.callback_metrics[key] < 100 for key in ("loss/video", "loss/action"))
