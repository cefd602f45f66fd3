"""CotrainStream: the endless stream of training batches, with no trainer."""

import logging
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING, Any, Self, SupportsFloat, SupportsIndex
from uuid import uuid4

import torch

from cotrain.arrays import as_finite, flattened
from cotrain.artifacts.state import STATE_KEY, STATE_VERSION, pack_text, saved_commits
from cotrain.cache import digest
from cotrain.errors import CotrainError, DataFault, listing
from cotrain.loader.distributed import (
    DistributedConfig,
    Ranks,
    all_ranks_come,
    check_ranks_agree,
    on_first_rank,
    worker_count,
)
from cotrain.loader.metrics import FaultLog, LoaderMetrics
from cotrain.loader.prefetch import Delivery, Prefetcher
from cotrain.loader.resume import ResumedState
from cotrain.loader.sample import SampleLoader
from cotrain.loader.set_up import SetUp
from cotrain.loader.validation import EvaluationLoader, action_errors, validation_groups
from cotrain.mixture.entries import setting_up
from cotrain.mixture.fine_tuning import load_recipe
from cotrain.mixture.mixture import changed_weights, overview
from cotrain.recipe.loading import MixtureLike, load_mixture
from cotrain.recipe.mixture import Mixture
from cotrain.samples.collate import Batch
from cotrain.sampling.sampler import Phase, SampleIndex, Sampler

if TYPE_CHECKING:
    from cotrain.serving.processor import Processor

log = logging.getLogger(__name__)


