"""Resuming under a real Trainer in one process."""

import shutil

import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from cotrain import CotrainDataModule, CotrainError, StepCheckpoint
from tests.stream.recording import Recorder, TrainingRecorder, stream_of, trainer_with


def fit(data, *callbacks, model=None, resume=None, **flags):
    model = model or Recorder()
    trainer_with(*callbacks, **flags).fit(model, datamodule=data, ckpt_path=resume)
    return model


def stored(path):
    return torch.load(path, weights_only=True)


class Planning(Recorder):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches > 0
        return super().configure_optimizers()


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("limit", ["max_steps", "max_epochs"])
@pytest.mark.parametrize("moment", ["step", "epoch", "validation"])
def test_every_checkpoint_continues_with_the_next_sample(mixed, tmp_path, moment, limit, accumulation):
    flags = {"accumulate_grad_batches": accumulation, limit: 3 if limit == "max_epochs" else 12 // accumulation}
    when = {
        "step": {"every_n_train_steps": 1},
        "epoch": {"save_on_train_epoch_end": True},
        "validation": {"save_on_train_epoch_end": False},
    }
    flags |= {"val_check_interval": 2} if moment == "validation" else {}
    saver = StepCheckpoint(tmp_path, "{step:02d}", save_top_k=-1, **when[moment])
    whole = fit(mixed(batches_per_epoch=4), saver, **flags)
    expected = stream_of(mixed(), 16)
    assert whole.samples == expected[:24]

    paths = [path for path in sorted(tmp_path.glob("*.ckpt")) if stored(path)["CotrainDataModule"]["position"] <= 10]
    assert paths
    for path in paths:
        step, model = stored(path)["global_step"], Recorder()
        fit(mixed(batches_per_epoch=4, num_workers=0), model=model, resume=path, **flags)
        rest = expected[step * accumulation * 2 :]
        if (moment, limit, accumulation) == ("epoch", "max_steps", 2):  # Lightning shortens one step, and we warn
            assert model.samples == rest[: len(model.samples)] != []
        else:
            assert model.steps == {number: samples for number, samples in whole.steps.items() if number >= step}
            assert model.weight == whole.weight


@pytest.mark.parametrize("reload", [0, 1])
def test_reading_estimated_stepping_batches_disturbs_nothing(mixed, tmp_path, reload):
    flags = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": reload}
    whole = fit(
        mixed(), StepCheckpoint(tmp_path, "{step}", every_n_train_steps=8, save_top_k=-1), model=Planning(), **flags
    )
    assert whole.samples == stream_of(mixed(), 18)
    assert fit(mixed(), model=Planning(), resume=tmp_path / "step=8.ckpt", **flags).samples == whole.samples[16:]


def test_step_checkpoint_never_overwrites_the_file_it_resumed_from(mixed, tmp_path):
    def saver():
        return StepCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1, enable_version_counter=False)

    fit(mixed(), saver(), max_steps=2, accumulate_grad_batches=2)
    fit(mixed(), saver(), max_steps=3, accumulate_grad_batches=2, resume=tmp_path / "step=2.ckpt")
    assert stored(tmp_path / "step=2.ckpt")["CotrainDataModule"]["position"] == 8


@pytest.mark.parametrize(
    ("kind", "options", "accumulation", "warning"),
    [
        (ModelCheckpoint, {"every_n_train_steps": 1}, 2, "loses a micro-batch"),
        (ModelCheckpoint, {}, 2, "a single micro-batch"),
        (ModelCheckpoint, {"every_n_train_steps": 1}, 1, None),
        (StepCheckpoint, {"every_n_train_steps": 1}, 2, None),
    ],
)
def test_checkpoints_that_accumulation_spoils_get_a_warning(
    mixed, tmp_path, caplog, kind, options, accumulation, warning
):
    fit(mixed(), kind(tmp_path, **options), max_steps=1, accumulate_grad_batches=accumulation)
    assert warning in caplog.text if warning else "micro-batch" not in caplog.text


@pytest.mark.parametrize("position", [0, 6, 10])
@pytest.mark.parametrize("hook", ["on_after_batch_transfer", "on_train_batch_start", "training_step"])
def test_a_checkpoint_saved_on_an_exception_repeats_the_unfinished_batch(mixed, tmp_path, hook, position):
    def fail(self, batch, index):
        if self.trainer.training and batch["position"][0] == position:
            raise MemoryError
        return getattr(Recorder, hook)(self, batch, index)

    with pytest.raises(MemoryError):
        fit(
            mixed(),
            OnExceptionCheckpoint(tmp_path, "last"),
            model=type("Failing", (Recorder,), {hook: fail})(),
            max_steps=9,
        )
    resumed = fit(mixed(), resume=tmp_path / "last.ckpt", max_steps=9)
    assert resumed.samples == stream_of(mixed(), 9)[position:]


def test_saving_again_just_after_such_a_resume_does_not_step_back_twice(mixed, tmp_path):
    data, trainer = mixed(), trainer_with(OnExceptionCheckpoint(tmp_path, "last"), max_steps=9)
    model = Recorder()
    model.on_before_backward = lambda loss: 1 / (3 - model.global_step)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(model, datamodule=data)
    data.load_state_dict(stored(tmp_path / "last.ckpt")["CotrainDataModule"])
    assert data.state_dict()["position"] == 6


