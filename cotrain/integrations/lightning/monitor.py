"""MixtureMonitor: what the stream really delivered, through any Lightning logger."""

import time
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from cotrain.errors import CotrainError
from cotrain.integrations.lightning.datamodule import CotrainDataModule
from cotrain.stream.stream import CotrainStream
from cotrain.stream.tally import INSTANCE_FLAGS


class MixtureMonitor(Callback):
    """Logs under `data/`, over all ranks.

    Shares and skips count from the start of this `fit`; speeds from the last log.

    - `share/DATASET` and `instance/KIND`: shares of the samples.
    - `passes/DATASET`: the passes made over it since position 0.
    - `samples_per_second`, `waiting_seconds` (a rank's mean), `waiting_fraction`, `skips` and `position`.

    Args:
        every_n_steps: Optimizer steps between logs; by default the Trainer's `log_every_n_steps`.
    """

    def __init__(self, every_n_steps: int | None = None) -> None:
        self.every_n_steps = every_n_steps
        self.latest: dict[str, float] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._at_start = self._at_last_log = self._totals(trainer)
        self._logged_step, self._logged_time = trainer.global_step, time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        every = self.every_n_steps or trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and trainer.global_step % every == 0:
            self._log(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log(trainer)

    def _log(self, trainer: Trainer) -> None:
        if trainer.global_step == self._logged_step:
            return
        stream, totals, now = _stream_of(trainer), self._totals(trainer), time.perf_counter()
        sizes = [len(stream.dataset_names), len(INSTANCE_FLAGS), 1, 1]
        datasets, instances, skips, _ = (totals - self._at_start).split(sizes)
        recent, _, _, waited = (totals - self._at_last_log).split(sizes)
        # Ranks that hold parts of one model take the same samples, which must count once.
        copies = trainer.world_size / (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
        seconds = now - self._logged_time
        metrics = {
            "samples_per_second": recent.sum() / copies / seconds,
            "waiting_seconds": waited / 1e6 / trainer.world_size,
            "waiting_fraction": waited / 1e6 / trainer.world_size / seconds,
            "skips": skips / copies,
            "position": stream.position,
            **{
                f"instance/{kind}": count / datasets.sum()
                for kind, count in zip(INSTANCE_FLAGS, instances, strict=True)
            },
        }
        for (name, passes), count in zip(stream.passes.items(), datasets, strict=True):
            metrics[f"share/{name}"] = count / datasets.sum()
            metrics[f"passes/{name}"] = passes
        self.latest = {f"data/{name}": float(value) for name, value in metrics.items()}
        for logger in trainer.loggers:
            logger.log_metrics(self.latest, step=trainer.global_step - 1)  # the step that Lightning gives the loss
        self._at_last_log, self._logged_step, self._logged_time = totals, trainer.global_step, now

    @staticmethod
    def _totals(trainer: Trainer) -> torch.Tensor:
        """Summed over ranks: samples by dataset and by instance, skips, and microseconds of waiting."""
        stream = _stream_of(trainer)
        tally = stream.tally
        counts = [tally.datasets[index] for index in range(len(stream.dataset_names))]
        counts += [*(tally.instances[kind] for kind in INSTANCE_FLAGS), tally.skips, round(tally.waiting_s * 1e6)]
        return (
            trainer.strategy.reduce(torch.tensor(counts, device=trainer.strategy.root_device), reduce_op="sum")
            .cpu()
            .double()
        )


def _stream_of(trainer: Trainer) -> CotrainStream:
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, CotrainDataModule):
        raise CotrainError("MixtureMonitor needs the data module.", "Call trainer.fit(model, datamodule=data).")
    return data.stream
