"""MixtureMonitor: what the stream really delivered, through any Lightning logger."""

from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import Strategy

from cotrain.errors import CotrainError
from cotrain.integrations.lightning.datamodule import CotrainDataModule
from cotrain.integrations.monitoring import Meter
from cotrain.loader.stream import CotrainStream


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
        self._meter = Meter(_stream_of(trainer), partial(_summed, trainer.strategy), trainer.world_size)
        self._logged_step = trainer.global_step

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
        self.latest, self._logged_step = self._meter.read(), trainer.global_step
        for logger in trainer.loggers:
            logger.log_metrics(self.latest, step=trainer.global_step - 1)  # the step that Lightning gives the loss


def _summed(strategy: Strategy, values: torch.Tensor) -> torch.Tensor:
    return strategy.reduce(values.to(strategy.root_device), reduce_op="sum")


def _stream_of(trainer: Trainer) -> CotrainStream:
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, CotrainDataModule):
        raise CotrainError("MixtureMonitor needs the data module.", "Call trainer.fit(model, datamodule=data).")
    return data.stream
