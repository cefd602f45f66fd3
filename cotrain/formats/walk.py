"""A folder's visible files: all of them, or the few from which a format that has no marker is recognised."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from cotrain import limits
from cotrain.storage.base import Storage
from cotrain.storage.local import Folder

_FOLDERS_ENTERED = (16, 4, 2, 1, 1, 1, 1)  # at each depth
_LEFT_ABOUT = ("__MACOSX", "lost+found", "@eaDir")
# A link that ends so is taken for a file unseen, as there may be a million of them.
_FILES = (".mp4", ".mov", ".mkv", ".webm", ".avi", ".txt", ".json", ".jpg", ".png", ".parquet", ".hdf5", ".h5")

_first_names: ContextVar[dict[str, list[str]] | None] = ContextVar("first_names", default=None)


@contextmanager
def listing_once() -> Iterator[None]:
    """Inside the block, all formats share one look at a folder, which may hold a million files."""
    token = _first_names.set({})
    try:
        yield
    finally:
        _first_names.reset(token)


def first_names(storage: Storage) -> list[str]:
    """The names of the files at the top, and in the first few folders at each depth."""
    if (seen := _first_names.get()) is None:
        seen = {}
    if storage.location not in seen:
        seen[storage.location] = _visible(storage, _FOLDERS_ENTERED)
    return seen[storage.location]


def walk(storage: Storage) -> list[str]:
    """The names of all files. Links to folders are followed, but not round in a circle."""
    return _visible(storage, (None,) * limits.FOLDER_DEPTH)


def without_linked_copies(storage: Storage, names: Sequence[str]) -> list[str]:
    """Each file once, where a link leads to a folder that is also reached otherwise. Its own path is preferred."""
    if not isinstance(storage, Folder):
        return list(names)
    root, by_target = os.path.realpath(storage.root), dict[str, str]()
    for folder in sorted({name.rpartition("/")[0] for name in names}):
        target = os.path.realpath(f"{root}/{folder}")
        if target not in by_target or target == f"{root}/{folder}":
            by_target[target] = folder
    kept = set(by_target.values())
    return [name for name in names if name.rpartition("/")[0] in kept]


def is_visible(name: str) -> bool:
    """Whether a path is none of those that systems and tools leave about, such as `._clip.mp4`."""
    return not any(part.startswith(".") or part in _LEFT_ABOUT for part in name.split("/"))


def _visible(storage: Storage, most: tuple[int | None, ...]) -> list[str]:
    if not isinstance(storage, Folder) or "://" in storage.location:  # its names are listed already
        return list(filter(is_visible, storage.names()))
    return _below(storage, "", most, ()) if storage.is_folder("") else []


def _below(storage: Folder, folder: str, most: tuple[int | None, ...], above: tuple[str, ...]) -> list[str]:
    real = os.path.realpath(f"{storage.root}/{folder}").rstrip("/") + "/"
    if any(one.startswith(real) for one in above):
        return []
    kinds = storage.entries(folder)
    entries = sorted([entry for entry in kinds if entry[0] != "." and entry not in _LEFT_ABOUT])

    def is_folder(entry: str) -> bool:
        return kinds[entry] == "folder" or (not entry.lower().endswith(_FILES) and storage.is_folder(folder + entry))

    inner = dict.fromkeys([entry for entry in entries if kinds[entry] != "file" and is_folder(entry)])
    names = [folder + entry for entry in entries if entry not in inner]
    for entry in list(inner)[: most[0]] if most else ():
        names += _below(storage, f"{folder}{entry}/", most[1:], (*above, real))
    return names
