"""The ranks of a run: who they are, how they agree, and each one's share of the machine."""

import json
import logging
import math
import os
import re
import socket
import threading
import time
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil
import torch
import torch.distributed as dist

from cotrain.errors import CotrainError
from cotrain.limits import MIB
from cotrain.mixture.fingerprint import differences
from cotrain.recipe.mixture import Mixture

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_MEETING_S = 1.0  # how often ranks that are busy or waiting meet
_PATIENCE_S = 10.0  # for the next rank to come, where not all may
_POLL_S = 0.02

_MEMORY_SHARE = 0.25  # of a rank's: for the frame cache, and as much again for the workers themselves
_WORKER_BYTES = 256 * MIB  # a process and the canvases that it has in hand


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
    def of_process(cls, rank: int | None = None, world_size: int | None = None) -> Self:
        """Unless given: from the process group; else from the variables that torchrun sets; else alone."""
        launched = None
        if _has_group():
            launched = dist.get_rank(), dist.get_world_size()
        elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            launched = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        own, processes = launched or (0, 1)
        # Where no launcher says how many share the machine, assume one for each of its GPUs.
        assumed = min(max(processes, world_size or 1), torch.cuda.device_count() or processes)
        is_assumed = not launched and rank is None and world_size is None
        return cls(own if rank is None else rank, world_size or processes, _local_ranks() or assumed, is_assumed)

    def check_current(self) -> None:
        """Refuse to give every rank of a group that began later the same samples."""
        if self.is_assumed and group_size() > 1:
            raise CotrainError(
                f"This loader was made before the {group_size()} ranks were started, so each would get the "
                "same samples.",
                "Call trainer.fit(model, datamodule=data), or make the loader after init_process_group.",
            )


@dataclass(frozen=True)
class DistributedConfig:
    """Who takes the batches."""

    ranks: Ranks
    accumulation: int = 1  # batches in an optimizer step
    pinned: bool = False


def _local_ranks() -> int | None:
    """As torchrun, Open MPI or srun counts them. One task of srun may yet start a process for each GPU."""
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        if name in os.environ:
            return int(os.environ[name])
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))  # as in 8(x2),4
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = int(os.environ.get("SLURM_NODEID", 0))
    return by_node[node] if node < len(by_node) and by_node[node] > 1 else None


def all_ranks_come() -> bool:
    """Whether every rank of the process group calls this at about the same time. All that do get the same answer."""
    if group_size() == 1:
        return True
    arrivals, _ = _meet("set-up", {})
    if arrivals < group_size():
        log.warning(
            "Only %d of %d ranks are making a stream now, so each sets up for itself. Pass together=False if that is "
            "meant, or together=True to wait for the others.",
            *(arrivals, group_size()),
        )
    return arrivals == group_size()


def check_ranks_agree(meeting: str, own: Mapping[str, str]) -> None:
    """Ranks with different streams would overlap, or hang in validation. This compares those that come."""
    if group_size() == 1:
        return
    arrivals, difference = _meet(meeting, own)
    if difference:
        raise CotrainError(
            difference, "Give every rank the same recipe, seed, batch size, datasets, state and weights."
        )
    if arrivals == 1:
        log.warning(
            "No other rank began or changed this stream now, so the ranks were not compared. "
            "Every rank must load the same state and set the same weights."
        )


