"""The cores and memory that a rank really has, and the settings that follow from them."""

import logging
import math
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from cotrain.limits import MIB
from cotrain.recipe.mixture import Mixture

log = logging.getLogger(__name__)

_MEMORY_SHARE = 0.25  # of a rank's: for the frame cache, and as much again for the workers themselves
_WORKER_BYTES = 256 * MIB  # a process and the canvases that it has in hand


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
