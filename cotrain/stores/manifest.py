"""What a store says of itself: what made it, and from which settings."""

from collections.abc import Mapping
from typing import Literal

from cotrain.artifacts.versions import check_version
from cotrain.errors import CotrainError
from cotrain.mixture.fingerprint import differences
from cotrain.recipe.section import Section
from cotrain.sampling.windows import StoredSet
from cotrain.storage.file import Storage
from cotrain.storage.json_files import read_json

MANIFEST = "manifest.json"
Kind = Literal["text", "latents"]
Facts = dict[str, str]  # by name, as `differences` compares them


class EncoderIdentity(Section):
    name: str  # a hub name, an absolute path, or module:callable
    weights: str | None = None  # a digest of its files, if it has any
    precision: str | None = None
    facts: Facts = {}  # noqa: RUF012 - what an encoder of the user's own says of itself

    def __str__(self) -> str:
        own = [f"{key} {value}" for key, value in sorted(self.facts.items())]
        details = ", ".join(filter(None, [self.weights and f"weights {self.weights[:8]}", self.precision, *own]))
        return f"{self.name} ({details})" if details else self.name

    @property
    def fact(self) -> str:
        """The same wherever its files lie."""
        return self.weights or str(self)


class Manifest(Section):
    format: Literal["cotrain.store"] = "cotrain.store"
    version: Literal[2] = 2
    kind: Kind
    encoder: EncoderIdentity
    facts: Facts
    datasets: dict[str, Facts] = {}  # noqa: RUF012 - pydantic copies it
    every: int = 1
    augmentations: int = 0
    late_starts: bool = True  # whether short spans have them
    augmentation_facts: Facts | None = None  # from the first run that stored any

    @property
    def stored_set(self) -> StoredSet:
        return StoredSet(self.every, self.augmentations, self.late_starts)


def read_manifest(storage: Storage, kind: Kind) -> Manifest | None:
    if not storage.has(MANIFEST):
        return None
    stored = read_json(file := storage.file(MANIFEST))
    check_version(stored, "cotrain.store", file, newest=2)
    if stored["version"] == 1:
        stored |= {"version": 2, "late_starts": False}
    manifest = Manifest.parse(stored, file)
    if manifest.kind != kind:
        raise CotrainError(
            f"is a store of {manifest.kind}, not of {kind}.", "Give each a folder of its own.", file=storage.location
        )
    return manifest


def refuse_changes(storage: Storage, what: str, stored: Mapping[str, str], current: Mapping[str, str]) -> None:
    if changes := differences(stored, current):
        raise stale(storage, what, changes)


def stale(storage: Storage, what: str, changes: str) -> CotrainError:
    """For a change that spoils every entry."""
    return CotrainError(
        f"the store is stale: it was made with {what} (then -> now):{changes}\n",
        "Undo the change, or run `cotrain precompute` into a new folder.",
        file=storage.location,
    )
