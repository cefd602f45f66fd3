"""The iterable that Lightning trains on.

It is not a DataLoader, because Lightning replaces a DataLoader's sampler under DDP. It has a length, because without
one Lightning reads a batch ahead, which a resumed run would skip.
"""

import inspect
import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.loops import _FitLoop

from cotrain.integrations.lightning.progress import Progress, fingerprint_and_place
from cotrain.loader.stream import CotrainStream
from cotrain.samples.collator import Batch

log = logging.getLogger(__name__)


class TrainLoader:
    """Each iteration gives the next epoch's batches of one endless stream."""

    def __init__(self, data: LightningDataModule, stream: CotrainStream, progress: Progress) -> None:
        self._data, self._stream, self._progress, self._consumer = data, stream, progress, stream.consumer
        self.batch_size, self.num_workers = stream.batch_size, stream.num_workers
        # An epoch that the user did not choose may as well be whole optimizer steps.
        unit = 1 if "batches_per_epoch" in stream.recipe.model_fields_set else self._consumer.accumulation
        self._length = stream.batches_per_epoch + -stream.batches_per_epoch % unit
        self._fitter: Trainer | None = None  # a Trainer that was given this loader without its data module
        self._has_warned = False

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        self._consumer.ranks.check_current()
        if self._data.trainer is None and (fitter := _calling_trainer()):
            self._fitter, self._consumer = fitter, replace(self._consumer, accumulation=most_accumulation(fitter))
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
        return self._stream.recipe.samples_per_batch(self._consumer.ranks.world_size)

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
            self._stream.consumer = self._consumer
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
        if not self._stream.position:
            log.warning(
                "%s has no state for %s or its loader, so training resumes at step %d but the stream starts again at "
                "position 0. Whatever wraps them must pass on `state_dict` and `load_state_dict`.",
                *(trainer.ckpt_path, type(self._data).__qualname__, trainer.global_step),
            )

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