def _meet(purpose: str, facts: Mapping[str, str]) -> tuple[int, str]:
    """How many ranks came, and how their facts differ. It ends when all are there, or no more have come for a while.

    A collective call would hang a rank that is alone, so the ranks meet in the process group's key-value store.
    """
    rank, shared = dist.get_rank(), dist.distributed_c10d._get_default_store()
    meetings = dist.PrefixStore(f"cotrain/{purpose}", shared)
    number = meetings.compare_set("number", "", "0").decode()
    store = dist.PrefixStore(number, meetings)
    packed = b64encode(zlib.compress(json.dumps([rank, facts]).encode())).decode()
    first: tuple[int, Mapping[str, str]] = json.loads(
        zlib.decompress(b64decode(store.compare_set("facts", "", packed)))
    )
    (lower, its_facts), (higher, other_facts) = sorted([first, (rank, facts)], key=lambda pair: pair[0])
    if changes := differences(its_facts, other_facts):
        sides = f"rank {lower} -> rank {higher}"
        store.set("difference", f"Rank {higher} has another stream than rank {lower} ({sides}):{changes}\n")
    arrivals, deadline = store.add("arrivals", 1), time.monotonic() + _PATIENCE_S
    while arrivals < group_size() and time.monotonic() < deadline and not store.check(["outcome"]):
        time.sleep(_POLL_S)
        if (now := store.add("arrivals", 0)) > arrivals:
            arrivals, deadline = now, time.monotonic() + _PATIENCE_S
    agreed = int(store.compare_set("outcome", "", str(arrivals)))  # the first to give up decides for all
    meetings.compare_set("number", number, str(int(number) + 1))
    return agreed, store.get("difference").decode() if store.check(["difference"]) else ""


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


def worker_count(recipe: Mixture, ranks_on_this_machine: int, root: Path = Path("/")) -> int:
    if recipe.precomputed.latents:  # nothing is rendered
        return 0
    if recipe.num_workers and not hasattr(socket, "send_fds"):
        log.warning("This system cannot hand memory to worker processes, so samples are loaded in the training thread.")
        return 0
    if isinstance(recipe.num_workers, int):
        return recipe.num_workers
    own, launchers = _cores(os.getpid()), _cores(_launcher())
    # Ranks may each be bound to cores of their own, or all share those of their launcher.
    allotted = [int(os.environ.get("SLURM_CPUS_ON_NODE", 0)) or math.inf, *_cpu_quotas(root)]
    own_cores = min(len(own), min(len(own | launchers), *allotted) / ranks_on_this_machine)
    return max(1, min(math.ceil(own_cores), int(_spare_bytes(ranks_on_this_machine, root) // _WORKER_BYTES)))


def frame_cache_bytes(recipe: Mixture, ranks_on_this_machine: int, root: Path = Path("/")) -> float:
    setting = recipe.frame_cache_mb
    return _spare_bytes(ranks_on_this_machine, root) if setting == "auto" else setting * MIB


def _cores(process: int) -> set[int]:
    with suppress(AttributeError, OSError):  # the system binds no process, or hides this one
        return set(os.sched_getaffinity(process))
    return set(range(os.cpu_count() or 1)) if process == os.getpid() else set()


def _launcher() -> int:
    """The process that started the ranks: the nearest above this one that is not a script round this rank alone."""
    marks = {name: os.environ.get(name) for name in ("LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")}
    for parent in psutil.Process().parents() if any(marks.values()) else ():
        with suppress(psutil.Error):
            if all(parent.environ().get(name) == value for name, value in marks.items()):
                continue
        return parent.pid
    return os.getppid()


def _spare_bytes(ranks_on_this_machine: int, root: Path) -> float:
    limits = [
        int(words[0])
        for folder in _cgroups(root, "memory")
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
        if (words := _words(folder / name)) and words[0].isdecimal()
    ]
    return _MEMORY_SHARE * min([psutil.virtual_memory().total, *limits]) / ranks_on_this_machine


def _cpu_quotas(root: Path) -> Iterator[float]:
    """In cores."""
    for folder in _cgroups(root, "cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdecimal():
            yield int(words[0]) / int(words[1])


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, in version 1 or 2."""
    for line in _words(root / "proc/self/cgroup"):
        _, controllers, group = (*line.split(":", 2), "", "")[:3]
        if not controllers or controller in controllers.split(","):
            mount, own = root / "sys/fs/cgroup" / (controllers and controller), Path(group.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def _words(file: Path) -> list[str]:
    with suppress(OSError):  # most of these files are absent on any one system
        return file.read_text().split()
    return []
