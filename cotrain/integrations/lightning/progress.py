"""How many batches Lightning has really trained on, which can be fewer than it was handed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus

from cotrain.loader.stream import CotrainStream


@dataclass(frozen=True)
class _Peek:
    """Batches that one iteration was handed from `position` on. They count once the trainer has taken a batch."""

    iteration: object
    position: int
    is_untaken: Callable[[], bool]


class Progress:
    def __init__(self) -> None:
        self._peek: _Peek | None = None
        self.resumed_from: object = None  # the loader's state that was last taken from the trainer
        self.restored: object = None  # the `fingerprint_and_place` of the state that the data module has just loaded

    def undo_peeks(self, stream: CotrainStream, iteration: object, trainer: Trainer | None) -> None:
        """Before a batch is handed over: take back what a look at the loader took, as from a callback on one rank."""
        is_untaken, peek = _watch(trainer), self._peek
        if is_untaken and peek and peek.is_untaken():
            if peek.iteration is iteration:
                return
            stream.seek(peek.position)
        self._peek = _Peek(iteration, stream.position, is_untaken) if is_untaken else None

    def forget(self) -> None:
        self._peek = None

    def position_to_save(self, stream: CotrainStream, samples_per_batch: int, trainer: Trainer | None) -> int:
        taken = self._peek.position if self._peek and self._peek.is_untaken() else stream.position
        # Just after a resume, the trainer's counters may still show the batch that was unfinished when it saved.
        return max(taken - _unfinished_batches(trainer) * samples_per_batch, stream.restored_position)


def fingerprint_and_place(state: Mapping[str, Any]) -> object:
    return [state.get(key) for key in ("fingerprint", "position", "phases")]


def _unfinished_batches(trainer: Trainer | None) -> int:
    """1 inside a training step, as when an exception is being saved: Lightning runs that batch again on resume."""
    if trainer is None:
        return 0
    progress = trainer.fit_loop.epoch_loop.batch_progress.current
    return int(progress.ready > progress.processed)  # type: ignore[attr-defined]


def _watch(trainer: Trainer | None) -> Callable[[], bool] | None:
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
