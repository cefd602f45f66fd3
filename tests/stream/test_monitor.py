"""MixtureMonitor, through a real logger."""

import csv
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from cotrain import CotrainError, MixtureMonitor, StepCheckpoint
from tests.painted import painted_dataset
from tests.stream.damage import cut, video_of
from tests.stream.recording import Recorder, batches_of, trainer_with


def logged(data, folder, *callbacks, resume=None, **flags):
    logger = CSVLogger(folder)
    trainer_with(*callbacks, logger=logger, limit_val_batches=0, **flags).fit(
        Recorder(), datamodule=data, ckpt_path=resume
    )
    with (Path(logger.log_dir) / "metrics.csv").open() as file:
        return [{key.removeprefix("data/"): float(value) for key, value in row.items()} for row in csv.DictReader(file)]


def test_it_logs_what_the_model_was_really_given(roots, small_data, tmp_path):
    def data(**settings):
        return small_data(roots[0], {"path": roots[1], "weight": 3, "instance": "cotrain"}, batch_size=3, **settings)

    rows = logged(data(), tmp_path, MixtureMonitor(), max_steps=5, log_every_n_steps=2, accumulate_grad_batches=2)
    assert [(row["step"], row["position"]) for row in rows] == [(1, 12), (3, 24), (4, 30)]
    datasets = torch.cat([batch["dataset_index"] for batch in batches_of(data(), 10)]).double()
    for row in rows:
        share = datasets[: int(row["position"])].mean().item()
        assert [row["share/hand"], row["instance/cotrain"], 1 - row["share/arm"]] == pytest.approx([share] * 3)
        assert [row[key] for key in ("instance/real_action", "instance/lapa", "instance/dream", "skips")] == [
            1,
            0,
            0,
            0,
        ]
        assert row["passes/arm"] == pytest.approx(row["position"] * (1 - share) / 140)
        assert row["passes/hand"] == pytest.approx(row["position"] * share / 70)
        assert row["samples_per_second"] > 0
        assert row["waiting_seconds"] > 0
        assert 0 < row["waiting_fraction"] < 1


def test_skips_start_again_on_resume_and_passes_go_on(small_data, tmp_path):
    root = painted_dataset(tmp_path / "arm", lengths=(20, 20))
    whole = torch.cat([batch["episode_index"] for batch in batches_of(small_data(root, batch_size=8), 4)])
    cut(video_of(root, 1))
    saver = StepCheckpoint(tmp_path, "last", every_n_train_steps=2)
    (first,) = logged(small_data(root, batch_size=8), tmp_path, MixtureMonitor(2), saver, max_steps=2)
    (second,) = logged(
        small_data(root, batch_size=8), tmp_path, MixtureMonitor(2), max_steps=4, resume=tmp_path / "last.ckpt"
    )
    assert [first["skips"], second["skips"]] == whole.reshape(2, 16).sum(dim=1).tolist() != [0, 0]
    assert [first["passes/arm"], second["passes/arm"]] == pytest.approx([16 / 40, 32 / 40])


def test_it_needs_the_data_module(mixed):
    with pytest.raises(CotrainError, match="datamodule=data"):
        trainer_with(MixtureMonitor(), max_steps=1).fit(Recorder(), mixed().train_dataloader())
