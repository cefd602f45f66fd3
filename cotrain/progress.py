"""Show how far long work has come."""

import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger(__name__)

Item = TypeVar("Item")
_LINE_EVERY_S = 60

_terminal = threading.Lock()  # datasets are opened side by side, and two bars would overwrite each other


def progress_bar() -> Progress:
    """It shows on a terminal's standard error, and nowhere else."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    return Progress(*columns, console=Console(stderr=True), transient=True, disable=not _is_on_terminal())


def tracked(items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    if not _is_on_terminal() or not _terminal.acquire(blocking=False):
        yield from items
        return
    try:
        with progress_bar() as bar:
            yield from bar.track(items, total, description=description)
    finally:
        _terminal.release()


def tracked_or_logged(items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    """For work that takes hours, often as a batch job: with no terminal, it logs a line a minute."""
    began = logged = time.monotonic()
    for done, item in enumerate(tracked(items, description, total), start=1):
        yield item
        if not _is_on_terminal() and ((now := time.monotonic()) - logged > _LINE_EVERY_S or done in (1, total)):
            logged, minutes = now, (now - began) * (total / done - 1) / 60
            log.info("%s: %s of %s batches, about %.0f min left.", description, f"{done:,}", f"{total:,}", minutes)


def _is_on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()
