"""A folder's visible files: all of them, or the few from which a format that has no marker is recognised."""

import os
from collections.abc import Iterator

from cotrain.storage.file import Storage
from cotrain.storage.folder import Folder

_FOLDERS_ENTERED = (16, 4, 2, 1, 1, 1, 1)  # at each depth
_DEEPEST = 32
_LEFT_ABOUT = ("__MACOSX", "lost+found")
# A link that ends so is taken for a file unseen, as there may be a million of them.
_FILES = (".mp4", ".mov", ".mkv", ".webm", ".avi", ".txt", ".json", ".jpg", ".png", ".parquet", ".hdf5", ".h5")


def glance(storage: Storage) -> Iterator[str]:
    """The names of the files at the top, and in the first few folders at each depth."""
    return _visible(storage, _FOLDERS_ENTERED)


def walk(storage: Storage) -> Iterator[str]:
    """The names of all files. Links to folders are followed, but not round in a circle."""
    return _visible(storage, (None,) * _DEEPEST)


def is_visible(name: str) -> bool:
    """Whether a path is none of those that systems and tools leave about, such as `._clip.mp4`."""
    return not any(part.startswith(".") or part in _LEFT_ABOUT for part in name.split("/"))


def _visible(storage: Storage, most: tuple[int | None, ...]) -> Iterator[str]:
    if not isinstance(storage, Folder) or "://" in storage.location:  # its names are listed already
        yield from filter(is_visible, storage.names())
    elif storage.is_folder(""):
        yield from _below(storage, "", most, ())


def _below(storage: Folder, folder: str, most: tuple[int | None, ...], above: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(f"{storage.root}/{folder}").rstrip("/") + "/"
    if any(one.startswith(real) for one in above):
        return
    inner, entries = [], storage.entries(folder)
    for entry in sorted(entries):
        if not entry.startswith(".") and entry not in _LEFT_ABOUT:
            kind, name = entries[entry], folder + entry
            if kind == "folder" or (kind == "link" and not entry.lower().endswith(_FILES) and storage.is_folder(name)):
                inner.append(f"{name}/")
            else:
                yield name
    for one in inner[: most[0]] if most else ():
        yield from _below(storage, one, most[1:], (*above, real))
