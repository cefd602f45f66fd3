"""CotrainStream: the endless stream of training batches, with no trainer."""

import logging
import math
import os
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

import torch

from cotrain.artifacts.state import Bookmark, pack_text, saved_commits
from cotrain.errors import CotrainError, DataFault
from cotrain.mixture.fingerprint import differences
from cotrain.mixture.overview import overview
from cotrain.mixture.setting_up import setting_up
from cotrain.recipe.loading import MixtureLike, load_mixture
from cotrain.recipe.mixture import Mixture, Order
from cotrain.samples.collator import Batch
from cotrain.samples.describing import describe
from cotrain.samples.reading import WindowReader
from cotrain.sampling.plan import STEPS_APART, Plan
from cotrain.stream.bursts import Bursts, described_now, in_bursts
from cotrain.stream.continuation import SAVED_STATE, Continuation
from cotrain.stream.cursor import Cursor
from cotrain.stream.evaluation import EvaluationLoader, validation_groups
from cotrain.stream.faults import FaultLog
from cotrain.stream.fetching import fetched_ahead, reads_remotely
from cotrain.stream.opened import Opened
from cotrain.stream.prefetch import Delivery, Prefetcher
from cotrain.stream.ranks import Consumer, Ranks, check_ranks_agree, pacing
from cotrain.stream.requests import exact_sample, lone_sample
from cotrain.stream.resources import frame_budget_bytes, worker_count
from cotrain.stream.tally import Tally
from cotrain.stream.training import RisingSamples, StoredSamples, TrainingSamples, training_batches

if TYPE_CHECKING:
    from cotrain.serving.processor import Processor

log = logging.getLogger(__name__)


