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

_MEMORY_SHARE = 0.25  # of a rank's: for decoded frames, and as much again for the workers themselves
_WORKER_BYTES = 256 * MIB  # a process and the canvases that it has in hand


def worker_count(recipe: Mixture, ranks_on_this_machine: int, root: Path = Path("/")) -> int:
    if recipe.precomputed.latents:  # nothing is rendered
        return 0
    if recipe.num_workers and not hasattr(socket, "send_fds"):
        log.warning("This system cannot hand memory to worker processes, so samples are loaded in the training thread.")
        return 0
    if isinstance(recipe.num_workers, int):
        return recipe.num_workers
    cores = os.cpu_count() or 1
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    own_cores = min(usable, min([cores, *_cpu_quotas(root)]) / ranks_on_this_machine)
    return max(1, min(math.ceil(own_cores), int(_spare_bytes(ranks_on_this_machine, root) // _WORKER_BYTES)))


def frame_budget_bytes(recipe: Mixture, ranks_on_this_machine: int, root: Path = Path("/")) -> float:
    setting = recipe.visit_memory_mb
    return _spare_bytes(ranks_on_this_machine, root) if setting == "auto" else setting * MIB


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
