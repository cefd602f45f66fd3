"""Keep Lightning's checkpoints and the stream in step."""

import logging
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

log = logging.getLogger(__name__)


class StepCheckpoint(ModelCheckpoint):
    """A `ModelCheckpoint` that saves during an epoch only when an optimizer step has just finished.

    With gradient accumulation, Lightning's own saves again one micro-batch after a resume. That overwrites the
    checkpoint just loaded with one that has taken a micro-batch and lost its gradient.
    """

    _step_before_batch = 0

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._step_before_batch = trainer.global_step
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step != self._step_before_batch:
            super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)


def warn_about_checkpoints(trainer: Trainer) -> None:
    for callback in trainer.checkpoint_callbacks if trainer.accumulate_grad_batches > 1 else []:
        saves_midway = getattr(callback, "_every_n_train_steps", 0) or getattr(callback, "_train_time_interval", None)
        if saves_midway and not isinstance(callback, StepCheckpoint):
            log.warning(
                "With gradient accumulation, ModelCheckpoint can save between two optimizer steps, and resuming from "
                "such a file loses a micro-batch. Use cotrain.StepCheckpoint, which takes the same arguments."
            )
        elif not saves_midway and trainer.max_steps != -1 and isinstance(callback, ModelCheckpoint):
            log.warning(
                "With gradient accumulation and max_steps, Lightning gives the first step after an epoch-end "
                "checkpoint a single micro-batch. Save with cotrain.StepCheckpoint(every_n_train_steps=...)."
            )