@pytest.mark.parametrize(
    "hook",
    ["setup", "on_fit_start", "on_train_start", "on_train_batch_start", "on_train_batch_end", "on_train_epoch_end"],
)
def test_a_look_at_the_loader_during_fit_takes_nothing_from_training(mixed, tmp_path, hook):
    def look(self, trainer, *args, **kwargs):
        batches = iter(trainer.train_dataloader or trainer.datamodule.train_dataloader())
        next(batches), next(batches)

    looker, expected = type("Looker", (Callback,), {hook: look})(), stream_of(mixed(), 8)
    saver = StepCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    assert fit(mixed(batches_per_epoch=4), looker, saver, max_epochs=2).samples == expected
    assert (
        fit(mixed(batches_per_epoch=4), looker, resume=tmp_path / "epoch=0.ckpt", max_epochs=2).samples == expected[8:]
    )


def test_a_look_before_fit_takes_nothing_either(mixed):
    data = mixed()
    assert stream_of(data, 2) == fit(data, max_steps=2).samples


def test_a_step_that_fetches_for_itself_sees_each_sample_once(mixed):
    class Greedy(Recorder):
        def training_step(self, dataloader_iter):
            return sum(Recorder.training_step(self, *next(dataloader_iter)[:2]) for _ in range(2))

    assert fit(mixed(), model=Greedy(), max_epochs=2, limit_val_batches=0).samples == stream_of(mixed(), 12)


def test_short_epochs_and_a_second_fit_skip_nothing(mixed):
    data, model, trainer = mixed(), Recorder(), trainer_with(max_epochs=2, limit_train_batches=3)
    trainer.fit(model, datamodule=data)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, datamodule=data)
    assert model.samples == stream_of(mixed(), 9)


def test_a_resumed_run_goes_on_at_another_batch_size(mixed, tmp_path):
    fit(mixed(batch_size=3), StepCheckpoint(tmp_path, "last", every_n_train_steps=2), max_steps=2)
    resumed = fit(mixed(batch_size=2), resume=tmp_path / "last.ckpt", max_steps=8)
    assert resumed.samples == stream_of(mixed(batch_size=3), 6)[6:] == stream_of(mixed(batch_size=2), 9)[6:]


@pytest.mark.filterwarnings("error:.*not resumable.*")
def test_a_run_may_move_and_lightning_knows_that_it_can_resume(roots, small_recipe, tmp_path):
    def data(root):
        return CotrainDataModule(small_recipe(root, batches_per_epoch=6))

    whole = fit(data(roots[0]), StepCheckpoint(tmp_path, "last", every_n_train_steps=3), max_steps=5)
    moved = shutil.copytree(roots[0], tmp_path / "elsewhere", copy_function=shutil.copyfile)
    assert fit(data(moved), resume=tmp_path / "last.ckpt", max_steps=5).samples == whole.samples[3:]


class Wrapping(LightningDataModule):
    def __init__(self, data, wrap=lambda loader: loader):
        super().__init__()
        self.data, self.wrap = data, wrap

    def train_dataloader(self):
        return self.wrap(self.data.train_dataloader())


class Renamed(CotrainDataModule):
    pass


@pytest.mark.parametrize("moment", [{"save_on_train_epoch_end": True}, {"every_n_train_steps": 1}])
@pytest.mark.parametrize(
    "handed",
    [CotrainDataModule.train_dataloader, Wrapping, lambda data: Renamed(data.recipe)],
    ids=["loader", "wrapped", "renamed"],
)
def test_the_loader_resumes_without_the_data_modules_state(mixed, tmp_path, caplog, handed, moment):
    def samples(given, *callbacks, resume=None):
        model = TrainingRecorder()
        trainer_with(*callbacks, max_epochs=3, accumulate_grad_batches=2).fit(model, given, ckpt_path=resume)
        return model.samples

    expected = stream_of(mixed(), 12)
    saver = StepCheckpoint(tmp_path, "{step}", save_top_k=-1, **moment)
    assert samples(handed(mixed(batches_per_epoch=4)), saver) == expected
    step = 1 if "every_n_train_steps" in moment else 2
    assert samples(handed(mixed(batches_per_epoch=4)), resume=tmp_path / f"step={step}.ckpt") == expected[4 * step :]
    assert "starts again" not in caplog.text


def test_resuming_without_any_state_of_the_stream_is_refused(mixed, tmp_path):
    def data():
        return Wrapping(mixed(batches_per_epoch=2), wrap=lambda loader: (batch for batch in loader))

    fit(data(), StepCheckpoint(tmp_path, "last"), model=TrainingRecorder(), max_epochs=1)
    with pytest.raises(CotrainError, match="step 2 with the stream at position 0"):
        fit(data(), model=TrainingRecorder(), resume=tmp_path / "last.ckpt", max_epochs=2)


def test_the_loader_leaves_global_randomness_and_the_models_hooks_alone(mixed):
    data, model, moved = mixed(), Recorder(), []
    model.on_after_batch_transfer = lambda batch, index: moved.append(index) or batch
    before = torch.get_rng_state()
    fit(data, model=model, max_steps=2, limit_val_batches=0)
    assert torch.equal(torch.get_rng_state(), before)
    assert len(moved) == 2
