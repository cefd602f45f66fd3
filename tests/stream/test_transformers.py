"""CotrainTrainer, as a real `transformers.Trainer` that saves."""

import json
import shutil
from itertools import islice

import pytest
import torch
from transformers import Trainer, TrainerCallback

from cotrain import CotrainError, CotrainStream, CotrainTrainer, CotrainTrainerMixin, Processor
from tests.painted import SMALL
from tests.stream.hf_recording import Model, arguments, fail
from tests.stream.launching import PROGRAMS, Job, free_port, torchrun
from tests.stream.recording import digests, workers


@pytest.fixture(scope="module")
def recipe(roots, tokenizer):
    """An epoch rounds up to three steps. The held-out windows start at 0, 12 and 17 in `arm`."""
    datasets = [{"path": str(root), "validation_episodes": [1]} for root in roots]
    video = SMALL["video"] | {"augment": True}
    return SMALL | {"datasets": datasets, "tokenizer": tokenizer, "video": video, "batches_per_epoch": 5}


def unbroken(recipe, samples_per_step, steps=8):
    stream = CotrainStream(recipe, batch_size=samples_per_step)
    return [sample for batch in islice(stream, steps) for sample in digests(batch)]


def held_out_starts(recipe):
    loaders = CotrainStream(recipe).validation_loaders()
    return {one.name: torch.cat([batch["frame_index"][:, 0] for batch in one]).double() for one in loaders}


def check_metrics(metrics, recipe):
    starts = held_out_starts(recipe)
    expected = {f"eval_{name}_loss": values.mean().item() for name, values in starts.items()}
    expected["eval_loss"] = torch.cat(list(starts.values())).mean().item()
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)


@pytest.fixture(scope="module")
def whole(recipe, tmp_path_factory):
    flags = {"save_steps": 1, "logging_steps": 4, "eval_strategy": "steps", "per_device_eval_batch_size": 2}
    trainer = CotrainTrainer(Model(), arguments(tmp_path_factory.mktemp("whole"), **flags), recipe=recipe)
    trainer.train()
    return trainer


def test_it_trains_on_the_stream_in_whole_steps(whole, recipe):
    assert whole.model.samples == unbroken(recipe, 4)


@pytest.mark.parametrize(("step", "flags"), [(2, {}), (3, {}), (4, {"ignore_data_skip": True})])
def test_a_resumed_run_is_the_unbroken_one_noise_and_all(whole, recipe, tmp_path, step, flags):
    trainer = CotrainTrainer(Model(), arguments(tmp_path, **flags), recipe=recipe)
    trainer.train(f"{whole.args.output_dir}/checkpoint-{step}")
    assert trainer.model.samples == whole.model.samples[4 * step :]
    assert trainer.model.weight == whole.model.weight


def test_a_run_with_workers_that_breaks_inside_a_step_resumes_and_can_start_afresh(whole, recipe, tmp_path):
    before = workers()
    trainer = CotrainTrainer(Model(fail, after=14), arguments(tmp_path), recipe=recipe | {"num_workers": 1})
    with pytest.raises(InterruptedError):
        trainer.train()
    assert set(workers()) <= set(before)
    trainer = CotrainTrainer(Model(), arguments(tmp_path, max_steps=4), recipe=recipe)
    trainer.train(resume_from_checkpoint=True)
    trainer.train()
    assert trainer.model.samples == whole.model.samples[8:16] + whole.model.samples[:16]


def test_two_ranks_broken_resumed_and_killed_go_on_as_one(recipe, tmp_path):
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    launch = torchrun(free_port(), "--nproc-per-node=2")
    with Job(*launch, PROGRAMS / "trainer_on_ranks.py", tmp_path / "recipe.json") as job:
        _, output = job.finish()
    assert (tmp_path / "trainer-1.json").exists(), output
    ranks = [json.loads((tmp_path / f"trainer-{rank}.json").read_text()) for rank in range(2)]

    def joined(run):
        return [sample for at in range(0, len(ranks[0][run]), 2) for rank in ranks for sample in rank[run][at : at + 2]]

    expected = unbroken(recipe, 8)
    assert (joined("broken"), joined("resumed")) == (expected[:28], expected[16:44])
    alone = CotrainTrainer(Model(), arguments(tmp_path / "run", per_device_train_batch_size=4), recipe=recipe)
    alone.train(resume_from_checkpoint=True)
    assert alone.model.samples == expected[32:]

    assert sorted(int(sample.split()[0]) for sample in joined("dataset")) == list(range(16))
    assert [-1] in ranks[1]["evaluated"]  # a filler, which must weigh nothing
    datasets = CotrainStream(recipe, batch_size=8).sample_at(range(16))["dataset_index"]
    for rank in ranks:
        check_metrics(rank["metrics"], recipe)
        assert (rank["log"]["data/position"], rank["log"]["data/share/hand"]) == (16, datasets.double().mean())


