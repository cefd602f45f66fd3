"""From a path, an address or a glob to its storage and its files."""

import glob
import posixpath
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from cotrain import limits
from cotrain.errors import CotrainError
from cotrain.output import write_atomically
from cotrain.parallel import map_ahead
from cotrain.recipe.loading import HUB_PREFIX, parse_yaml_file, read_yaml, refuse_credentials
from cotrain.storage.base import File, Missing
from cotrain.storage.local import EntryKind, Folder, local_file
from cotrain.storage.remote import ObjectStore
from cotrain.storage.retry import RETRY_S, retry

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}

_FOLDERS_AT_ONCE = 16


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
    from cotrain.storage.fsspec_storage import FileSystem

    return FileSystem.at(f"{scheme}://{rest.rstrip('/') or rest[:1]}", retry_seconds)


def lend_credentials(addresses: Iterable[str]) -> Callable[[], None] | None:
    """What a worker calls to use this process's credentials for these addresses, where any can be shared."""
    in_s3 = [
        address for address in addresses if _EXTRAS.get(address.partition("://")[0]) == "s3" and "::" not in address
    ]
    if not in_s3:
        return None
    from cotrain.storage.credentials import borrow_keys, lend_keys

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


def matching_folders(pattern: str, retry_seconds: float) -> list[str] | None:
    """Sorted, and without hidden ones. None if the text is a plain path."""

    def exists(path: Path) -> bool:
        return Folder(str(path.parent), retry_seconds).has(path.name)

    if not glob.has_magic(pattern) or pattern.startswith("hf://"):
        return None
    if is_remote(pattern):
        return _matching_remote_folders(pattern.rstrip("/"), retry_seconds)
    if exists(Path(pattern)):
        return None
    # The folder of the recipe may itself hold brackets, so what exists is taken literally.
    literal = next(filter(exists, Path(pattern).parents))
    below = Folder(str(literal), retry_seconds, marker=".")
    paths = {literal / name for name in _matches(below, "", Path(pattern).relative_to(literal).parts)}
    return sorted(str(path) for path in paths if not path.name.startswith("."))


def matching_files(folder: str, pattern: str, retry_seconds: float) -> list[str]:
    """The names of those directly in a folder, sorted."""
    storage = storage_at(folder, retry_seconds)
    if isinstance(storage, ObjectStore):
        entries = storage.entries("")
        return sorted(name for name in entries if entries[name] == "file" and _is_called(name, pattern))
    names = replace(storage, marker=".").entries("") if storage.is_folder("") else ()
    return sorted(name for name in names if fnmatchcase(name, pattern) and not storage.is_folder(name))


def _matching_remote_folders(pattern: str, retry_seconds: float) -> list[str] | None:
    root = pattern
    parts: list[str] = []
    while glob.has_magic(root) and root.count("/") > 2:
        root, last = split(root)
        parts.insert(0, last)
    if not parts or "::" in pattern:
        return None
    store, folders = object_store_at(root, retry_seconds), [""]

    def inner(folders: list[str]) -> list[str]:
        listed = zip(folders, map_ahead(store.entries, folders, _FOLDERS_AT_ONCE), strict=True)
        return [f"{folder}{name}/" for folder, entries in listed for name in _folders_among(entries)]

    for part in parts:
        if part == "**":
            level = folders
            while level := inner(level):
                folders = [*folders, *level]
        else:
            folders = [one for one in inner(folders) if _is_called(one.split("/")[-2], part)]
    paths = {f"{store.location}/{folder}".rstrip("/") for folder in folders}
    return sorted(path for path in paths if not split(path)[1].startswith("."))


def _folders_among(entries: dict[str, EntryKind]) -> list[str]:
    return [name for name, kind in entries.items() if kind == "folder"]


def _is_called(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _matches(storage: Folder, folder: str, parts: tuple[str, ...]) -> Iterator[str]:
    """`folder` is empty, or ends in a slash."""
    if not storage.is_folder(folder):
        return
    if not parts:
        yield folder
    elif parts[0] == "**":
        yield from _matches(storage, folder, parts[1:])
        for name, kind in storage.entries(folder).items():
            if kind == "folder" and name != "lost+found":  # which only root may read
                yield from _matches(storage, f"{folder}{name}/", parts)
    elif glob.has_magic(parts[0]):
        for name, kind in storage.entries(folder).items():
            if kind != "file" and fnmatchcase(name, parts[0]):
                yield from _matches(storage, f"{folder}{name}/", parts[1:])
    else:
        yield from _matches(storage, f"{folder}{parts[0]}/", parts[1:])


def named_file(address: str, retry_seconds: float = RETRY_S) -> File:
    if not is_remote(address):
        return local_file(Path(address))
    if address.startswith(HUB_PREFIX):
        from cotrain.storage.hub import hub_file  # slow to import

        return hub_file(address, retry_seconds)
    folder, name = split(address)
    return object_store_at(folder, retry_seconds).held().file(name)


def read_named_yaml(address: str, retry_seconds: float = RETRY_S) -> Any:
    if not is_remote(address):
        return read_yaml(Path(address))
    try:
        content = named_file(address, retry_seconds).read_with(lambda file: file.read(limits.RECIPE_BYTES + 1) or b"")
    except Missing:
        raise CotrainError("there is no such file.", "Check the address.", file=address) from None
    return parse_yaml_file(content, address)
