"""The folders and files that a glob matches. `Path.glob` would pass over those that it fails to read."""

import glob
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from cotrain.parallel import map_ahead
from cotrain.storage.addresses import is_remote, object_store_at, split, storage_at
from cotrain.storage.folder import Folder, Kind
from cotrain.storage.object_store import ObjectStore

_FOLDERS_AT_ONCE = 16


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


def _folders_among(entries: dict[str, Kind]) -> list[str]:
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
