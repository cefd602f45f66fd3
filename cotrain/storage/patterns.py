"""The folders that a glob matches. `Path.glob` would pass over those that it fails to read."""

import glob
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from cotrain.storage.folder import Folder


def matching_folders(pattern: str, retry_seconds: float) -> list[str] | None:
    """Sorted, and without hidden ones. None if the text is a plain path."""

    def exists(path: Path) -> bool:
        return Folder(str(path.parent), retry_seconds).has(path.name)

    if "://" in pattern or not glob.has_magic(pattern) or exists(Path(pattern)):
        return None
    # The folder of the recipe may itself hold brackets, so what exists is taken literally.
    literal = next(filter(exists, Path(pattern).parents))
    below = Folder(str(literal), retry_seconds, marker=".")
    paths = {literal / name for name in _matches(below, "", Path(pattern).relative_to(literal).parts)}
    return sorted(str(path) for path in paths if not path.name.startswith("."))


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
