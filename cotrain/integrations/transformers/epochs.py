"""Tell a dataset the epoch, which the Trainer leaves undone on several ranks and after a resume."""

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments


class EpochCallback(TrainerCallback):
    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self._set_epoch, self._epoch = set_epoch, 0

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._epoch = int(state.epoch or 0)

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._set_epoch(self._epoch)
        self._epoch += 1
