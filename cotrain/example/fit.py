"""Train the example model on a mixture, with logging, checkpoints and exact resume."""

import logging
import pickle
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger

from cotrain import CotrainDataModule, MixtureMonitor, StepCheckpoint
from cotrain.errors import CotrainError
from cotrain.example.model import Batch, WorldActionModel
from cotrain.progress import progress_bar
from cotrain.recipe.mixture import Mixture

CHECKPOINT = "last.ckpt"

log = logging.getLogger(__name__)

_FIXED_SAMPLES = 8


def run_folder(chosen: Path | None, resume: Path | None) -> Path:
    """Never one whose checkpoint would be lost. By default a resumed run stays where it is."""

    def is_free(folder: Path) -> bool:
        return not (folder / CHECKPOINT).exists() or bool(resume and resume.samefile(folder / CHECKPOINT))

    if chosen is None and resume and resume.name == CHECKPOINT:
        return resume.parent
    if chosen is None:
        names = chain(["cotrain-run"], (f"cotrain-run-{number}" for number in count(2)))
        return next(filter(is_free, map(Path, names)))
    if not is_free(chosen):
        raise CotrainError(
            "holds another run's checkpoint.",
            f"Continue it with --resume {chosen / CHECKPOINT}, or choose another --output.",
            file=chosen,
        )
    return chosen


def check_resumable(path: Path, recipe: Mixture, steps: int) -> None:
    if not path.is_file():
        raise CotrainError("no such checkpoint.", "Name a .ckpt file.", file=path)
    try:
        checkpoint = torch.load(path, "cpu", weights_only=True, mmap=True)
        weights, done = checkpoint["state_dict"], checkpoint["global_step"]
    except (OSError, RuntimeError, pickle.UnpicklingError, LookupError, TypeError):
        raise CotrainError("is not a checkpoint of `cotrain fit`.", f"Name a run's {CHECKPOINT}.", file=path) from None
    try:
        WorldActionModel(recipe.max_state_dim, recipe.max_action_dim).load_state_dict(weights)
    except RuntimeError:
        raise CotrainError(
            f"its weights do not fit the example model at max_state_dim {recipe.max_state_dim} and "
            f"max_action_dim {recipe.max_action_dim}.",
            "Use the widths that it was trained with.",
            file=path,
        ) from None
    if done >= steps:
        raise CotrainError(f"has taken {done} steps already.", "Raise --steps, which counts them too.", file=path)


class StepProgress(Callback):
    """One bar for the whole run. Lightning's own count epochs, which mean little in an endless stream."""

    def __init__(self) -> None:
        self._bar = progress_bar()
        self._task = self._bar.add_task("Training")

    def on_train_start(self, trainer: Trainer, model: LightningModule) -> None:
        self._bar.update(self._task, total=trainer.max_steps, completed=trainer.global_step)
        if trainer.is_global_zero:
            self._bar.start()

    def on_train_batch_end(self, trainer: Trainer, model: LightningModule, outputs: Any, *_: object) -> None:
        description = f"Training, loss {outputs['loss']:.3f}"
        self._bar.update(self._task, completed=trainer.global_step, description=description)

    def on_train_end(self, *_: object) -> None:
        self._bar.stop()

    def on_exception(self, *_: object) -> None:
        self._bar.stop()


@dataclass(frozen=True)
class Outcome:
    steps: int
    metrics: dict[str, float]  # the monitor's last
    fixed_samples: list[Batch]  # one in each, as their shapes may differ
    loss_before: float  # on the fixed samples
    loss_after: float
    checkpoint: Path


def fit(
    data: CotrainDataModule, *, steps: int, folder: Path, devices: int = 1, resume: Path | None = None
) -> Outcome | None:
    """None on every rank but the first."""
    if data.recipe.tokenizer is None or data.recipe.window.offsets:
        raise CotrainError(
            "The example model takes token ids and whole blocks.", "Name a `tokenizer`, and no `offsets`."
        )
    torch.manual_seed(data.recipe.seed)
    model = WorldActionModel(data.recipe.max_state_dim, data.recipe.max_action_dim)
    fixed = [data.sample_at(position) for position in range(_FIXED_SAMPLES)]
    loss_before = _loss(model, fixed)

    monitor = MixtureMonitor()
    trainer = Trainer(
        max_steps=steps,
        devices=devices,
        logger=CSVLogger(folder, name="logs"),
        callbacks=[
            monitor,
            StepProgress(),
            StepCheckpoint(folder, every_n_train_steps=50, save_last=True, save_top_k=0, enable_version_counter=False),
        ],
        log_every_n_steps=10,
        gradient_clip_val=1.0,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    checkpoint = folder / CHECKPOINT
    try:
        trainer.fit(model, datamodule=data, ckpt_path=resume)
    except SystemExit:  # which Lightning makes of Ctrl-C
        if not trainer.interrupted:
            raise
        if devices == 1 and trainer.global_step:
            trainer.save_checkpoint(checkpoint)
            log.warning("Interrupted at step %d. Go on with --resume %s.", trainer.global_step, checkpoint)
        raise KeyboardInterrupt from None
    trainer.save_checkpoint(checkpoint)
    if not trainer.is_global_zero:
        return None
    return Outcome(trainer.global_step, monitor.latest, fixed, loss_before, _loss(model.cpu(), fixed), checkpoint)


@torch.no_grad()
def _loss(model: WorldActionModel, batches: list[Batch]) -> float:
    return sum(float(sum(model.losses(batch))) for batch in batches) / len(batches)
