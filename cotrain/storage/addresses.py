"""From a path or an address to its storage."""

import glob
import posixpath
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from cotrain.errors import CotrainError
from cotrain.output import write_atomically
from cotrain.recipe.credentials import refuse_credentials
from cotrain.storage.folder import Folder
from cotrain.storage.object_store import ObjectStore
from cotrain.storage.retrying import retry

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}


def is_remote(address: str) -> bool:
    return "://" in address


def split(address: str) -> tuple[str, str]:
    """The folder and the last name. Of a chain such as zip://a/b::s3://c/d.zip, the first link is split."""
    first, chained, rest = address.partition("::") if is_remote(address) else (address, "", "")
    scheme, mark, path = first.rpartition("://")
    folder, name = posixpath.split(path.rstrip("/"))
    return f"{scheme}{mark}{folder}{chained}{rest}", name


def storage_at(address: str, retry_seconds: float) -> Folder | ObjectStore:
    """The folder need not exist yet. A remote one asks the store every question, until it is `opened`."""
    if is_remote(address):
        return object_store_at(address, retry_seconds)
    return Folder(str(Path(address).absolute()), retry_seconds)


def object_store_at(address: str, retry_seconds: float) -> ObjectStore:
    refuse_credentials(address)
    scheme, _, rest = address.partition("://")
    if scheme == "hf":
        cause = "on the Hub cotrain reads a dataset or one whole file. It writes nothing there, and matches no files."
        raise CotrainError(cause, "Name one file, or use a folder or a bucket.", file=address)
    if extra := "::" not in address and _EXTRAS.get(scheme.lower()):
        try:
            from cotrain.storage.bucket import Bucket

            if extra == "s3":
                import botocore  # noqa: F401
        except ModuleNotFoundError as error:
            advice = f'Run `pip install "cotrain[{extra}]"`.'
            raise CotrainError(f"reading it needs {error.name}.", advice, file=address) from None
        if not rest.partition("/")[0] or glob.has_magic(rest.partition("/")[0]):
            raise CotrainError("names no one bucket.", f"Write {scheme}://bucket/folder.", file=address)
        return Bucket(f"{scheme.lower()}://{rest.rstrip('/')}", retry_seconds)
    from cotrain.storage.file_systems import FileSystem

    return FileSystem.at(f"{scheme}://{rest.rstrip('/') or rest[:1]}", retry_seconds)


def lend_credentials(addresses: Iterable[str]) -> Callable[[], None] | None:
    """What a worker calls to use this process's credentials for these addresses, where any can be shared."""
    in_s3 = [
        address for address in addresses if _EXTRAS.get(address.partition("://")[0]) == "s3" and "::" not in address
    ]
    if not in_s3:
        return None
    from cotrain.storage.clients import borrow_keys, lend_keys

    return partial(borrow_keys, lend_keys(in_s3))


def write_file(address: str, name: str, content: bytes, retry_seconds: float) -> None:
    """Whole or not at all. It is for what cotrain derives, and never for a dataset."""
    storage, path = storage_at(address, retry_seconds), Path(address, name)

    def write() -> None:
        if isinstance(storage, ObjectStore):
            storage.put(name, content)
        else:
            write_atomically(path, content, by_way_of=path.with_name(f".{path.name}.{secrets.token_hex(8)}.partial"))

    retry(write, storage.file(name), storage.timeout_s, doing="writing")


def delete_file(address: str, name: str, retry_seconds: float) -> None:
    """If it is there."""
    storage = storage_at(address, retry_seconds)

    def delete() -> None:
        with suppress(FileNotFoundError):
            if isinstance(storage, ObjectStore):
                storage.remove(name)
            else:
                Path(address, name).unlink()

    retry(delete, storage.file(name), storage.timeout_s, doing="deleting")
