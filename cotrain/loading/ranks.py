"""Which slice of the stream this process takes, and doing work on one rank for all."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch.distributed as dist

from cotrain.errors import CotrainError

Result = TypeVar("Result")


@dataclass(frozen=True)
class Ranks:
    """Data-parallel rank and size."""

    rank: int = 0
    world_size: int = 1
    on_this_machine: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise CotrainError(f"Rank {self.rank} is not one of {self.world_size}. Ranks count from 0.")

    @classmethod
    def of_process(cls) -> Self:
        """From the process group; else from the variables that torchrun sets; else alone."""
        local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if _has_group():
            return cls(dist.get_rank(), dist.get_world_size(), local)
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), local)
        return cls()


def on_first_rank(run: Callable[[], Result]) -> Result:
    """Rank 0's result, or its error, on every rank. Every rank of the process group must call this."""
    if not _has_group() or dist.get_world_size() == 1:
        return run()
    outcome: list[Any] = [None, None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = run()
        except CotrainError as error:
            outcome[1] = str(error)
    dist.broadcast_object_list(outcome, src=0)
    if outcome[1] is not None:
        raise CotrainError(outcome[1])
    return outcome[0]


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()
