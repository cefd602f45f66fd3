"""Describe and submit the coming samples many at a time.

A training step leaves none of this code in the processor's caches, so a sample that is described on its own takes the
loop twice as long as one of many. Waking a worker is dear too, and a burst wakes it once.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, Self, TypeVar

from cotrain.errors import Outage
from cotrain.render.process import UNPICKLABLE
from cotrain.samples.describing import Description
from cotrain.stream.requests import Candidates, described

Batch = TypeVar("Batch")

_SAMPLES_DESCRIBED = 32
_SAMPLES_SUBMITTED = 8  # fewer, as each takes a canvas


class Bursts(NamedTuple):
    """The batches in each kind of burst."""

    described: int = 1
    submitted: int = 1

    @classmethod
    def of(cls, batch_size: int) -> Self:
        return cls(math.ceil(_SAMPLES_DESCRIBED / batch_size), math.ceil(_SAMPLES_SUBMITTED / batch_size))


def in_bursts(batches: Iterable[Batch], most: int) -> Iterator[Batch]:
    """The same batches, taken `most` at a time. The first bursts are shorter, to get the workers going."""
    burst: list[Batch] = []
    given = 0
    try:
        for batch in batches:
            burst.append(batch)
            if len(burst) >= min(given, most):
                given += len(burst)
                while burst:
                    yield burst.pop(0)
    except Outage:
        yield from burst  # so that the run gets as far as it would without bursts
        raise
    yield from burst


def described_now(batch: Sequence[Candidates]) -> list[Candidates]:
    return [_described_now(candidates) for candidates in batch]


def _described_now(candidates: Candidates) -> Candidates:
    first = described(candidates, attempt=0)
    if isinstance(first, Description) and first.shot.tracks:  # stored latents need no worker
        with suppress(*UNPICKLABLE):  # reported when it is sent
            _ = first.shot.pickled

    def candidate(attempt: int) -> Description:
        if attempt:
            return candidates(attempt)
        if isinstance(first, Exception):
            raise first
        return first

    return candidate