def test_evaluation_weighs_samples_and_repeats_its_noise(whole, recipe):
    first, second = (row for row in whole.state.log_history if "eval_loss" in row)
    check_metrics(first, recipe)
    assert first["eval_noise"] == second["eval_noise"]
    assert {len(batch) for batch in whole.model.evaluated} == {1, 2}


def test_the_logs_have_the_monitors_figures(whole):
    rows = [row for row in whole.state.log_history if "loss" in row]
    assert [row["data/position"] for row in rows] == [16, 32]
    assert all(row["data/share/arm"] + row["data/share/hand"] == 1 and row["data/samples_per_second"] for row in rows)


def test_checkpoints_and_the_saved_model_hold_the_processors(whole, tmp_path):
    whole.save_model(str(tmp_path))
    for folder in (tmp_path, f"{whole.args.output_dir}/checkpoint-2"):
        found, expected = Processor.from_checkpoint(folder, "hand"), whole.stream.processor("hand")
        torch.testing.assert_close(found.decode(torch.ones(6, 32)), expected.decode(torch.ones(6, 32)), rtol=0, atol=0)


def test_a_look_at_the_loader_takes_nothing_from_training(whole, recipe, tmp_path):
    class Looker(TrainerCallback):
        def on_step_end(self, *_, train_dataloader, **__):
            next(iter(train_dataloader))

    trainer = CotrainTrainer(Model(), arguments(tmp_path, max_steps=2), recipe=recipe, callbacks=[Looker()])
    next(iter(trainer.get_train_dataloader()))
    trainer.train()
    assert trainer.model.samples == whole.model.samples[:8]
    assert json.loads((tmp_path / "checkpoint-2/cotrain_state.json").read_text())["position"] == 8


class Narrow(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, action):
        return {"loss": self.weight + 0 * action.sum()}


class Open(Narrow):
    def forward(self, action, **others):
        return super().forward(action)


@pytest.mark.parametrize("model", [Narrow, Open])
def test_any_forward_gets_its_keys_and_a_mean_over_the_accumulation(recipe, tmp_path, model):
    assert CotrainTrainer(model(), arguments(tmp_path, max_steps=1), recipe=recipe).train().training_loss == 1


def test_the_mixin_gives_another_trainer_the_whole_batch(recipe, tmp_path):
    class Own(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs["action"])["loss"] * inputs["position"].sum()

    class Mixed(CotrainTrainerMixin, Own):
        pass

    assert Mixed(Narrow(), arguments(tmp_path, max_steps=1), recipe=recipe).train().training_loss == 3


def test_the_batch_size_search_starts_the_stream_again(recipe, tmp_path):
    class Bounded(Model):
        def forward(self, **batch):
            if len(batch["position"]) > 1:
                raise RuntimeError("CUDA out of memory.")
            return super().forward(**batch)

    trainer = CotrainTrainer(Bounded(), arguments(tmp_path, max_steps=2, auto_find_batch_size=True), recipe=recipe)
    trainer.train()
    assert trainer.model.samples == unbroken(recipe, 2, steps=2)


def test_what_cannot_work_is_refused_before_a_step(whole, recipe, roots, tmp_path, caplog):
    def trainer(recipe, **flags):
        return CotrainTrainer(Model(fail, after=0), arguments(tmp_path, **flags), recipe=recipe)

    checkpoint = shutil.copytree(f"{whole.args.output_dir}/checkpoint-2", tmp_path / "checkpoint-2")
    with pytest.raises(CotrainError, match="seed: 42 -> 1"):
        trainer(recipe, data_seed=1).train(checkpoint)
    with pytest.raises(CotrainError, match="No episode is held out"):
        trainer(recipe | {"datasets": [str(roots[0])]}, eval_strategy="epoch").train()
    (checkpoint / "cotrain_state.json").unlink()
    with pytest.raises(CotrainError, match="allow_changed_resume"):
        trainer(recipe).train(checkpoint)
    with pytest.raises(InterruptedError):
        trainer(recipe | {"allow_changed_resume": True, "batch_size": 3}).train(checkpoint)
    assert "starts at position 0" in caplog.text
    assert "batch size is 3, but the training arguments decide" in caplog.text
