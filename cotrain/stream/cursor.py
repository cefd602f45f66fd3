"""Where the stream stands. It moves as a batch is handed over, so prefetching cannot affect it."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from cotrain.artifacts.state import Bookmark
from cotrain.errors import CotrainError
from cotrain.mixture.fingerprint import differences
from cotrain.recipe.mixture import Mixture, Order
from cotrain.sampling.plan import lane_count
from cotrain.stream.ranks import Consumer

log = logging.getLogger(__name__)


class Cursor:
    def __init__(self, recipe: Mixture, fingerprint: Mapping[str, str]) -> None:
        self.recipe, self.fingerprint = recipe, fingerprint
        self._restored: Bookmark | None = None
        self._lanes: int | None = None  # once the stream has moved, as other lanes would be another stream
        self.position = 0  # of the next global batch

    @property
    def order(self) -> Order:
        return self._restored.order if self._restored else self.recipe.sampling.order

    @property
    def restored_position(self) -> int:
        return self._restored.position if self._restored else 0

    def lanes(self, consumer: Consumer) -> int:
        if self._lanes or self.recipe.sampling.lanes != "auto":
            return self._lanes or int(self.recipe.sampling.lanes)
        return lane_count(self.order, self.recipe.samples_per_batch(consumer.ranks.world_size), consumer.accumulation)

    def advance(self, consumer: Consumer) -> None:
        self._lanes = self.lanes(consumer)
        self.position += self.recipe.samples_per_batch(consumer.ranks.world_size)

    def rewind(self) -> None:
        """To the start of the stream, or to the bookmark last restored."""
        self.position, self._lanes = self.restored_position, self._restored.lanes if self._restored else None

    def bookmark(self, consumer: Consumer) -> Bookmark:
        return Bookmark(self.position, self.order, self.lanes(consumer), self.fingerprint)

    def restore(self, saved: Bookmark) -> None:
        """The order and the lanes are the saved ones, unless the recipe names its own."""
        sampling = self.recipe.sampling
        now = replace(
            saved,
            order=sampling.order if "order" in sampling.model_fields_set else saved.order,
            lanes=saved.lanes if sampling.lanes == "auto" else sampling.lanes,
            fingerprint=self.fingerprint,
        )
        changes = differences(_facts(saved), _facts(now))
        if changes and not self.recipe.allow_changed_resume:
            raise CotrainError(
                f"The checkpoint was made with another stream (then -> now):{changes}\n",
                "Undo the change; or set `allow_changed_resume: true` to go on from the same position "
                "with the new stream.",
            )
        if changes and now != self._restored:
            log.warning("Resuming with another stream (then -> now):%s", changes)
        self._restored = now
        self.rewind()


def _facts(bookmark: Bookmark) -> dict[str, str]:
    return {**bookmark.fingerprint, "sampling.order": bookmark.order, "sampling.lanes": str(bookmark.lanes)}
