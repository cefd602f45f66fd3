"""What a check reports."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Literal, Self

from cotrain.errors import CotrainError, listing
from cotrain.mixture.dataset import BoundDataset

Severity = Literal["error", "warning"]

EXCLUDE = "Fix the data, or leave the episodes out with `exclude_episodes`."
_JSON_KEYS = {"where": "place", "fix": "mend"}


@dataclass(frozen=True)
class Finding:
    severity: Severity  # an error would stop training or lose samples
    code: str
    dataset: str | None
    where: str
    message: str
    fix: str
    episodes: tuple[int, ...] = ()  # the dataset's own numbers
    labels: tuple[int | str, ...] = ()  # their names, where they have any

    @classmethod
    def about(
        cls, dataset: BoundDataset, episodes: Iterable[int], severity: Severity, code: str, message: str, fix: str
    ) -> Self:
        """`episodes` are as the index counts them; none means the whole dataset."""
        numbers = tuple(sorted({int(dataset.index.ids[episode]) for episode in episodes}))
        labels = tuple(dataset.episode_labels(numbers))
        where = f"episode{'s' * (len(numbers) > 1)} {listing(labels, 10)}" if numbers else dataset.entry.path
        return cls(severity, code, dataset.name, where, message, fix, numbers, labels)

    @classmethod
    def of_fault(cls, dataset: BoundDataset, episode: int, severity: Severity, code: str, fault: CotrainError) -> Self:
        return cls.about(dataset, [episode], severity, code, fault.cause, fault.advice or EXCLUDE)

    @classmethod
    def of_error(
        cls, error: CotrainError, code: str, dataset: str | None, where: str, severity: Severity = "error"
    ) -> Self:
        return cls(severity, code, dataset, where, error.cause, error.advice or "Fix what the message names.")

    def as_json(self) -> dict[str, object]:
        return {_JSON_KEYS.get(key, key): value for key, value in asdict(self).items() if key != "labels"}
