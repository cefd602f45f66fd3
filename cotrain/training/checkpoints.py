"""Keep Lightning's checkpoints and the stream in step."""

import logging
from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus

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


def unfinished_batches(trainer: Trainer | None) -> int:
    """1 inside a training step, as when an exception is being saved: Lightning runs that batch again on resume."""
    if trainer is None:
        return 0
    progress = trainer.fit_loop.epoch_loop.batch_progress.current
    return int(progress.ready > progress.processed)  # type: ignore[attr-defined]


def watch_trainer(trainer: Trainer | None) -> Callable[[], bool] | None:
    """A test of whether a running `fit` has taken no batch since now."""
    if trainer is None or (trainer.state.fn, trainer.state.status) != (TrainerFn.FITTING, TrainerStatus.RUNNING):
        return None
    if "dataloader_iter" in signature(trainer.lightning_module.training_step).parameters:
        return None  # such a step fetches for itself, and Lightning does not count its batches
    return partial(_is_still_at, trainer, trainer.fit_loop.total_batch_idx)


def _is_still_at(trainer: Trainer, last_batch: int) -> bool:
    now = trainer.fit_loop.total_batch_idx
    if trainer.ckpt_path and last_batch == -1:
        return now != 0  # in hooks such as on_fit_start the count was yet to be restored, and that jump took nothing
    return now == last_batch
