"""A remote folder that an address names."""

from abc import abstractmethod
from dataclasses import dataclass

from cotrain.storage.folder import Kind
from cotrain.storage.remote import Remote


@dataclass(frozen=True)
class Store(Remote):
    """It can also be walked for a glob, and hold what cotrain derives. Each method makes one try."""

    @abstractmethod
    def list_entries(self, folder: str) -> dict[str, Kind]:
        """What is directly in a folder."""

    @abstractmethod
    def put(self, name: str, content: bytes) -> None:
        """Whole or not at all."""

    @abstractmethod
    def remove(self, name: str) -> None: ...
