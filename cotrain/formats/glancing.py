"""A few of a folder's files, from which a format that has no marker is recognised."""

from collections.abc import Iterator

from cotrain.storage.file import Storage
from cotrain.storage.folder import Folder

_FOLDERS_ENTERED = (16, 4, 2, 1, 1, 1, 1)  # at each depth


def glance(storage: Storage) -> Iterator[str]:
    """The names of the files at the top, and in the first few folders at each depth. Hidden ones are left out."""
    if not isinstance(storage, Folder) or "://" in storage.location:  # its names are listed already
        yield from filter(is_visible, storage.names())
    elif storage.is_folder(""):
        yield from _below(storage, "", _FOLDERS_ENTERED)


def is_visible(name: str) -> bool:
    """Whether a path is none of those that systems and tools leave about, such as `._clip.mp4`."""
    return not any(part.startswith(".") or part in ("__MACOSX", "lost+found") for part in name.split("/"))


def _below(storage: Folder, folder: str, most: tuple[int, ...]) -> Iterator[str]:
    inner = []
    for entry, kind in sorted(storage.entries(folder).items()):
        if is_visible(entry):
            # A link with a suffix is taken for a file, as there may be a million of them.
            if kind == "folder" or (kind == "link" and "." not in entry and storage.is_folder(folder + entry)):
                inner.append(f"{folder}{entry}/")
            else:
                yield folder + entry
    for one in inner[: most[0]] if most else ():
        yield from _below(storage, one, most[1:])
