"""Describe the coming samples many at a time.

A training step leaves none of this code in the processor's caches, so a sample that is described on its own takes the
loop twice as long as one of many.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from cotrain.errors import Outage
from cotrain.render.process import UNPICKLABLE
from cotrain.samples.describing import Description
from cotrain.stream.requests import Candidates, described

SAMPLES_IN_A_BURST = 32


def in_bursts(batches: Iterable[Sequence[Candidates]]) -> Iterator[list[Candidates]]:
    """The same endless batches, with their samples described. The first bursts are short, to get the workers going."""
    burst: list[list[Candidates]] = []
    given = 0
    try:
        for batch in batches:
            burst.append([_described_now(candidates) for candidates in batch])
            if (samples := sum(map(len, burst))) >= min(given, SAMPLES_IN_A_BURST):
                given += samples
                while burst:
                    yield burst.pop(0)
    except Outage:
        yield from burst  # so that the run gets as far as it would without bursts
        raise


def _described_now(candidates: Candidates) -> Candidates:
    first = described(candidates, attempt=0)
    if isinstance(first, Description):
        with suppress(*UNPICKLABLE):  # reported when it is sent
            _ = first.shot.pickled

    def candidate(attempt: int) -> Description:
        if attempt:
            return candidates(attempt)
        if isinstance(first, Exception):
            raise first
        return first

    return candidate
