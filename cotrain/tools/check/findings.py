"""What a check reports."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

from cotrain.errors import CotrainError, listing
from cotrain.loading.source import Source

Severity = Literal["error", "warning"]

EXCLUDE = "Mend the data, or leave the episodes out with `exclude_episodes`."


@dataclass(frozen=True)
class Finding:
    severity: Severity  # an error would stop training or lose samples
    code: str
    dataset: str | None
    place: str
    message: str
    mend: str
    episodes: tuple[int, ...] = ()  # the dataset's own numbers

    @classmethod
    def about(
        cls, source: Source, episodes: Iterable[int], severity: Severity, code: str, message: str, mend: str
    ) -> Self:
        """`episodes` are places in the index; none means the whole dataset."""
        numbers = tuple(sorted({int(source.reader.index.ids[episode]) for episode in episodes}))
        place = f"episode{'s' * (len(numbers) > 1)} {listing(numbers, 10)}" if numbers else source.member.path
        return cls(severity, code, source.name, place, message, mend, numbers)

    @classmethod
    def of_error(
        cls, error: CotrainError, code: str, dataset: str | None, place: str, severity: Severity = "error"
    ) -> Self:
        return cls(severity, code, dataset, place, *cause_and_mend(str(error)))


def cause_and_mend(message: str) -> tuple[str, str]:
    """Every error's last sentence is its mend."""
    cause, _, mend = message.rpartition(". ")
    return (f"{cause}.", mend) if cause else (message, "Mend what the message names.")
