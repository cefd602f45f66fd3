"""A remote folder that an address names."""

import json
from abc import abstractmethod
from dataclasses import dataclass

from cotrain.storage.folder import Kind
from cotrain.storage.remote import Remote


@dataclass(frozen=True)
class ObjectStore(Remote):
    """It can also be walked for a glob, and hold what cotrain derives. Each method makes one try."""

    @abstractmethod
    def list_entries(self, folder: str) -> dict[str, Kind]:
        """What is directly in a folder."""

    @abstractmethod
    def put(self, name: str, content: bytes) -> None:
        """Whole or not at all."""

    @abstractmethod
    def remove(self, name: str) -> None: ...

    def entries(self, folder: str) -> dict[str, Kind]:
        def listed() -> bytes:
            return json.dumps(self.list_entries(folder)).encode()

        return dict(json.loads(self.attempt(folder, lambda: self.answer_once(f"entries {folder}", listed))))
