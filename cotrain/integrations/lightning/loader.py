"""The iterable that Lightning trains on, and how many of its batches have really been trained on.

It is not a DataLoader, because Lightning replaces a DataLoader's sampler under DDP. It has a length, because without
one Lightning reads a batch ahead, which a resumed run would skip.
"""

import inspect
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.loops import _FitLoop
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from torch.utils.data import DataLoader, DistributedSampler

from cotrain.errors import CotrainError
from cotrain.loader.stream import CotrainStream
from cotrain.samples.collate import Batch

log = logging.getLogger(__name__)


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


class TrainLoader:
    """Each iteration gives the next epoch's batches of one endless stream."""

    def __init__(self, data: LightningDataModule, stream: CotrainStream, progress: Progress) -> None:
        self._data, self._stream, self._progress, self._distributed = data, stream, progress, stream.distributed
        self.batch_size, self.num_workers = stream.batch_size, stream.num_workers
        # An epoch that the user did not choose may as well be whole optimizer steps.
        unit = 1 if "batches_per_epoch" in stream.recipe.model_fields_set else self._distributed.accumulation
        self._length = stream.batches_per_epoch + -stream.batches_per_epoch % unit
        self._fitter: Trainer | None = None  # a Trainer that was given this loader without its data module
        self._has_warned = False

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        self._distributed.ranks.check_current()
        if self._data.trainer is None and (fitter := _calling_trainer()):
            self._fitter, self._distributed = fitter, replace(self._distributed, accumulation=most_accumulation(fitter))
        return self._batches(iteration=object())

    def state_dict(self) -> dict[str, Any]:
        """The same state that the data module saves. Lightning warns about a loader without this."""
        position = self._progress.position_to_save(self._stream, self._samples_per_batch(), self._trainer)
        return self._stream.state_dict() | {"position": position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        restored, self._progress.restored = self._progress.restored, None
        if self._data.trainer and restored == fingerprint_and_place(state):
            self._stream.seek(state["position"])  # loading it twice would undo weights that a callback has set since
        else:
            self._stream.load_state_dict(state)
        self._progress.forget()

    def close(self) -> None:
        """End the worker processes. They start again if more is asked for."""
        self._stream.close()

    @property
    def _trainer(self) -> Trainer | None:
        return self._data.trainer or self._fitter

    def _samples_per_batch(self) -> int:
        return self._stream.recipe.samples_per_batch(self._distributed.ranks.world_size)

    def _batches(self, iteration: object) -> Iterator[Batch]:
        for _ in range(self._length):
            trainer = self._trainer
            if trainer:  # only before a batch has Lightning loaded and worked out all that it will
                self._finish_resuming(trainer)
                self._warn_of_a_short_step(trainer)
            self._progress.undo_peeks(self._stream, iteration, trainer)
            if trainer and trainer.overfit_batches and 0 < trainer.num_training_batches < math.inf:  # type: ignore[attr-defined]
                self._stream.seek(
                    self._stream.position % (int(trainer.num_training_batches) * self._samples_per_batch())
                )
            self._stream.configure(self._distributed)
            yield next(self._stream)

    def _finish_resuming(self, trainer: Trainer) -> None:
        """After an epoch-end checkpoint, Lightning reads its loaders' states and never hands them over."""
        if not (trainer.ckpt_path and trainer.global_step):
            return
        loop = trainer.fit_loop
        if loop._combined_loader is not None and (states := loop._combined_loader_states_to_load):
            stateful = [loader for loader in loop._combined_loader.flattened if hasattr(loader, "load_state_dict")]
            for loader, state in zip(stateful, states, strict=False):
                if self in (loader, getattr(loader, "dataset", None)) and state is not self._progress.resumed_from:
                    self.load_state_dict(state)
                    self._progress.resumed_from = state
        if self._stream.position:
            return
        cause = (
            f"{trainer.ckpt_path} has no state for {type(self._data).__qualname__} or its loader, so training would "
            f"resume at step {trainer.global_step} with the stream at position 0."
        )
        if not self._stream.recipe.allow_changed_resume:
            advice = "Whatever wraps them must pass on `state_dict` and `load_state_dict`."
            raise CotrainError(cause, f"{advice} To go on all the same, set `allow_changed_resume: true`.")
        log.warning("%s", cause)

    def _warn_of_a_short_step(self, trainer: Trainer) -> None:
        batches, accumulation = trainer.num_training_batches, trainer.accumulate_grad_batches
        if batches < math.inf and batches % accumulation and not (self._has_warned or trainer.fast_dev_run):  # type: ignore[attr-defined]
            self._has_warned = True
            log.warning(
                "An epoch of %d batches is no multiple of the accumulation, %d, so its last optimizer step gets only "
                "%d. Make `batches_per_epoch`, and any `limit_train_batches`, a multiple.",
                *(batches, accumulation, batches % accumulation),
            )


def most_accumulation(trainer: Trainer) -> int:
    schedulers = [one for one in trainer.callbacks if isinstance(one, GradientAccumulationScheduler)]  # type: ignore[attr-defined]
    return max([trainer.accumulate_grad_batches, *(count for one in schedulers for count in one.scheduling.values())])


def _calling_trainer() -> Trainer | None:
    """The Trainer whose `fit` this call comes from. Lightning tells a bare loader nothing of it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_lightning = frame.f_globals.get("__name__") == _FitLoop.__module__
        if is_lightning and isinstance(loop := frame.f_locals.get("self"), _FitLoop):
            return loop.trainer
    return None


class LoaderShell(DataLoader[Batch]):
    """A DataLoader round one of our loaders, its `dataset`, because `Fabric.setup_dataloaders` takes nothing else.

    It shows that its batches are one rank's already, so nobody divides them again. Lightning may rebuild a DataLoader
    with further arguments, which mean nothing here.
    """

    dataset: Any
    _is_accelerate_prepared = True

    def __init__(self, dataset: Any, **_: Any) -> None:
        super().__init__(dataset, None, sampler=DistributedSampler(dataset, num_replicas=1, rank=0, shuffle=False))
        # Fabric's wrapper copies these, and nothing of the class.
        vars(self).update({name: value for name, value in vars(dataset).items() if not name.startswith("_")})

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        return iter(self.dataset)

    def close(self) -> None:
        self.dataset.close()


class TrainLoaderShell(LoaderShell):
    def state_dict(self) -> dict[str, Any]:
        return self.dataset.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.dataset.load_state_dict(state)