class CotrainStream(Iterator[Batch]):
    """One rank's training batches, without end. Leaving a loop and starting another goes on where it stopped.

    Args:
        recipe: A recipe file, a dataset folder, hf://owner/name, or the recipe's keys.
        rank, world_size: Of data parallelism. By default from the process group, or from torchrun's variables.
        accumulation: The batches in one optimizer step, so that a visit's windows fall 16 steps apart.
        together: Whether every rank of the process group makes its stream now, so that they set up once for
            all. By default true, unless `rank` or `world_size` is given.
        state: A `state_dict` to go on from. Unlike loading it afterwards, this opens no newer commit of a hub dataset.
        overrides: Top-level recipe keys, such as `batch_size`.
    """

    def __init__(
        self,
        recipe: MixtureLike | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        accumulation: int = 1,
        together: bool | None = None,
        state: Mapping[str, Any] | None = None,
        **overrides: Any,
    ) -> None:
        if not isinstance(accumulation, int) or accumulation < 1:
            raise CotrainError(
                f"accumulation is {accumulation!r}.", "Give the batches in one optimizer step: 1 or more."
            )
        self.recipe: Mixture = load_mixture(recipe, overrides)
        ranks = Ranks.of_process().overridden(rank, world_size)
        self.consumer = Consumer(ranks, accumulation, pins(self.recipe, on_cuda=torch.cuda.is_available()))
        together = rank is None and world_size is None if together is None else together
        self._use(Opened.of(self.recipe, saved_commits(state or {}), together=together))
        self.mixture = replace(self._opened.mixture)  # which a loaded state changes in place
        self.cursor, self.tally = Cursor(self.recipe, self._opened.fingerprint), Tally()
        self._ahead: tuple[object, Generator[Delivery, None, None]] | None = None  # what it was begun for, and it
        self._notes: list[str] = []  # on the state last loaded
        self._pacing = pacing(self.recipe, accumulation)
        if together:
            self._check_ranks_agree()
        if state:
            self.load_state_dict(state)

    def __next__(self) -> Batch:
        began = time.perf_counter()
        with self._prefetcher.turn():
            ahead, self._ahead = self._ahead, None  # after an error, the same batch is tried again
            deliveries = ahead[1] if ahead and ahead[0] == self._whereabouts() else self._deliveries()
            delivery = next(deliveries)
            self.cursor.advance(self.consumer)
            self._ahead = self._whereabouts(), deliveries
        self.tally.count(delivery.samples)
        self.tally.skips += delivery.replaced
        self.tally.waiting_s += time.perf_counter() - began
        return delivery.batch

    @property
    def position(self) -> int:
        """Of the next training sample: how many all ranks together have taken."""
        return self.cursor.position

    @property
    def dataset_names(self) -> list[str]:
        """In the order of `dataset_index`."""
        return [dataset.name for dataset in self.mixture.datasets]

    @property
    def passes(self) -> dict[str, float]:
        """By dataset: the passes over it that all ranks together have made."""
        return dict(zip(self.dataset_names, self._plan().passes(self.position).tolist(), strict=True))

    @property
    def batch_size(self) -> int:
        """For this rank."""
        return self.recipe.rank_batch_size(self.consumer.ranks.world_size)

    @property
    def batches_per_epoch(self) -> int:
        """The epoch that the recipe sets, for a loop that wants one. Passes are rounded up to whole optimizer steps."""
        if self.recipe.passes_per_epoch is None:
            return self.recipe.batches_per_epoch
        weighted = zip(self.mixture.training_starts, self.mixture.shares.weights.T, strict=True)
        samples = self.recipe.passes_per_epoch * sum(starts.steps for starts, weights in weighted if weights.any())
        return math.ceil(samples / self._samples_per_step()) * self.consumer.accumulation

    @property
    def num_workers(self) -> int:
        return worker_count(self.recipe, self.consumer.ranks.on_this_machine)

    def validation_loaders(self, consumer: Consumer | None = None) -> list[EvaluationLoader]:
        """An iterable of this rank's batches for each dataset, or each entry, that has held-out episodes."""
        return [
            EvaluationLoader(self.mixture, self._prefetcher, consumer or self.consumer, name, datasets)
            for name, datasets in validation_groups(self.mixture).items()
        ]

    def sample(self, dataset: int | str = 0, episode: int = 0, start: int = 0) -> Batch:
        """One window in evaluation mode, as a batch of one. `episode` is the dataset's own number.

        It always has `images`, and also `latents` if a store holds just these pictures.
        """
        bound = self.mixture.datasets[index := self.mixture.index_of(dataset)]
        reader = WindowReader(bound, bound.episode_numbered(episode))
        if not 0 <= start < (length := bound.index.lengths[reader.episode]):
            raise CotrainError(
                f"{bound.name}: episode {episode} has {length} rows.", f"Choose a start below that, not {start}."
            )
        with self._prefetcher.turn():
            try:
                description = describe(replace(self.mixture, stored_set=None), index, reader, int(start))
                stored = self._stores.latents.tensors_if_stored(description) if self._stores.latents else {}
                return self._collator([exact_sample(self.recipe, description, self._faults) | stored])
            except DataFault as fault:
                raise fault.within(f"{bound.name}, episode {episode}") from None

    def sample_at(self, positions: SupportsIndex | Iterable[SupportsIndex]) -> Batch:
        """The training samples at these positions, exactly as a run with the same lanes got them."""
        listed = positions if hasattr(positions, "shape") or not isinstance(positions, Iterable) else list(positions)
        wanted = torch.as_tensor(listed).reshape(-1).tolist()
        if not wanted or not all(type(position) is int and position >= 0 for position in wanted):
            raise CotrainError(f"Positions are whole numbers from 0, not {wanted}.", "Take them from a training batch.")
        samples, faults = TrainingSamples(self.mixture, self._plan()), FaultLog(self.mixture)
        candidates = [partial(samples.describe, position) for position in wanted]
        with self._prefetcher.turn():
            return self._collator([lone_sample(self.recipe, one, faults, self._stores) for one in candidates])

    def processor(self, dataset: int | str = 0) -> "Processor":
        """For serving the robot of one dataset, chosen by its index in the mixture or by name."""
        from cotrain.serving.processor import Processor  # numba, which a process with workers never needs

        return Processor(self.mixture.saved_processor(self.mixture.index_of(dataset)), self._collator.tokenizer)

    def state_dict(self) -> dict[str, Any]:
        """Where the stream stands, and every dataset's processor. Plain values, the same on every rank."""
        processors = {
            name: self.mixture.saved_processor(index).model_dump(mode="json")
            for index, name in enumerate(self.dataset_names)
        }
        tokenizer = pack_text(self._collator.tokenizer.definition)
        locations = {dataset.name: dataset.entry.location for dataset in self.mixture.datasets}
        kept = {
            "upright": self.mixture.upright,
            "locations": locations,
            "processors": processors,
            "tokenizer": tokenizer,
            **({"commits": dict(self.mixture.commits)} if self.mixture.commits else {}),
        }
        return self.cursor.bookmark(self.consumer).stored() | kept

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue with the very next sample, on any number of ranks, and with the state's statistics and ids."""
        bookmark = Bookmark.read(state_dict, SAVED_STATE)
        opened = self._opened.at(saved_commits(state_dict))
        continuation = self._continuation(state_dict, opened)
        before, self.cursor.fingerprint = self.cursor.fingerprint, continuation.fingerprint
        try:
            self.cursor.restore(replace(bookmark, fingerprint=continuation.saved_fingerprint))
        except CotrainError:
            self.cursor.fingerprint = before
            raise
        self._take(continuation)
        if opened is not self._opened:
            self.close()
            self._use(opened)

    def evaluate_with(self, state_dict: Mapping[str, Any]) -> None:
        """Take a checkpoint's statistics and ids, to evaluate its model on any data. The position stays."""
        continuation = self._continuation(state_dict, self._opened)
        if changes := differences(continuation.saved_fingerprint, continuation.fingerprint):
            log.warning("Evaluating with other data or settings than the checkpoint's (then -> now):%s", changes)
        self._take(continuation)

    def synchronize(self) -> None:
        """Take part in what other ranks do as they make their streams `together`, for a stream made earlier."""
        self._opened.take_part()
        self._check_ranks_agree()

    def close(self) -> None:
        """End the worker processes and free their memory. They start again if more is asked for."""
        self._ahead = None
        self._prefetcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}: {overview(self.recipe, self.mixture)}"

    def __getstate__(self) -> dict[str, Any]:
        with self._prefetcher.turn():
            return vars(self) | {"_ahead": None}

    def _use(self, opened: Opened) -> None:
        self._opened, self._stores, self._collator = opened, opened.stores, opened.collator
        self._faults = FaultLog(opened.mixture)
        self._prefetcher = Prefetcher(self.recipe, self._collator, self._faults, self._stores)
        self._plans: dict[tuple[Order, int], Plan] = {}

    def _continuation(self, state: Mapping[str, Any], opened: Opened) -> Continuation:
        current = self.mixture if opened is self._opened else opened.mixture
        with setting_up(self.recipe, leads=False):
            return Continuation.of(state, opened.mixture, current, opened.collator.tokenizer)

    def _take(self, continuation: Continuation) -> None:
        self.cursor.fingerprint, self._ahead = continuation.fingerprint, None
        with self._prefetcher.turn():
            self.mixture.become(continuation.mixture)
        for note in continuation.notes if continuation.notes != self._notes else ():  # Lightning loads a state twice
            log.warning("%s", note)
        self._notes = continuation.notes

    def _check_ranks_agree(self) -> None:
        check_ranks_agree({**self.cursor.fingerprint, **self._pacing})

    def _plan(self) -> Plan:
        if (key := (self.cursor.order, self.cursor.lanes(self.consumer))) not in self._plans:
            self._plans = {key: self.mixture.plan(*key)}
        return self._plans[key]

    def _samples_per_step(self) -> int:
        return self.batch_size * self.consumer.ranks.world_size * self.consumer.accumulation

    def _whereabouts(self) -> object:
        return self.position, self._plan(), self.consumer, os.getpid()  # a fork has none of its parent's threads

    def _deliveries(self) -> Generator[Delivery, None, None]:
        plan, ranks, pool = self._plan(), self.consumer.ranks, self._prefetcher.pool(self.consumer)
        ranks.check_current()
        apart = plan.lanes / self._samples_per_step()
        if self.cursor.order == "passes" and plan.windows_per_visit > 1 and apart < STEPS_APART:
            log.warning(
                "With %d lanes, a visit's windows are only %.3g optimizer steps apart, which slows learning. "
                "Set sampling.lanes to %d; a resumed run also needs `allow_changed_resume: true` for that.",
                *(plan.lanes, apart, STEPS_APART * self._samples_per_step()),
            )
        pool.forget()
        # A plan keeps what it last worked out, so each walk through the stream has its own.
        new_plan = partial(self.mixture.plan, self.cursor.order, plan.lanes)
        is_remote = reads_remotely(self.mixture)
        samples = RisingSamples(self.mixture, new_plan() if is_remote else plan)
        if self.mixture.stored_set:
            samples = StoredSamples(self.mixture, samples.plan, frame_budget_bytes(self.recipe, ranks.on_this_machine))
        bursts = Bursts.of(self.batch_size) if pool.samples_ahead and not is_remote else Bursts()
        batches = training_batches(samples, pool, self.position, ranks, self.batch_size, bursts)
        if is_remote:
            batches = fetched_ahead(batches, self.mixture, new_plan(), self.position, ranks, self.batch_size, pool)
        elif pool.samples_ahead:
            batches = in_bursts(map(described_now, batches), bursts.described)
        return self._prefetcher.deliveries(batches, self.consumer, burst=bursts.submitted, in_background=is_remote)


def pins(recipe: Mixture, *, on_cuda: bool) -> bool:
    """Whether batches go into pinned memory."""
    if recipe.pin_memory is True and not torch.cuda.is_available():
        raise CotrainError("`pin_memory: true` needs CUDA, which is not available.", "Set it to auto.")
    return on_cuda if recipe.pin_memory == "auto" else recipe.pin_memory
