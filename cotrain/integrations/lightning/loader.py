"""The iterable that Lightning trains on.

It is not a DataLoader, because Lightning replaces a DataLoader's sampler under DDP. It has a length, because without
one Lightning reads a batch ahead, which a resumed run would skip.
"""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch import LightningDataModule

from cotrain.integrations.lightning.progress import Progress
from cotrain.samples.collator import Batch
from cotrain.stream.stream import CotrainStream

log = logging.getLogger(__name__)


class TrainLoader:
    """Each iteration gives the next epoch's batches of one endless stream."""

    def __init__(self, data: LightningDataModule, stream: CotrainStream, progress: Progress) -> None:
        self._data, self._stream, self._progress, self._consumer = data, stream, progress, stream.consumer
        self._length, self.batch_size, self.num_workers = (
            stream.batches_per_epoch,
            stream.batch_size,
            stream.num_workers,
        )

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        self._consumer.ranks.check_current()
        return self._batches(iteration=object())

    def state_dict(self) -> dict[str, Any]:
        """The same position that the data module saves. Lightning warns about a loader without this."""
        cursor, samples = self._stream.cursor, self.batch_size * self._consumer.ranks.world_size
        position = self._progress.position_to_save(cursor, samples, self._data.trainer)
        return cursor.bookmark(self._consumer).stored() | {"position": position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stream.load_state_dict(state)
        self._progress.forget()

    def close(self) -> None:
        """End the worker processes. They start again if more is asked for."""
        self._stream.close()

    def _batches(self, iteration: object) -> Iterator[Batch]:
        for _ in range(self._length):
            self._warn_if_not_resumed()
            self._progress.undo_peeks(self._stream.cursor, iteration, self._data.trainer)
            self._stream.consumer = self._consumer
            yield next(self._stream)

    def _warn_if_not_resumed(self) -> None:
        """Before a batch, by when Lightning has loaded all that it will."""
        trainer = self._data.trainer
        if trainer and trainer.ckpt_path and trainer.global_step and not self._stream.position:
            log.warning(
                "%s has no state for %s, so training resumes at step %d but the stream starts again at position 0. "
                "If the data module's class was renamed, give it its old name.",
                *(trainer.ckpt_path, type(self._data).__qualname__, trainer.global_step),
            )
