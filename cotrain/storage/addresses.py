"""From a path or an address to its storage."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from cotrain.errors import CotrainError
from cotrain.output import write_atomically
from cotrain.storage.file import Storage
from cotrain.storage.folder import Folder
from cotrain.storage.retrying import patiently
from cotrain.storage.store import Store

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}


def is_remote(address: str) -> bool:
    return "://" in address


def storage_at(address: str, retry_seconds: float) -> Storage:
    """The folder need not exist yet. A remote one asks the store every question, until it is `opened`."""
    if is_remote(address):
        return store_at(address, retry_seconds)
    return Folder(str(Path(address).absolute()), retry_seconds)


def store_at(address: str, retry_seconds: float) -> Store:
    scheme, _, rest = address.partition("://")
    if extra := _EXTRAS.get(scheme.lower()):
        try:
            from cotrain.storage.bucket import Bucket
        except ModuleNotFoundError as error:
            advice = f'Run `pip install "cotrain[{extra}]"`.'
            raise CotrainError(f"reading it needs {error.name}.", advice, file=address) from None
        return Bucket(f"{scheme.lower()}://{rest.rstrip('/')}", retry_seconds)
    from cotrain.storage.file_systems import FileSystem

    return FileSystem(f"{scheme}://{rest.rstrip('/')}", retry_seconds)


def write_file(address: str, name: str, content: bytes, retry_seconds: float) -> None:
    """Whole or not at all. It is for what cotrain derives, and never for a dataset."""
    storage, path = storage_at(address, retry_seconds), Path(address, name)
    if isinstance(storage, Store):
        _change(storage, name, partial(storage.ask, partial(storage.put, name, content)))
    else:
        by_way_of = path.with_name(f".{path.name}.{secrets.token_hex(8)}.partial")
        _change(storage, name, partial(write_atomically, path, content, by_way_of=by_way_of))


def delete_file(address: str, name: str, retry_seconds: float) -> None:
    """If it is there."""
    storage = storage_at(address, retry_seconds)

    def delete() -> None:
        with suppress(FileNotFoundError):
            storage.ask(partial(storage.remove, name)) if isinstance(storage, Store) else Path(address, name).unlink()

    _change(storage, name, delete)


def _change(storage: Storage, name: str, action: Callable[[], None]) -> None:
    patiently(action, storage.file(name), storage.patience_s, doing="writing")
