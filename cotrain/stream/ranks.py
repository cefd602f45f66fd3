"""Which slice of the stream this process takes, and doing work on one rank for all."""

import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from cotrain.arrays import flattened
from cotrain.errors import CotrainError
from cotrain.mixture.fingerprint import differences
from cotrain.recipe.mixture import Mixture

Result = TypeVar("Result")

_MEETING_S = 1.0  # how often ranks that are busy or waiting meet


@dataclass(frozen=True)
class Ranks:
    """Data-parallel rank and size."""

    rank: int = 0
    world_size: int = 1
    on_this_machine: int = 1
    is_assumed: bool = False  # nothing said that there are others, but a process group may yet be started

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise CotrainError(f"Rank {self.rank} is not one of {self.world_size}.", "Ranks count from 0.")

    @classmethod
    def of_process(cls) -> Self:
        """From the process group; else from the variables that torchrun sets; else alone."""
        if _has_group():
            rank, size = dist.get_rank(), dist.get_world_size()
        elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        else:
            return cls(is_assumed=True)
        # Only torchrun says how many share the machine. Else assume one for each of its GPUs.
        return cls(rank, size, int(os.environ.get("LOCAL_WORLD_SIZE", min(size, torch.cuda.device_count() or size))))

    def overridden(self, rank: int | None, world_size: int | None) -> Self:
        if rank is None and world_size is None:
            return self
        rank = self.rank if rank is None else rank
        return replace(self, rank=rank, world_size=world_size or self.world_size, is_assumed=False)

    def check_current(self) -> None:
        """Refuse to give every rank of a group that began later the same samples."""
        if self.is_assumed and group_size() > 1:
            raise CotrainError(
                f"This loader was made before the {group_size()} ranks were started, so each would get the "
                "same samples.",
                "Call trainer.fit(model, datamodule=data), or make the loader after init_process_group.",
            )


@dataclass(frozen=True)
class Consumer:
    """Who takes the batches."""

    ranks: Ranks
    accumulation: int = 1  # batches in an optimizer step
    pinned: bool = False


def pacing(recipe: Mixture, accumulation: int) -> dict[str, str]:
    """The settings that a resumed run may change, but that all ranks of a run must share."""
    settings = {
        "batch_size": None if recipe.global_batch_size else recipe.batch_size or 1,
        "global_batch_size": recipe.global_batch_size,
        "sampling.order": recipe.sampling.order,
        "sampling.lanes": recipe.sampling.lanes,
        "accumulation": accumulation,  # which `lanes: auto` follows
        "batches_per_epoch": recipe.batches_per_epoch,
        "passes_per_epoch": recipe.passes_per_epoch,
        "validation": recipe.validation.model_dump(),
    }
    return {key: str(value) for key, value in flattened(settings).items()}


def check_ranks_agree(own: Mapping[str, str]) -> None:
    """Ranks with different streams would overlap, or hang in validation. Every rank must call this."""
    for rank, changes in enumerate(from_every_rank(differences(on_first_rank(lambda: own), own))):
        if changes:
            raise CotrainError(
                f"Rank {rank} has another stream than rank 0 (rank 0 -> rank {rank}):{changes}\n",
                "Give every rank the same recipe, seed, batch size and datasets.",
            )


def on_first_rank(run: Callable[[], Result]) -> Result:
    """Rank 0's result, or its error, on every rank. Every rank of the process group must call this."""
    if group_size() == 1:
        return run()
    outcome: list[Any] = [None, None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = run()
        except CotrainError as error:
            outcome[1] = error
        except Exception as error:  # the others would wait for as long as this process lives
            dist.broadcast_object_list([None, _for_other_ranks(error)], src=0)
            raise
    dist.broadcast_object_list(outcome, src=0)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def on_every_rank(run: Callable[[], None]) -> None:
    """Each rank's own work, however long it takes. The first error is raised on all. Every rank must call this.

    The work runs on a thread while the ranks keep meeting, as a rank that waited for hours in one collective would be
    ended by the process group's timeout.
    """
    failures: list[BaseException] = []

    def work() -> None:
        try:
            run()
        except BaseException as error:  # noqa: BLE001 - raised below
            failures.append(error)

    thread = threading.Thread(target=work, name="cotrain set-up", daemon=True)
    thread.start()
    while True:
        thread.join(_MEETING_S)
        if not any(from_every_rank(thread.is_alive())):
            break
    told = from_every_rank([_for_other_ranks(error) for error in failures])
    if errors := failures or [error for errors in told for error in errors]:
        raise errors[0]


def _for_other_ranks(error: BaseException) -> CotrainError:
    rank = dist.get_rank()
    if isinstance(error, CotrainError):
        return error.within(f"Rank {rank}") if rank else error
    return CotrainError(f"Rank {rank} failed with {error!r}.", "Its traceback has the cause.")


def from_every_rank(value: Result) -> list[Result]:
    """Each rank's value, on every rank. Every rank of the process group must call this."""
    values = [value] * group_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def group_size() -> int:
    return dist.get_world_size() if _has_group() else 1


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()