class CotrainStream(Iterator[Batch]):
    """One rank's training batches, without end. Leaving a loop and starting another goes on where it stopped.

    Args:
        recipe: A recipe file, a dataset folder, hf://owner/name, or the recipe's keys.
        rank, world_size: Of data parallelism. By default from the process group, or from torchrun's variables.
        accumulation: The batches in one optimizer step, to which `batches_per_epoch` is rounded.
        together: Whether every rank of the process group makes its stream now, so that they set up once for all. By
            default they do if all come within seconds, and neither `rank` nor `world_size` is given.
        state: A `state_dict` to go on from. Unlike loading it afterwards, this opens no newer commit of a hub dataset.
        overrides: Top-level recipe keys, such as `batch_size`.

    Attributes:
        position: Of the next training sample: how many all ranks together have taken.
        restored_position: Of the state last loaded, or 0.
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
        self.recipe: Mixture = load_recipe(recipe, overrides)
        ranks = Ranks.of_process(rank, world_size)
        self._distributed = DistributedConfig(ranks, accumulation, pins(self.recipe))
        # Streams are compared where they meet. One that is meant to be alone meets none.
        self._meeting = None if together is False else "streams"
        if together is None:
            together = rank is None and world_size is None and all_ranks_come()
        opened = SetUp.of(self.recipe, saved_commits(state or {}), together=together)
        self.mixture = replace(opened.mixture)  # which a loaded state changes in place
        self._use(opened)
        self.position = self.restored_position = 0
        self.metrics, self._fingerprint, self._sampler = LoaderMetrics(), opened.fingerprint, self.mixture.sampler()
        self._ahead: tuple[object, Iterator[Delivery]] | None = None  # what it was begun for, and it
        self._state_digest = ""  # of the state last loaded
        self._notes: list[str] = []  # on that state
        self._is_compared = False  # with the other ranks' streams, since it was last changed
        self._process = os.getpid()  # a fork, such as a DataLoader's worker, is no rank
        if together:
            self._meet_the_other_ranks()
        if state:
            self.load_state_dict(state)

    def __next__(self) -> Batch:
        began = time.perf_counter()
        with self._prefetcher.lock():
            self._sampler = self._batched()
            ahead, self._ahead = self._ahead, None  # after an error, the same batch is tried again
            deliveries = ahead[1] if ahead and ahead[0] == self._whereabouts() else self._deliveries()
            del ahead  # which drops what was queued for another position or other weights
            delivery = next(deliveries)
            self.position += self.batch_size * self._distributed.ranks.world_size
            self._ahead = self._whereabouts(), deliveries
        self.metrics.count(delivery.samples)
        self.metrics.skips += delivery.replaced
        self.metrics.waiting_s += time.perf_counter() - began
        return delivery.batch

    @property
    def dataset_names(self) -> list[str]:
        """In the order of `dataset_index`."""
        return [dataset.name for dataset in self.mixture.datasets]

    @property
    def passes(self) -> dict[str, float]:
        """By dataset: the passes over it that all ranks together have made."""
        progress = zip(
            self.dataset_names, self._batched().taken(self.position), self.mixture.training_starts, strict=True
        )
        return {name: taken / max(starts.steps, 1) for name, taken, starts in progress}

    @property
    def distributed(self) -> DistributedConfig:
        """The rank that takes the batches, and how it does."""
        return self._distributed

    def configure(self, distributed: DistributedConfig | None = None, *, batch_size: int | None = None) -> None:
        """For a trainer that settles these late. They hold from the next batch."""
        self._distributed = distributed or self._distributed
        if batch_size not in (None, self.recipe.batch_size):
            self.recipe = load_mixture(self.recipe, {"batch_size": batch_size})

    @property
    def batch_size(self) -> int:
        """For this rank."""
        return self.recipe.rank_batch_size(self._distributed.ranks.world_size)

    @property
    def batches_per_epoch(self) -> int:
        """The epoch that the recipe sets, for a loop that wants one. Passes are rounded up to whole optimizer steps."""
        if self.recipe.passes_per_epoch is None:
            return self.recipe.batches_per_epoch
        weighted = zip(self.mixture.training_starts, self.mixture.mean_shares, strict=True)
        samples = self.recipe.passes_per_epoch * sum(starts.steps for starts, share in weighted if share)
        samples_per_step = self.batch_size * self._distributed.ranks.world_size * self._distributed.accumulation
        return math.ceil(samples / samples_per_step) * self._distributed.accumulation

    @property
    def num_workers(self) -> int:
        return worker_count(self.recipe, self._distributed.ranks.on_this_machine)

    def set_weights(self, weights: Mapping[str, SupportsFloat]) -> None:
        """Give datasets other weights, by name, from the next batch on. Every rank must make the same call.

        A dataset that is not named keeps its weight or schedule. Each goes on with its pass, and the state holds the
        change.
        """
        changes = {self.mixture.index_of(name): weight for name, weight in weights.items()}
        with self._prefetcher.lock():
            current = self._sampler.phases[-1].weights
            schedules = changed_weights(self.mixture.datasets, current, changes, self.position)
            for index in changes if self._opened.stores.latents else ():
                if any(schedules[index].values()) and not self.mixture.mean_shares[index]:
                    raise CotrainError(
                        f"{self.dataset_names[index]} has weight 0 in the recipe, so its windows are not stored.",
                        "Give it a `weight` there, and run `cotrain precompute latents` again.",
                    )
            if schedules != list(current):
                self._sampler, self._is_compared = self._batched().reweighted(self.position, schedules), False

    def seek(self, position: SupportsIndex) -> None:
        """Make this the position of the next batch. Weights that were set beyond it hold from it."""
        [position] = _positions(position)
        with self._prefetcher.lock():
            latest = self._sampler.phases[-1]
            if position < min(latest.position, self.position):
                self._sampler = self._sampler.reweighted(position, latest.weights)
            self.position = position

    def validation_loaders(self, distributed: DistributedConfig | None = None) -> list[EvaluationLoader]:
        """An iterable of this rank's batches for each dataset, or each entry, that has held-out episodes."""
        return [
            EvaluationLoader(self.mixture, self._prefetcher, distributed or self._distributed, name, datasets)
            for name, datasets in validation_groups(self.mixture).items()
        ]

    def sample(self, dataset: int | str = 0, episode: int | str = 0, start: int = 0) -> Batch:
        """One window in evaluation mode, as a batch of one. `episode` is the dataset's own number, or its name.

        It always has `images`, and also `latents` if a store holds just these pictures.
        """
        number, latents = self.mixture.index_of(dataset), self._opened.stores.latents
        bound = self.mixture.datasets[number]
        index = SampleIndex(number, bound.episode_numbered(episode), int(start))
        length = bound.index.lengths[index.episode]
        if not 0 <= start < length:
            raise CotrainError(
                f"{bound.name}: episode {episode} has {length} rows.", f"Choose a start below that, not {start}."
            )
        with self._prefetcher.lock():
            try:
                sample = self._prefetcher.faults.checked(SampleLoader(self.mixture).load_exactly(index))
                return self._opened.collator([sample | (latents.tensors_if_stored(index) if latents else {})])
            except DataFault as fault:
                raise fault.within(f"{bound.name}, episode {episode}") from None

    def sample_at(self, positions: SupportsIndex | Iterable[SupportsIndex]) -> Batch:
        """The training samples at these positions, exactly as the run gets them."""
        load, faults = self._prefetcher.loader.load_sample, FaultLog(self.mixture)
        with self._prefetcher.lock():
            indices = list(map(self._batched().__getitem__, _positions(positions)))
            if len(shapes := set(map(self.mixture.shape_of, indices))) > 1:
                cause = f"These positions have the shapes {listing(sorted(shapes))}."
                raise CotrainError(cause, "Ask for one at a time, or for those of one batch.")
            return self._opened.collator([faults.checked(load(index)) for index in indices])

    def action_errors(self, predicted: torch.Tensor, batch: Batch) -> dict[str, torch.Tensor]:
        """How far predicted actions, shaped as the batch's, are from the recorded ones in each robot's own units.

        By part, float32 [B]: the mean absolute error, or for a rotation the mean angle in radians. It is NaN for a
        sample that has no such part.
        """
        given = as_finite(predicted, "predicted")
        if given.shape != batch["action"].shape:
            raise CotrainError(f"predicted: shape {list(given.shape)}.", f"Pass {list(batch['action'].shape)}.")
        with self._prefetcher.lock():
            errors = action_errors(self.mixture, given, batch)
        return {name: torch.from_numpy(values).to(batch["action"].device) for name, values in errors.items()}

    def processor(self, dataset: int | str = 0) -> "Processor":
        """For serving the robot of one dataset, chosen by its index in the mixture or by name."""
        from cotrain.serving.processor import Processor  # numba, which a process with workers never needs

        return Processor(self.mixture.saved_processor(self.mixture.index_of(dataset)), self._opened.collator.tokenizer)

    def state_dict(self) -> dict[str, Any]:
        """Where the stream stands, and every dataset's processor. Plain values, the same on every rank."""
        processors = {
            name: self.mixture.saved_processor(index).model_dump(mode="json")
            for index, name in enumerate(self.dataset_names)
        }
        return {
            "format": STATE_KEY,
            "version": STATE_VERSION,
            "position": self.position,
            "phases": [phase.stored() for phase in self._sampler.phases],
            **({"progress": self._progress().stored()} if self.recipe.batching == "by_shape" else {}),
            "fingerprint": dict(self._fingerprint),
            "locations": {dataset.name: dataset.entry.location for dataset in self.mixture.datasets},
            "picked_by_number": {dataset.name: dict(dataset.picked_by_number) for dataset in self.mixture.datasets},
            "holds_out_by_number": self.mixture.holds_out_by_number,
            "processors": processors,
            "tokenizer": pack_text(self._opened.collator.tokenizer.definition),
            **({"commits": dict(self.mixture.commits)} if self.mixture.commits else {}),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue with the very next sample, on any number of ranks, and with the state's statistics and ids."""
        opened = self._opened.at(saved_commits(state_dict))
        continuation = self._continuation(state_dict, opened)
        changes = continuation.changes
        if changes and not self.recipe.allow_changed_resume:
            raise CotrainError(
                f"The checkpoint was made with another stream (then -> now):{changes}\n",
                "Undo the change; or set `allow_changed_resume: true` to go on from the same position "
                "with the new stream.",
            )
        self._take(continuation, [f"Resuming with another stream (then -> now):{changes}"] if changes else [])
        if opened is not self._opened:
            self._use(opened)
        self.position = self.restored_position = continuation.position
        self._sampler = continuation.sampler

    def evaluate_with(self, state_dict: Mapping[str, Any]) -> None:
        """Take a checkpoint's statistics and ids, to evaluate its model on any data. The position stays."""
        continuation = self._continuation(state_dict, self._opened)
        note = f"Evaluating with other data or settings than the checkpoint's (then -> now):{continuation.changes}"
        self._take(continuation, [note] if continuation.changes else [])

    def synchronize(self) -> None:
        """Take part in what other ranks do as they make their streams `together`, for a stream made earlier."""
        self._opened.take_part()
        self._meet_the_other_ranks()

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
        with self._prefetcher.lock():
            return vars(self) | {"_ahead": None}

    def _use(self, opened: SetUp) -> None:
        self._opened = opened
        loader = SampleLoader(self.mixture, opened.stores.latents)
        self._prefetcher = Prefetcher(loader, opened.collator, opened.stores.text)

    def _continuation(self, state: Mapping[str, Any], opened: SetUp) -> ResumedState:
        current = self.mixture if opened is self._opened else opened.mixture
        with setting_up(self.recipe, leads=False):
            return ResumedState.of(state, opened.mixture, current, opened.collator.tokenizer)

    def _take(self, continuation: ResumedState, notes: list[str]) -> None:
        with self._prefetcher.lock():
            self.close()  # the workers have the old statistics
            self.mixture.become(continuation.mixture)
        self._fingerprint, self._state_digest, self._is_compared = continuation.fingerprint, continuation.origin, False
        notes = [*notes, *continuation.notes]
        for note in notes if notes != self._notes else ():  # a trainer may load a state twice
            log.warning("%s", note)
        self._notes = notes

    def _meet_the_other_ranks(self) -> None:
        """Under a name of this stream's own, so that no rank's other stream is taken for it."""
        self._meeting, self._process, self._is_compared = on_first_rank(lambda: uuid4().hex), os.getpid(), False
        check_ranks_agree(self._meeting, self._facts())

    def _facts(self) -> dict[str, str]:
        """What all ranks must share: the fingerprint, and the settings that only a resumed run may change."""
        recipe = self.recipe
        settings = {
            "batch_size": None if recipe.global_batch_size else recipe.batch_size or 1,
            "accumulation": self._distributed.accumulation,
            **recipe.model_dump(include={"global_batch_size", "batches_per_epoch", "passes_per_epoch", "validation"}),
        }
        return self._fingerprint | {key: str(value) for key, value in flattened(settings).items()}

    def _batched(self) -> Sampler:
        """It is kept only once a batch is taken, as a trainer may settle the ranks after a state is loaded."""
        return self._sampler.for_batches(self.position, self.batch_size * self._distributed.ranks.world_size)

    def _progress(self) -> Phase:
        """What a run with other datasets needs to know, since it cannot replay this one's shapes."""
        sampler = self._batched()
        return sampler.reweighted(self.position, sampler.phases[-1].weights).phases[-1]

    def _whereabouts(self) -> object:
        return self.position, self._sampler, self._distributed, self.batch_size, os.getpid()

    def _deliveries(self) -> Iterator[Delivery]:
        sampler, ranks, size = self._sampler, self._distributed.ranks, self.batch_size
        ranks.check_current()
        if self._meeting and ranks.world_size > 1 and not self._is_compared and self._process == os.getpid():
            progress = {
                "world_size": str(ranks.world_size),
                "position": str(self.position),
                "weights": digest(sampler.phases[-1].stored()),
                "loaded state": self._state_digest,
            }
            check_ranks_agree(self._meeting, self._facts() | progress)
            self._is_compared = True
        firsts = count(self.position + ranks.rank * size, size * ranks.world_size)
        batches = ([sampler[position] for position in range(first, first + size)] for first in firsts)
        return self._prefetcher.deliveries(batches, self._distributed)


def _positions(given: SupportsIndex | Iterable[SupportsIndex]) -> list[int]:
    listed = given if hasattr(given, "shape") or not isinstance(given, Iterable) else list(given)
    positions = torch.as_tensor(listed).reshape(-1).tolist()
    if not positions or not all(type(position) is int and position >= 0 for position in positions):
        raise CotrainError(f"Positions are whole numbers from 0, not {positions}.", "Take them from a training batch.")
    return positions


def pins(recipe: Mixture, *, on_cuda: bool = True) -> bool:
    """Whether batches go into pinned memory; under `auto`, once CUDA is in use."""
    if recipe.pin_memory is True and not torch.cuda.is_available():
        raise CotrainError("`pin_memory: true` needs CUDA, which is not available.", "Set it to auto.")
    return on_cuda if recipe.pin_memory == "auto" else recipe.pin_memory
